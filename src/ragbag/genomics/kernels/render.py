"""Turns rows and their calls into a batch's sequences, writing each output byte once.

A window is assembled as letters, then encoded a stride at a time in buffers that stay in the
first-level cache. Only the last step touches the output.
"""

from __future__ import annotations

from typing import Any

from ragbag.genomics.kernels import lines
from ragbag.genomics.kernels.assemble import (
    KEEP,
    PAGE,
    PAGE_BITS,
    TO_N,
    assemble,
    choose_edits,
    is_packed,
    trace,
)
from ragbag.genomics.kernels.block_search import ROW_BYTES, row_at
from ragbag.genomics.kernels.calls import CALL_BYTES
from ragbag.genomics.kernels.lines import LINE, LOWER_CASE
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import copy_bytes, load_u8, store_u8, struct, word_at

STRIDE = 1024
"""Bases encoded at a time."""
WEIGHTS_AT, ELEMENTS_AT, STAGING_BYTES = 2 * STRIDE, 10 * STRIDE, 42 * STRIDE
"""The staging area holds, for each base of a stride: the tokens of two haplotypes (2 bytes), four
weights for each haplotype (8), and four elements of up to 8 bytes (32)."""

BYTES, TOKENS, CHANNELS_LAST, CHANNELS_FIRST = range(4)
ALL_BITS = 0xFF
CHANNELS = 4

JOB, job_at = struct(
    "length",
    "copies",  # haplotypes assembled for each row
    "is_mean",
    "form",
    "itemsize",
    "alphabet",
    "weights",  # byte 0 for a base's own channel, byte 1 for every channel of an unknown base
    "levels",  # the table for `widen`; 0 if weights or tokens are already the output
    "soft_mask",
    "snvs_only",
    "marks_missing",
    "pages",  # each reference page's address and size; address 0 until it is loaded
    "wanted",  # a byte for each page, that asks for it to be loaded
    "last_page",
    "lacks_pages",
    "streams",  # whether the output is too large to stay in the cache
    "scratch",  # STAGING_BYTES, then room for two windows with a line to spare around each
    "ahead",  # reference bases to fetch for the next row, while this one is written
    "ahead_end",
    "ahead_step",
)


@inline
def sequence_bytes(job: Any) -> int:
    return int(job.length * job.itemsize * (CHANNELS if job.form >= CHANNELS_LAST else 1))


@inline
def _write(job: Any, target: int, source: int, size: int, mask: int) -> None:
    """Copy to the output, keeping only the bits of `mask`. Large output bypasses the cache."""
    done = 0
    if job.streams and size >= 2 * LINE:
        done = -target & (LINE - 1)
        for at in range(done):
            store_u8(target + at, load_u8(source + at) & mask)
        ahead, ahead_end, step = job.ahead, job.ahead_end, job.ahead_step
        while done + LINE <= size:
            lines.stream_line(target + done, source + done, mask)
            done += LINE
            if ahead < ahead_end:
                lines.prefetch_far(ahead)
                ahead += step
        job.ahead = ahead
    elif size >= LINE:
        for at in range(0, size - LINE, LINE):
            lines.keep_bits(target + at, source + at, mask)
        lines.keep_bits(target + size - LINE, source + size - LINE, mask)
        return
    if mask == ALL_BITS:
        copy_bytes(target + done, source + done, size - done)
    else:
        for at in range(done, size):
            store_u8(target + at, load_u8(source + at) & mask)


