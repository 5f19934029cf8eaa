"""A file's index: where each record lies, and what scanning learned. It is built only once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ragbag.formats.tfrecord.compression import compression_of, starts_with_record
from ragbag.formats.tfrecord.feature_stats import check_facts
from ragbag.formats.tfrecord.kernels.framing import HEADER_BYTES
from ragbag.formats.tfrecord.scanner import STEP_BYTES, Scanner
from ragbag.kernels.memory import WORD
from ragbag.progress import Progress
from ragbag.reader.compression import write_inflated
from ragbag.reader.index_cache import Emit, Scanned, cached_scan, is_cached, scan_in_memory
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.storage.cache import Entry, cached, refuse_oversized, uncached
from ragbag.storage.files import File, Summary

INDEX_VERSION = 2


@dataclasses.dataclass(frozen=True)
class RecordIndex:
    offsets: Int64Array
    """Of each record, and then the size of the uncompressed data."""

    summary: Summary
    data: Array | None = None
    """The uncompressed records, if scanning has left them mapped."""


def is_indexed(file: File, *, skip: bool) -> bool:
    return is_cached(file, _variant(skip))


def load_index(file: File, progress: Progress, *, skip: bool) -> RecordIndex:
    """From the cache, where it is first put if need be."""

    def scan(emit: Emit) -> Summary:
        store = functools.partial(_cached_copy, file, skip)
        return _scan(file, file.map(), emit, progress, skip=skip, store=store)

    return RecordIndex(*cached_scan(file, _variant(skip), scan, _check))


def index_in_memory(file: File, progress: Progress, *, skip: bool) -> RecordIndex | None:
    """For a small file, which is quicker to scan than to look up. None if it is compressed."""
    data = file.map()
    if compression_of(data[:HEADER_BYTES].tobytes()):
        return None
    scan = functools.partial(_scan, file, data, progress=progress, skip=skip, store=uncached)
    return RecordIndex(*scan_in_memory(scan), data)


def rescan(file: File, progress: Progress) -> Summary:
    """A fresh look that notes all damage, at the file itself and past any cache."""
    return _scan(file, file.map(), lambda _: None, progress, skip=True, store=uncached)


def load_data(file: File, index: RecordIndex, *, skip: bool) -> Array:
    """The uncompressed records."""
    compression = index.summary.facts["compression"]
    if compression is None:
        return file.map() if index.data is None else index.data

    def make(copy: Entry) -> None:
        write_inflated(file, compression, copy)

    return _cached_copy(file, skip, make, lambda data: len(data) == index.offsets[-1])


def _variant(skip: bool) -> str:
    return f"tfrecord {INDEX_VERSION}|{skip}"


def _cached_copy(
    file: File,
    skip: bool,
    make: Callable[[Entry], None],
    is_sound: Callable[[Array], bool] = lambda data: False,
) -> Array:
    return cached(f"{file.key}|{_variant(skip)}", "data", make, is_sound)


def _check(scanned: Scanned) -> None:
    offsets, summary = scanned
    check_facts(summary.facts)
    is_counted = len(offsets) - 1 == summary.count == summary.facts["records"]
    if not (is_counted and offsets[-1] == summary.size >= 0 and isinstance(summary.digest, str)):
        raise ValueError("no scan gives this index")


def _scan(
    file: File,
    stored: Array,
    emit: Emit,
    progress: Progress,
    *,
    skip: bool,
    store: Callable[[Callable[[Entry], None]], Array],
) -> Summary:
    """`store` makes the copy of a compressed file."""
    scanner = Scanner(file.name, emit, skip=skip)
    compression, next_step = compression_of(stored[:HEADER_BYTES].tobytes()), STEP_BYTES

    def scan_so_far(copy: Entry) -> None:
        nonlocal next_step
        if copy.size < next_step:
            return
        data, next_step = copy.map(), copy.size + STEP_BYTES
        scanner.advance(data, is_whole=False)
        # The next record's header may already say that the file will not fit.
        header = data[scanner.position :][:HEADER_BYTES].tobytes()
        if starts_with_record(header):
            refuse_oversized(scanner.position + int.from_bytes(header[:WORD], "little"), file.name)

    def decompress_and_scan(copy: Entry) -> None:
        # Scanning as the copy grows refuses a file that is not records before it fills the disk.
        problem = write_inflated(file, str(compression), copy, lambda: scan_so_far(copy))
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

    emit(size.to_bytes(WORD, "little"))
    facts: dict[str, Any] = scanner.facts() | {"compression": compression}
    return Summary(facts["records"], str(facts["digest"]), size, facts)
