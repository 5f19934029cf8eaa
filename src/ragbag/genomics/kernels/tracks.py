"""Packs a track's intervals into pages, and reads many tracks as one `(bins, tracks)` array.

A page covers 2**16 bases. It holds a word for each interval whose value is not zero: the first and
the last base as uint16, and the value as float32. Where that would take more room, it holds a
float32 for each base from the first such interval to the last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from ragbag.genomics.kernels import lines
from ragbag.genomics.kernels.intervals import FLOAT, INTERVAL_BYTES, has_value
from ragbag.genomics.kernels.lines import LINE
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    I32,
    I64,
    WORD,
    copy_bytes,
    fill_bytes,
    load_u32,
    operation,
    pick,
    pointer,
    prefetch_range,
    set_word,
    spread,
    store_u32,
    struct,
    word_at,
)
from ragbag.kernels.output import write_bytes

PAGE_BITS = 16
PAGE = 1 << PAGE_BITS
FLOATS_PER_LINE = LINE // FLOAT
AS_INTERVALS = -1
FEW_TRACKS = 8
"""With fewer, a row is too narrow for vectors to help."""
FETCHED_BYTES = 8 * LINE

SUM, MEAN, MAX = range(3)

TRACK_PAGE, page_at = struct(
    "offset",  # in the track's data
    "count",  # of its intervals or values
    "first",  # the base that its first value stands for, or AS_INTERVALS
)
PAGE_BYTES = TRACK_PAGE.itemsize

WINDOW, window_at = struct(
    "start",  # of its first bin
    "limit",  # no position from here on has a value
    "page_shift",  # add this to the number of a page on the contig to get its number in a track
    "is_reversed",
)
WINDOW_BYTES = WINDOW.itemsize

BINNING, binning_at = struct(
    "tracks",
    "data",  # for each track, the address of its data
    "pages",  # and that of its TRACK_PAGEs
    "reversed_columns",  # and the column that it has in a reversed window
    "bin",
    "bins",
    "agg",
    "tile_bins",  # the bins that are made at a time, so that they stay in the cache
    "tile",  # scratch, a float32 for each of those bins and each track, a row and a line more
    "changes",  # scratch, as large; all zero between tiles
    "row",  # scratch, a float32 for each track, and a line more
    "totals",  # scratch, a float64 for each bin of a tile
    "covered",  # scratch, a word for each bin of a tile: its bases that have a value
    "cursors",  # scratch, a word for each track: the next interval in its present page
)


@inline
def _single(bits: int) -> float:
    return np.float64(np.uint32(bits).view(np.float32))


@inline
def _single_bits(value: float) -> int:
    return int(np.int64(np.float32(value).view(np.int32)))


@inline
def _double(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@inline
def _interval(word: int) -> tuple[int, int, int]:
    """Its start and end within the page, and the bits of its value."""
    return word & 0xFFFF, (word >> 16 & 0xFFFF) + 1, word >> 32 & 0xFFFFFFFF


@inline
def _add_interval(first: int, end: int, start: int, stop: int, bits: int) -> int:
    """Append to the intervals from `first` to `end`, or lengthen the last. Gives the new end."""
    if not has_value(bits) or start >= stop:
        return end
    if end > first:
        last_start, last_stop, last_bits = _interval(word_at(end, -1))
        if last_stop == start and last_bits == bits:
            start, end = last_start, end - WORD
    set_word(end, 0, start | stop - 1 << 16 | bits << 32)
    return end + WORD


@inline
def _finish_page(page: Any, first: int, end: int, scratch: int) -> int:
    """Keep the intervals from `first` to `end`, or put values in their place. Gives the new end."""
    page.count, page.first = (end - first) // WORD, AS_INTERVALS
    if end == first:
        return end
    low, high = _interval(word_at(first, 0))[0], _interval(word_at(end, -1))[1]
    if FLOAT * (high - low) > end - first:
        return end
    fill_bytes(scratch, 0, FLOAT * (high - low))
    for number in range(page.count):
        start, stop, bits = _interval(word_at(first, number))
        for base in range(start - low, stop - low):
            store_u32(scratch + FLOAT * base, bits)
    page.count, page.first = high - low, low
    copy_bytes(first, scratch, FLOAT * page.count)
    return first + FLOAT * (high - low)


@kernel
def pack_pages(
    intervals: int, count: int, pieces: int, piece_count: int, pages: int, out: int, scratch: int
) -> int:
    """Pack what rising intervals have in rising ranges that each lie in one page.

    `out` has room for a word for each interval and each range. Gives the bytes that were written.
    """
    at, last = intervals, intervals + INTERVAL_BYTES * count
    first = end = out
    for piece in range(piece_count):
        low, high = word_at(pieces, 2 * piece), word_at(pieces, 2 * piece + 1)
        base = low & -PAGE
        while at < last and load_u32(at) < high:
            start, stop = max(load_u32(at), low), min(load_u32(at + 4), high)
            end = _add_interval(first, end, start - base, stop - base, load_u32(at + 8))
            if load_u32(at + 4) > high:
                break
            at += INTERVAL_BYTES
        if piece + 1 == piece_count or word_at(pieces, 2 * piece + 2) & -PAGE != base:
            page = page_at(pages)
            page.offset, pages = first - out, pages + PAGE_BYTES
            first = end = _finish_page(page, first, end, scratch)
    return end - out


def _reduction(identity: float, combine: Callable[..., Any]) -> Callable[[int, int], int]:
    """Make `reduce(address, count)`: the bits of a float64, from up to a line of float32."""

    def emit(builder: Any, address: Any, count: Any) -> Any:
        singles = ir.VectorType(ir.FloatType(), FLOATS_PER_LINE)
        doubles = ir.VectorType(ir.DoubleType(), FLOATS_PER_LINE)
        lanes = ir.VectorType(I32, FLOATS_PER_LINE)(list(range(FLOATS_PER_LINE)))
        is_used = builder.icmp_signed("<", lanes, spread(builder, count, lanes))
        values = builder.load(pointer(builder, address, singles), align=1)
        values = builder.select(is_used, values, singles([identity] * FLOATS_PER_LINE))
        values = builder.fpext(values, doubles)
        while (half := values.type.count // 2) > 0:
            low, high = (pick(builder, values, [*range(n, n + half)]) for n in (0, half))
            values = combine(builder, low, high)
        return builder.bitcast(builder.extract_element(values, I32(0)), I64)

    return operation(2)(emit)


_sum_line = _reduction(0.0, lambda builder, a, b: builder.fadd(a, b))
_max_line = _reduction(
    -np.inf, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)


@inline
def _add_to_bin(job: Any, number: int, total: float, covered: int, is_max: bool) -> None:
    before = _double(word_at(job.totals, number))
    if is_max:
        total = max(total, before) if word_at(job.covered, number) else total
        set_word(job.covered, number, word_at(job.covered, number) + covered)
    else:
        total += before
    set_word(job.totals, number, np.float64(total).view(np.int64))


@inline
def _bin_intervals(
    job: Any, at: int, end: int, low: int, high: int, origin: int, is_max: bool
) -> int:
    """Add a page's intervals from `low` to `high` to the bins that count from `origin`.

    Gives the first interval that is not yet used up.
    """
    size, empty = job.bin, -np.inf if is_max else 0.0
    number = (low - origin) // size
    bin_end, total, covered = origin + (number + 1) * size, empty, 0
    while at < end:
        start, stop, bits = _interval(word_at(at, 0))
        if start >= high:
            break
        value, start, last = _single(bits), max(start, low), min(stop, high)
        while last > bin_end:
            if start < bin_end:
                total = max(total, value) if is_max else total + value * (bin_end - start)
                covered, start = covered + bin_end - start, bin_end
            _add_to_bin(job, number, total, covered, is_max)
            number, bin_end, total, covered = number + 1, bin_end + size, empty, 0
        total = max(total, value) if is_max else total + value * (last - start)
        covered += last - start
        if stop > high:
            break
        at += WORD
    _add_to_bin(job, number, total, covered, is_max)
    return at


@inline
def _bin_values(job: Any, values: int, low: int, high: int, origin: int, is_max: bool) -> None:
    """The same for a page of values. `values` is where that of the page's first base would lie."""
    number = (low - origin) // job.bin
    while low < high:
        stop = min(origin + (number + 1) * job.bin, high)
        total = -np.inf if is_max else 0.0
        for base in range(low, stop, FLOATS_PER_LINE):
            if is_max:
                total = max(total, _double(_max_line(values + FLOAT * base, stop - base)))
            else:
                total += _double(_sum_line(values + FLOAT * base, stop - base))
        _add_to_bin(job, number, total, stop - low, is_max)
        number, low = number + 1, stop


