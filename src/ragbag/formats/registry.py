"""The formats that ragbag knows. Files are recognised by content, and written by suffix."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import re
from collections.abc import Sequence
from typing import Any

from ragbag.errors import IS_LFS_POINTER, LFS_POINTER, CorruptFileError, UsageError, place
from ragbag.formats.media_suffixes import PICTURES, SOUNDS
from ragbag.formats.sink import Sink
from ragbag.reader import compression
from ragbag.reader.backend import Backend, ReadOptions
from ragbag.reader.file_source import FileSource
from ragbag.reader.format import USERS_FORMATS, Format
from ragbag.reader.spans import SpanBackend
from ragbag.storage.files import File
from ragbag.storage.threads import ask_each

HEAD_BYTES = 4096
COMPRESSED_HEAD_BYTES = 2**18
"""zstd gives nothing until it has a whole block."""

LFS_POINTER_BYTES = range(120, 150)


@dataclasses.dataclass(frozen=True)
class Registered:
    """A format, which is imported only once a file may need it.

    Its module here has `FORMAT`, an `rb.Format`. One that needs a Backend of its own has
    `BACKEND` and `recognises(head)` instead. One that can be written has `SINK` too.
    """

    name: str
    suffixes: str
    """A pattern for the names that its files usually have."""

    weight: float = math.inf
    """What each file counts for, in a folder that has several formats. See `find.Kind`."""

    may_be_compressed: bool = False
    users_format: Format | None = None
    also_reads: Registered | None = None
    """A format whose files may be read along with these, as one dataset."""

    is_one_record: bool = False
    """Whether each file is a record, so that a folder's files come as one `FileGroup`."""

    module: str | None = None
    """Where it differs from the name."""

    def backend(self, files: Sequence[File], options: ReadOptions) -> Backend:
        own: type[Backend] | None = self._member("BACKEND")
        return own(files, options) if own else SpanBackend(self._format, files, options)

    def source(self, files: Sequence[File], options: ReadOptions) -> FileSource:
        return FileSource(self.name, self.backend, files, options)

    @property
    def sink(self) -> type[Sink]:
        found: type[Sink] | None = self._member("SINK")
        if found is None:
            raise UsageError(
                f"ragbag reads {self.name} files, but writes .arrow, .parquet or .tfrecord."
            )
        return found

    def recognises(self, head: bytes) -> bool:
        return bool((self._member("recognises") or self._format.recognises)(head))

    @property
    def _format(self) -> Format:
        format: Format = self.users_format or self._member("FORMAT")
        return format

    def _member(self, name: str) -> Any:
        if self.users_format:
            return None
        return getattr(_package(f"ragbag.formats.{self.module or self.name}"), name, None)


_package = functools.cache(importlib.import_module)

TFRECORD = Registered(
    "tfrecord",
    r"\.(tfrecords?|tfrec|tfr)(-\d+-of-\d+)?(\.gz|\.zlib|\.z)?$",
    may_be_compressed=True,
)
ARROW = Registered("arrow", r"\.(arrow|feather|ipc)$")
PARQUET = Registered("parquet", r"\.(parquet|parq|pq)$", also_reads=ARROW)
BETON = Registered("beton", r"\.beton$")
JSON = Registered("json", rf"\.json{compression.SUFFIXES}$", 0.125, True, module="jsonl")
JSONL = Registered(
    "jsonl", rf"\.(jsonl|ndjson|jsonlines){compression.SUFFIXES}$", 1.0, True, also_reads=JSON
)
CSV = Registered("csv", rf"\.(csv|tsv){compression.SUFFIXES}$", 0.5, True)
TFDS = Registered("tfds", r"(?!)")  # known by its folder, and never by a name
WEBDATASET = Registered("webdataset", rf"\.(tgz|tar{compression.SUFFIXES})$", 1.0, True)
MEDIA_FOLDERS = [
    Registered(name, rf"\.({'|'.join(suffixes)})$", 0.5, is_one_record=True, module="media_folder")
    for name, suffixes in (("pictures", PICTURES), ("sounds", SOUNDS))
]
NPY = Registered("npy", rf"\.npy{compression.SUFFIXES}$", 0.5, True)
TOKENS = Registered("tokens", r"\.bin$", 0.5)
FASTA = Registered(
    "fasta", rf"\.(fa|fasta|faa|fna|ffn|fas)(\.bgz)?{compression.SUFFIXES}$", 1.0, True
)
BUILT_IN = (
    *(ARROW, PARQUET, BETON, WEBDATASET, TFRECORD, TFDS, NPY, TOKENS, FASTA),
    *(JSONL, JSON, CSV, *MEDIA_FOLDERS),
)


