"""A file's index: where each record lies, and what scanning learned. It is built once, and cached.

In the cache an index is the records' offsets and the data's size as int64, then JSON facts, then
the JSON's size and a CRC32C of all that precedes it, as int64.
"""

from __future__ import annotations

import dataclasses
import json
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ragbag.formats.tfrecord.compression import (
    DamagedStreamError,
    compression_of,
    inflate,
    starts_with_record,
)
from ragbag.formats.tfrecord.kernels.framing import HEADER_BYTES
from ragbag.formats.tfrecord.scanner import STEP_BYTES, Scanner
from ragbag.formats.tfrecord.survey import check_facts
from ragbag.kernels.crc import checksum
from ragbag.kernels.memory import WORD
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.storage.cache import Entry, cached, entry_path, refuse_oversized, uncached
from ragbag.storage.files import File, Summary

INDEX_VERSION = 1
INT64 = struct.Struct("<q")
COPIED_BYTES = 2**16
"""An index this small is copied into memory, which spares a mapping."""


@dataclasses.dataclass(frozen=True)
class Index:
    offsets: Int64Array
    """Of each record, and then the size of the uncompressed data."""

    facts: dict[str, Any]

    @classmethod
    def parse(cls, entry: Array) -> Index:
        entry = entry.copy() if len(entry) <= COPIED_BYTES else entry
        end = len(entry) - 2 * WORD
        start = end - INT64.unpack_from(entry.data, end)[0]
        return cls(entry[:start].view(np.int64), json.loads(entry[start:end].tobytes()))

    def summary(self) -> Summary:
        count, size = len(self.offsets) - 1, int(self.offsets[-1])
        return Summary(count, str(self.facts["digest"]), size, self.facts)


def is_indexed(file: File, *, skip: bool) -> bool:
    return entry_path(_key(file, skip), "index").exists()


def load_index(file: File, progress: Progress, *, skip: bool) -> Index:
    def build(entry: Entry) -> None:
        _build(file, entry, progress, skip=skip, store=lambda make: _cached_copy(file, skip, make))

    return Index.parse(cached(_key(file, skip), "index", build, _is_sound))


def rescan(file: File, progress: Progress) -> Index:
    """A fresh index that notes all damage, from the file itself and past any cache."""
    return Index.parse(
        uncached(lambda entry: _build(file, entry, progress, skip=True, store=uncached))
    )


def load_data(file: File, index: Index, *, skip: bool) -> Array:
    """The uncompressed records."""
    if index.facts["compression"] is None:
        return file.map()

    def make(copy: Entry) -> None:
        _decompress(file, index.facts["compression"], copy, lambda: None)

    return _cached_copy(file, skip, make, lambda data: len(data) == index.offsets[-1])


def _key(file: File, skip: bool) -> str:
    return f"{file.key}|{INDEX_VERSION}|{skip}"


def _cached_copy(
    file: File,
    skip: bool,
    make: Callable[[Entry], None],
    is_sound: Callable[[Array], bool] = lambda data: False,
) -> Array:
    return cached(_key(file, skip), "data", make, is_sound)


def _is_sound(entry: Array) -> bool:
    if len(entry) < 3 * WORD or checksum(entry[:-WORD]) != INT64.unpack(entry[-WORD:].data)[0]:
        return False
    try:
        index = Index.parse(entry)
        check_facts(index.facts)
        return bool(len(index.offsets) == index.facts["records"] + 1 and index.offsets[-1] >= 0)
    except (ValueError, TypeError, LookupError, RecursionError):
        return False


def _build(
    file: File,
    entry: Entry,
    progress: Progress,
    *,
    skip: bool,
    store: Callable[[Callable[[Entry], None]], Array],
) -> None:
    scanner = Scanner(file.name, entry.write, skip=skip)
    stored = file.map()
    compression = compression_of(stored[:HEADER_BYTES].tobytes())

    def scan_so_far(data: Array) -> None:
        scanner.advance(data, is_whole=False)
        # The next record's header may already say that the file will not fit.
        header = data[scanner.position :][:HEADER_BYTES].tobytes()
        if starts_with_record(header):
            refuse_oversized(scanner.position + int.from_bytes(header[:WORD], "little"), file.name)

    def decompress_and_scan(copy: Entry) -> None:
        # Scanning as the copy grows refuses a file that is not records before it fills the disk.
        problem = _decompress(file, str(compression), copy, lambda: scan_so_far(copy.map()))
        scanner.advance(copy.map(), is_whole=skip or problem is None)
        if problem:
            scanner.report(problem)

    if compression:
        size = len(store(decompress_and_scan))
        progress.advance(file.size)
    else:
        size = len(stored)
        for start in range(0, size, STEP_BYTES):
            scanner.advance(stored, is_whole=True, limit=start + STEP_BYTES)
            progress.advance(min(STEP_BYTES, size - start))

    facts = json.dumps(scanner.facts() | {"compression": compression}).encode()
    entry.write(INT64.pack(size) + facts + INT64.pack(len(facts)))
    entry.write(INT64.pack(checksum(entry.map())))


def _decompress(
    file: File, compression: str, copy: Entry, on_growth: Callable[[], None]
) -> str | None:
    """Write out all that can be decompressed, and say what stopped it early."""
    try:
        for piece in inflate(file.map(), compression):
            steps_before = copy.size // STEP_BYTES
            refuse_oversized(copy.size + len(piece), file.name)
            copy.write(piece)
            if copy.size // STEP_BYTES > steps_before:
                on_growth()
    except DamagedStreamError as error:
        return str(error)
    return None
