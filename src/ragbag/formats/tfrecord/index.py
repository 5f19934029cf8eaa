"""A file's index: where each record lies, and what scanning learned. It is built once, and cached.

In the cache an index is the records' offsets and the data's size as int64, then JSON facts, then
the JSON's size and a CRC32C of all that precedes it, as int64.
"""

from __future__ import annotations

import dataclasses
import functools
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

    data: Array | None = None
    """The uncompressed records, if scanning has left them mapped."""

    def summary(self) -> Summary:
        return _summary(int(self.offsets[-1]), self.facts)


def _summary(size: int, facts: dict[str, Any]) -> Summary:
    return Summary(facts["records"], str(facts["digest"]), size, facts)


def is_indexed(file: File, *, skip: bool) -> bool:
    return entry_path(_key(file, skip), "index").exists()


def load_index(file: File, progress: Progress, *, skip: bool) -> Index:
    """From the cache, where it is first put if need be."""
    index = None

    def is_sound(entry: Array) -> bool:
        nonlocal index
        index = _checked(entry)
        return index is not None

    def build(entry: Entry) -> None:
        store = functools.partial(_cached_copy, file, skip)
        size, facts = _scan(file, file.map(), entry.write, progress, skip=skip, store=store)
        text = json.dumps(facts).encode()
        entry.write(INT64.pack(size) + text + INT64.pack(len(text)))
        entry.write(INT64.pack(checksum(entry.map())))

    entry = cached(_key(file, skip), "index", build, is_sound)
    return index or _parse(entry)


def index_in_memory(file: File, progress: Progress, *, skip: bool) -> Index | None:
    """For a small file, which is quicker to scan than to look up. None if it is compressed."""
    data, offsets = file.map(), bytearray()
    if compression_of(data[:HEADER_BYTES].tobytes()):
        return None
    size, facts = _scan(file, data, offsets.extend, progress, skip=skip, store=uncached)
    return Index(np.frombuffer(offsets + INT64.pack(size), np.int64), facts, data)


def rescan(file: File, progress: Progress) -> Summary:
    """A fresh look that notes all damage, at the file itself and past any cache."""
    return _summary(*_scan(file, file.map(), lambda _: None, progress, skip=True, store=uncached))


def load_data(file: File, index: Index, *, skip: bool) -> Array:
    """The uncompressed records."""
    if index.facts["compression"] is None:
        return file.map() if index.data is None else index.data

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


def _parse(entry: Array) -> Index:
    entry = entry.copy() if len(entry) <= COPIED_BYTES else entry
    end = len(entry) - 2 * WORD
    start = end - INT64.unpack_from(entry.data, end)[0]
    return Index(entry[:start].view(np.int64), json.loads(entry[start:end].tobytes()))


def _checked(entry: Array) -> Index | None:
    if len(entry) < 3 * WORD or checksum(entry[:-WORD]) != INT64.unpack(entry[-WORD:].data)[0]:
        return None
    try:
        index = _parse(entry)
        check_facts(index.facts)
        is_sound = len(index.offsets) == index.facts["records"] + 1 and index.offsets[-1] >= 0
    except (ValueError, TypeError, LookupError, RecursionError):
        return None
    return index if is_sound else None


def _scan(
    file: File,
    stored: Array,
    emit: Callable[[memoryview], object],
    progress: Progress,
    *,
    skip: bool,
    store: Callable[[Callable[[Entry], None]], Array],
) -> tuple[int, dict[str, Any]]:
    """The uncompressed size, and the facts. `store` makes the copy of a compressed file."""
    scanner = Scanner(file.name, emit, skip=skip)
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

    return size, scanner.facts() | {"compression": compression}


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