def all_formats() -> list[Registered]:
    return [*map(_registered, USERS_FORMATS.values()), *BUILT_IN]


def _registered(format: Format) -> Registered:
    endings = "|".join(map(re.escape, format.suffixes)) or "(?!)"
    return Registered(format.name, f"({endings}){compression.SUFFIXES}$", 1.0, True, format)


def format_by_name(path: str, name: str | None = None) -> Registered | None:
    """The format called `name` or, without one, the one that the path's suffix implies."""
    last_part = path.rstrip("/").rpartition("/")[2]
    for known in all_formats():
        if known.name == name or (not name and re.search(known.suffixes, last_part, re.I)):
            return known
    if name:
        raise UsageError(
            f"{place(path)}: the format must be arrow, parquet or tfrecord, not {name!r}."
        )
    return None


def format_by_content(file: File, likeliest: Registered | None = None) -> Registered | None:
    """`likeliest` is asked first, which spares importing the others."""
    head = file.read(0, HEAD_BYTES)
    if head.startswith(LFS_POINTER):
        raise UsageError(f"{place(file.name)} {IS_LFS_POINTER}")
    formats = [likeliest, *all_formats()] if likeliest else all_formats()
    found = next((each for each in formats if each.recognises(head)), None)
    if found is None and (codec := compression.codec_of(head)):
        head = compression.inflated_head(file.read(0, COMPRESSED_HEAD_BYTES), codec, HEAD_BYTES)
        if likeliest and not head:  # an empty shard, which only its name can tell from TFRecord's
            return likeliest
        found = next((f for f in formats if f.may_be_compressed and f.recognises(head)), None)
    return found


def formats_of(files: list[File], *, skip_corrupt: bool = False) -> list[Registered]:
    is_remote = any(file.is_remote and not file.format for file in files)
    ask = functools.partial(format_of, skip_corrupt=skip_corrupt)
    formats = list(ask_each(ask, files, remote=is_remote))
    joined = {each.also_reads: each for each in set(formats)}
    return [joined.get(each, each) for each in formats]


def format_of(file: File, *, skip_corrupt: bool = False) -> Registered:
    """When no format knows the content, the one that the name implies says what is wrong."""
    named = format_by_name(file.name, file.format)
    if not file.size:  # TensorFlow leaves empty shards, under any name
        return named or TFRECORD
    # A remote file's suffix is trusted, which spares a request for each.
    is_trusted = file.is_remote and named is not TOKENS and file.size not in LFS_POINTER_BYTES
    if named and (file.format or is_trusted):
        return named
    found = format_by_content(file, named)
    if named in (TOKENS, CSV) and found and found.weight < math.inf:  # they may begin with anything
        found = named
    if known := found or named:
        return known
    if skip_corrupt and _package("ragbag.formats.tfrecord").holds_a_record(file):
        return TFRECORD
    raise UnknownFormatError(
        f"{place(file.name)} is of an unknown format: it is not a file that ragbag reads. If it is "
        "of one that ragbag knows, give it the usual suffix. Other data goes through rb.write(), "
        "or a format of your own: see help(rb.Format)."
    )


class UnknownFormatError(CorruptFileError):
    """No format knows a file. It is a CorruptFileError, as its first bytes may be at fault."""
