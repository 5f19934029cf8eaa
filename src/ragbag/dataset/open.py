"""`rb.open`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from ragbag.dataset.dataset import Dataset
from ragbag.errors import SchemaError, UsageError, place
from ragbag.formats.files import ReadOptions
from ragbag.formats.registry import format_of
from ragbag.schema.merge import FieldsArgument, parse_fields
from ragbag.storage.files import PathArgument, find_files


def open(
    path: PathArgument | Iterable[PathArgument],
    fields: FieldsArgument = None,
    *,
    raw: bool = False,
    split: str | None = None,
    on_corrupt: Literal["raise", "skip"] = "raise",
    storage_options: dict[str, Any] | None = None,
) -> Dataset:
    """Open a file, folder, glob or URL, or a list of them. The content tells the format.

    `fields` selects and declares: a list of names, or a mapping whose None values mean as stored.
    `raw=True` gives each TFRecord payload as `{"record": bytes}`.
    """
    if on_corrupt not in ("raise", "skip"):
        raise UsageError(f"on_corrupt must be 'raise' or 'skip', not {on_corrupt!r}.")
    options = ReadOptions(parse_fields(fields), raw, on_corrupt == "skip")
    files = find_files(path, storage_options)
    format = format_of(files[0])
    for file in files[1:]:
        if format_of(file) != format:
            raise SchemaError(
                f"{place(file.name)} is not {format.name}, as {place(files[0].name)} is. Name the "
                "files with a glob, or open each format apart and join them with rb.concat()."
            )
    return Dataset(format.source(files, options))