@inline
def _toggle(address: int, bits: int) -> None:
    store_u32(address, load_u32(address) ^ bits)


@inline
def _mark_intervals(at: int, end: int, low: int, high: int, changes: int, step: int) -> int:
    """Note where values begin and end. The edge before base `b` lies at `changes + b * step`."""
    while at < end:
        start, stop, bits = _interval(word_at(at, 0))
        if start >= high:
            break
        _toggle(changes + step * max(start, low), bits)
        _toggle(changes + step * min(stop, high), bits)
        if stop > high:
            break
        at += WORD
    return at


@inline
def _mark_values(values: int, low: int, high: int, changes: int, step: int) -> None:
    before = 0
    for base in range(low, high):
        bits = load_u32(values + FLOAT * base)
        _toggle(changes + step * base, bits ^ before)
        before = bits
    if low < high:
        _toggle(changes + step * high, before)


@inline
def _first_ending_after(intervals: int, count: int, base: int) -> int:
    low = 0
    while low < count:
        middle = (low + count) >> 1
        if _interval(word_at(intervals, middle))[1] <= base:
            low = middle + 1
        else:
            count = middle
    return intervals + WORD * low


@helper
def _read_track(job: Any, window: Any, track: int, start: int, end: int, changes: int) -> None:
    """Add a track's positions from `start` to `end` to the bins or, for bins of 1, the changes."""
    step = FLOAT * job.tracks * (-1 if window.is_reversed else 1)
    position, end = max(start, 0), min(end, window.limit)
    while position < end:
        base = position & -PAGE
        low, high, origin = position - base, min(end - base, PAGE), start - base
        number = window.page_shift + (position >> PAGE_BITS)
        page = page_at(word_at(job.pages, track) + number * PAGE_BYTES)
        data, edges = word_at(job.data, track) + page.offset, changes - origin * step
        if page.first != AS_INTERVALS:
            values = data - FLOAT * page.first
            low, high = max(low, page.first), min(high, page.first + page.count)
            if job.bin == 1:
                _mark_values(values, low, high, edges, step)
            else:
                _bin_values(job, values, low, high, origin, job.agg == MAX)
            prefetch_range(values + FLOAT * high, FETCHED_BYTES)
        else:
            at, last = word_at(job.cursors, track), data + WORD * page.count
            if position == window.start or low == 0:
                at = _first_ending_after(data, page.count, low)
            if job.bin == 1:
                at = _mark_intervals(at, last, low, high, edges, step)
            elif job.agg == MAX:
                at = _bin_intervals(job, at, last, low, high, origin, True)
            else:
                at = _bin_intervals(job, at, last, low, high, origin, False)
            set_word(job.cursors, track, at)
            prefetch_range(at, FETCHED_BYTES)
        position = base + PAGE