@helper
def _write_elements(job: Any, target: int, source: int, count: int, mask: int) -> None:
    """Write a byte for each element: as it is, or through the table of levels."""
    itemsize, levels = job.itemsize, job.levels
    if levels:
        wide = job.scratch + ELEMENTS_AT
        if itemsize == 1:
            for at in range(0, count, LINE):
                lines.widen_1(wide + at, source + at, levels)
        elif itemsize == 2:
            for at in range(0, count, LINE // 2):
                lines.widen_2(wide + 2 * at, source + at, levels)
        elif itemsize == 4:
            for at in range(0, count, LINE // 4):
                lines.widen_4(wide + 4 * at, source + at, levels)
        else:
            for at in range(0, count, LINE // 8):
                lines.widen_8(wide + 8 * at, source + at, levels)
        source = wide
    _write(job, target, source, count * itemsize, mask)


@inline
def _orient(job: Any, row: Any, window: int, start: int, count: int, room: int) -> int:
    """The address of output letters `start` on, which are put in `room` if they must change."""
    letters = window + start
    if row.is_reversed:
        last_line = window + job.length - start - LINE
        for at in range(0, count, LINE):
            lines.reverse_complement(room + at, last_line - at, 0)
        letters = room
    if job.soft_mask == TO_N:
        for at in range(0, count, LINE):
            lines.mask_lower_case(room + at, letters + at, 0)
        letters = room
    return letters


@inline
def _weigh(job: Any, tokens: int, count: int, channel: int, target: int) -> None:
    """Turn tokens into one-hot weights: of all four channels if they come last, or else of one."""
    weights = job.weights | channel << 16
    if job.form == CHANNELS_LAST:
        for first in range(0, count, LINE):
            for part in range(CHANNELS):  # unrolled, as a loop of one step may be slow
                at = first + part * LINE // CHANNELS
                lines.weigh_all_channels(target + CHANNELS * at, tokens + at, weights)
    else:
        for at in range(0, count, LINE):
            lines.weigh_one_channel(target + at, tokens + at, weights)


@helper
def encode(job: Any, row: Any, window: int, window_bytes: int, target: int) -> None:
    """Write one sequence, or the mean of two that lie `window_bytes` apart."""
    length, form, alphabet = job.length, job.form, job.alphabet
    tokens, weights = job.scratch, job.scratch + WEIGHTS_AT
    across, planes = (CHANNELS, 1) if form == CHANNELS_LAST else (1, CHANNELS)
    for start in range(0, length, STRIDE):
        count = min(STRIDE, length - start)
        if form == BYTES:
            mask = ALL_BITS if job.soft_mask == KEEP else ALL_BITS - LOWER_CASE
            letters = _orient(job, row, window, start, count, tokens)
            _write_elements(job, target + start, letters, count, mask)
            continue
        for copy in range(1 + job.is_mean):
            room = tokens + copy * STRIDE
            letters = _orient(job, row, window + copy * window_bytes, start, count, room)
            for at in range(0, count, LINE):
                lines.tokenize(room + at, letters + at, alphabet)
        if form == TOKENS:
            _write_elements(job, target + start * job.itemsize, tokens, count, ALL_BITS)
            continue
        for plane in range(planes):
            for copy in range(1 + job.is_mean):
                _weigh(
                    job, tokens + copy * STRIDE, count, plane, weights + CHANNELS * copy * STRIDE
                )
            if job.is_mean:
                for at in range(0, across * count, LINE):
                    lines.add(weights + at, weights + at, weights + CHANNELS * STRIDE + at)
            place = (plane * length + across * start) * job.itemsize
            _write_elements(job, target + place, weights, across * count, ALL_BITS)


@inline
def _look_ahead(job: Any, row: Any) -> None:
    """Note where a row's reference lies, up to the end of a page."""
    start = max(row.anchor - row.left, row.origin)
    job.ahead = job.ahead_end = 0
    if start < row.contig_end:
        place = row.offset + start
        page, within = word_at(job.pages, 2 * (place >> PAGE_BITS)), place & (PAGE - 1)
        if page:
            shift = 2 * is_packed(job, place >> PAGE_BITS)
            job.ahead = page + (within >> shift)
            job.ahead_end = page + (min(within + job.length, PAGE) >> shift) + LINE
            job.ahead_step = LINE // 2 >> shift


@kernel
def render(
    address: int, rows: int, count: int, calls: int, bounds: int, target: int, coordinates: int
) -> None:
    """Write each row's sequences and, unless 0 is given, their coordinates. Alters the calls."""
    job = job_at(address)
    length = job.length
    windows, window_bytes = job.scratch + STAGING_BYTES + LINE, (length + 3 * LINE) & -LINE
    for number in range(count):
        row = row_at(rows + number * ROW_BYTES)
        _look_ahead(job, row_at(rows + min(number + 1, count - 1) * ROW_BYTES))
        for copy in range(job.copies):
            haplotype = number * job.copies + copy
            edits = calls + CALL_BYTES * word_at(bounds, haplotype)
            end = calls + CALL_BYTES * word_at(bounds, haplotype + 1)
            end = choose_edits(edits, end, job.snvs_only, job.marks_missing)
            assemble(job, row, edits, end, windows + copy * job.is_mean * window_bytes)
            if coordinates:
                trace(row, edits, end, coordinates + 4 * length * haplotype, length)
            if copy or not job.is_mean:
                encode(job, row, windows, window_bytes, target)
                target += sequence_bytes(job)
