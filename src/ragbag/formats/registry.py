"""The formats that ragbag knows. Files are recognised by content, and written by suffix."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import re

from ragbag.errors import UsageError, place
from ragbag.formats.files import FileSource
from ragbag.formats.sink import Sink
from ragbag.storage.files import File
from ragbag.storage.threads import ask_each

HEAD_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Format:
    """A folder here, whose package has `recognises(head, file)`, `SOURCE` and perhaps `SINK`."""

    name: str
    suffixes: str
    """A pattern for the names that its files usually have."""

    @property
    def source(self) -> type[FileSource]:
        found: type[FileSource] = self._member("SOURCE")  # type: ignore[assignment]
        return found

    @property
    def sink(self) -> type[Sink]:
        found: type[Sink] | None = self._member("SINK")  # type: ignore[assignment]
        if found is None:
            raise UsageError(f"ragbag reads {self.name} files, but writes .arrow or .tfrecord.")
        return found

    def recognises(self, head: bytes, file: File) -> bool:
        return bool(self._member("recognises")(head, file))  # type: ignore[operator]

    def _member(self, name: str) -> object:
        return getattr(_package(f"ragbag.formats.{self.name}"), name, None)


_package = functools.cache(importlib.import_module)

TFRECORD = Format("tfrecord", r"\.(tfrecords?|tfrec|tfr)(-\d+-of-\d+)?(\.gz|\.zlib|\.z)?$")
ARROW = Format("arrow", r"\.(arrow|feather|ipc)$")
BETON = Format("beton", r"\.beton$")
TFDS = Format("tfds", r"(?!)")  # known by its folder, and never by a name
FORMATS = (ARROW, BETON, TFRECORD, TFDS)


def format_by_name(path: str, name: str | None = None) -> Format | None:
    """The format called `name` or, without one, the one that the path's suffix implies."""
    last_part = path.rstrip("/").rpartition("/")[2]
    for known in FORMATS:
        if known.name == name or (not name and re.search(known.suffixes, last_part, re.I)):
            return known
    if name:
        raise UsageError(f"{place(path)}: the format must be 'arrow' or 'tfrecord', not {name!r}.")
    return None


def formats_of(files: list[File]) -> list[Format]:
    is_remote = any(file.is_remote and not file.format for file in files)
    return list(ask_each(format_of, files, remote=is_remote))


def format_of(file: File) -> Format:
    """When no format knows the content, the likeliest one is left to say what is wrong."""
    named = format_by_name(file.name, file.format)
    if not file.size and file.name.endswith(".parquet"):  # only a TFRecord file can be empty
        return ARROW
    # A remote file's suffix is trusted, which spares a request for each.
    if not file.size or (named and (file.format or file.is_remote)):
        return named or TFRECORD
    head = file.read(0, HEAD_BYTES)
    likeliest = named or TFRECORD  # asked first, which spares importing the others
    return next((each for each in (likeliest, *FORMATS) if each.recognises(head, file)), likeliest)