@inline
def _store_bins(job: Any, target: int, step: int, count: int) -> None:
    """Move one track's totals into its column of the tile. A base with no value counts as 0."""
    totals, covered, agg, size = job.totals, job.covered, job.agg, job.bin
    for number in range(count):
        total = _double(word_at(totals, number))
        if agg == MEAN:
            total /= size
        elif agg == MAX and word_at(covered, number) < size:
            total = max(total, 0.0)
        store_u32(target + number * step, _single_bits(total))


@helper
def _apply_changes(job: Any, count: int) -> None:
    """Each row of the tile is the row before it, with the bits that change there toggled."""
    row_bytes, row, tile, changes = FLOAT * job.tracks, job.row, job.tile, job.changes
    if job.tracks < FEW_TRACKS:
        for column in range(0, row_bytes, FLOAT):
            bits = 0
            for at in range(column, count * row_bytes, row_bytes):
                bits ^= load_u32(changes + at)
                store_u32(tile + at, bits)
    else:
        fill_bytes(row, 0, row_bytes)
        for first in range(0, count * row_bytes, row_bytes):
            for at in range(0, row_bytes, LINE):  # the next row overwrites what spills into it
                lines.xor(row + at, row + at, changes + first + at)
                lines.keep_bits(tile + first + at, row + at, -1)
    fill_bytes(changes, 0, (count + 1) * row_bytes)


@kernel
def read_tracks(address: int, windows: int, count: int, target: int) -> None:
    """Write each window's bins, a tile at a time."""
    job = binning_at(address)
    row_bytes = FLOAT * job.tracks
    for number in range(count):
        window = window_at(windows + number * WINDOW_BYTES)
        for first in range(0, job.bins, job.tile_bins):
            bins = min(job.tile_bins, job.bins - first)
            start = window.start + first * job.bin
            for track in range(job.tracks):
                place = word_at(job.reversed_columns, track) if window.is_reversed else track
                column = FLOAT * place
                if job.bin > 1:
                    fill_bytes(job.totals, 0, WORD * bins)
                    fill_bytes(job.covered, 0, WORD * bins * (job.agg == MAX))
                changes = job.changes + column + window.is_reversed * bins * row_bytes
                _read_track(job, window, track, start, start + bins * job.bin, changes)
                if job.bin > 1:
                    top = job.tile + column + window.is_reversed * (bins - 1) * row_bytes
                    _store_bins(job, top, -row_bytes if window.is_reversed else row_bytes, bins)
            if job.bin == 1:
                _apply_changes(job, bins)
            row = job.bins - first - bins if window.is_reversed else first
            place = target + (number * job.bins + row) * row_bytes
            write_bytes(place, job.tile, bins * row_bytes, True)
