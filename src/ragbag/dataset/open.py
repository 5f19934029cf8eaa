"""`rb.open`."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Literal

from ragbag.dataset.combine import concat
from ragbag.dataset.dataset import Dataset
from ragbag.dataset.meanings import check_classes_of_files
from ragbag.dataset.partitioned import with_partitions
from ragbag.dataset.reported import with_reports
from ragbag.dataset.views import Selected
from ragbag.errors import CorruptFileError, Error, SchemaError, UsageError, place
from ragbag.formats.catalog import CATALOG
from ragbag.formats.registry import Registered, formats_of
from ragbag.reader.backend import ReadOptions
from ragbag.reader.checking import sound_records
from ragbag.reader.partitions import with_partitions_above
from ragbag.reader.shared_index import with_summaries
from ragbag.schema.merge import FieldsArgument, parse_fields
from ragbag.source import Source
from ragbag.storage.files import File, PathArgument
from ragbag.storage.find import StorageOptions, find_files, location_of


def open(
    path: PathArgument | Iterable[PathArgument],
    fields: FieldsArgument = None,
    *,
    raw: bool = False,
    split: str | None = None,
    config: str | None = None,
    on_corrupt: Literal["raise", "skip"] = "raise",
    storage_options: StorageOptions = None,
    index: PathArgument | None = None,
) -> Dataset:
    r"""Open a file, folder, glob or URL as a Dataset. The format is detected from the content.

    Args:
        path: a file, folder, glob or URL, or a list of them.
        fields: the fields to read, as a list of names or as a dict from names to types. A type of
            None means as it is stored. By default, every field is read.
        raw: give each TFRecord payload unparsed, as `{"record": bytes}`.
        split: one of a folder's splits, such as "train", or "all" for every file.
        config: one of a Hugging Face dataset's configs.
        on_corrupt: "raise", or "skip" to leave out what is damaged and list it in `ds.skipped`.
        storage_options: fsspec's options for a URL.
        index: a path or URL that keeps the counts and fields of other writers' files, so that only
            one machine has to scan them. `ragbag index` builds it ahead of time.

    Examples:
        >>> _ = Path("pets.csv").write_text("name,age\nRex,3\nTom,5\n")
        >>> ds = rb.open("pets.csv")
        >>> len(ds), ds[1]["name"]
        (2, 'Tom')
    """
    if on_corrupt not in ("raise", "skip"):
        raise UsageError(f"on_corrupt must be 'raise' or 'skip', not {on_corrupt!r}.")
    options = ReadOptions(parse_fields(fields), raw, on_corrupt == "skip")
    return open_with(path, options, split, config, storage_options, index)


def open_with(
    path: PathArgument | Iterable[PathArgument],
    options: ReadOptions,
    split: str | None,
    config: str | None,
    storage_options: StorageOptions,
    index: PathArgument | None,
) -> Dataset:
    check = not options.skip_corrupt
    files = find_files(
        path, storage_options, catalog=CATALOG, split=split, config=config, check=check
    )
    formats = formats_of(files, skip_corrupt=options.skip_corrupt)
    if isinstance(path, str | os.PathLike):
        _refuse_mixture(files, formats)
    else:
        files = list(map(with_partitions_above, files))
    if index is not None:
        backends = {each: each.backend(files, ReadOptions()) for each in set(formats)}
        own = [backends[format] for format in formats]
        files = with_summaries(files, own, options, location_of(index, storage_options))
    runs = itertools.groupby(zip(formats, files, strict=True), key=lambda pair: pair[0])
    sources = [_source(format, [file for _, file in run], options) for format, run in runs]
    # A folder with manifests must open, whatever was appended to it.
    if not isinstance(path, str | os.PathLike) or all(file.metadata is None for file in files):
        with _refusing_senseless_summaries(files):
            for source in sources:
                check_classes_of_files(*source.facts.files)
    if skipped := [message for source in sources for message in source.facts.skipped]:
        warnings.warn(
            f"skipped {len(skipped)} damaged place(s), all listed in ds.skipped. "
            f"The first: {skipped[0]}",
            stacklevel=3,
        )
    return Dataset(sources[0]) if len(sources) == 1 else concat(map(Dataset, sources))


def _source(format: Registered, files: list[File], options: ReadOptions) -> Source:
    with _refusing_senseless_summaries(files):
        source = with_partitions(format.source, files, options)
    sound = sound_records(*source.facts.files) if options.skip_corrupt else None
    reported = with_reports(source)
    return reported if sound is None else Selected(reported, sound)


@contextlib.contextmanager
def _refusing_senseless_summaries(files: list[File]) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        if isinstance(error, Error) or not any(file.summary for file in files):
            raise
        raise CorruptFileError(
            f"{place(files[0].name)}: what a manifest or index says of these files makes no sense "
            f"({error!r}). Delete it, to read the files without it."
        ) from error


def _refuse_mixture(files: list[File], formats: list[Registered]) -> None:
    """In one folder, a second format is usually a converted copy of the same records."""
    for file, format in zip(files, formats, strict=True):
        if format != formats[0]:
            raise SchemaError(
                f"{place(file.name)} is not {formats[0].name}, as {place(files[0].name)} is. Name "
                "the files of one format with a glob or, to join the formats, give a list of globs."
            )
