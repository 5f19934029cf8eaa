"""Applies a haplotype's calls to the reference, giving its letters and where they came from."""

from __future__ import annotations

from typing import Any

from ragbag.genomics.kernels import lines
from ragbag.genomics.kernels.calls import (
    ABSENT,
    APPLIED,
    CALL_BYTES,
    INVERTED,
    KIND,
    MISSING,
    OVERLAPPED,
    SNV,
    call_at,
)
from ragbag.genomics.kernels.lines import LINE
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import copy_bytes, fill_bytes, load_u8, store_u8, store_u32, word_at

PAGE_BITS = 18
PAGE = 1 << PAGE_BITS
"""The bases in one record of the stored reference."""
CASE_BITS_AT = PAGE // 4
PACKED_PAGE_BYTES = CASE_BITS_AT + PAGE // 8
"""A whole page of only A, C, G and T has two bits for each base, then one for its case."""

UPPER, KEEP, TO_N = range(3)
"""What becomes of the reference's lower case."""

N = ord("N")
NOWHERE = -1


@inline
def _push(edits: int, end: int, start: int, stop: int, bases: int, size: int, kind: int) -> int:
    """Append an edit unless an earlier one is in its way. Real calls replace missing ones."""
    if end > edits:
        last = call_at(end - CALL_BYTES)
        if start < last.end:
            if bases and last.kind == MISSING and start >= last.start:
                last.end, last.size = start, start - last.start
            elif bases or stop <= last.end:
                return end
            else:
                start, size = last.end, stop - last.end
    edit = call_at(end)
    edit.start, edit.end, edit.bases, edit.size = start, stop, bases, size
    edit.kind = kind
    return end + CALL_BYTES


@helper
def choose_edits(calls: int, calls_end: int, snvs_only: int, marks_missing: int) -> int:
    """Keep, in place, the calls that change the sequence: in order, and none overlapping."""
    end = calls
    absent_until = 0
    for address in range(calls, calls_end, CALL_BYTES):
        call = call_at(address)
        start, stop, bases, size = call.start, call.end, call.bases, call.size
        kind = call.kind & KIND
        if call.position < absent_until:
            continue
        if kind == ABSENT or (kind == MISSING and marks_missing):
            absent_until = stop if kind == ABSENT else absent_until
            end = _push(calls, end, start, stop, 0, stop - start, MISSING)
        elif (call.kind & SNV and kind <= OVERLAPPED) if snvs_only else kind == APPLIED:
            last, applied = call_at(end - CALL_BYTES), APPLIED | call.kind & INVERTED
            if end > calls and last.bases and stop == last.start > start and not snvs_only:
                # An SNV on the anchor of an insertion that the file listed first.
                held = last.start, last.end, last.bases, last.size
                end = _push(calls, end - CALL_BYTES, start, stop, bases, size, APPLIED)
                start, stop, bases, size = held
            end = _push(calls, end, start, stop, bases, size, applied)
    return end


@inline
def edited_position(anchor: int, edits: int, edits_end: int) -> int:
    """Where a base lies on the haplotype, whose positions are the reference's up to the first edit.

    For a deleted base, it is where the first one after it that survives lies.
    """
    first = anchor
    for address in range(edits, edits_end, CALL_BYTES):
        edit = call_at(address)
        if edit.end > anchor:
            passed = max(anchor - edit.start, 0)
            return int(first + min(edit.size, passed) - passed)
        first += edit.size - (edit.end - edit.start)
    return first


@inline
def is_packed(job: Any, page: int) -> bool:
    return bool(word_at(job.pages, 2 * page + 1) < PAGE and page != job.last_page)


@inline
def _unpack(job: Any, target: int, page: int, start: int, count: int) -> None:
    """Writes whole lines: it puts back the letters before `target`, and overwrites some after."""
    lead = start & (LINE - 1)
    first, spare = target - lead, job.scratch
    lines.keep_bits(spare, target - LINE, -1)
    for at in range(0, lead + count, LINE):
        lines.unpack(first + at, page + ((start - lead + at) >> 2), 0)
    if job.soft_mask != UPPER:
        for at in range(0, lead + count, LINE):
            cases = page + CASE_BITS_AT + ((start - lead + at) >> 3)
            lines.lower_where(first + at, first + at, cases)
    lines.keep_bits(target - LINE, spare, -1)


@helper
def _copy_reference(job: Any, row: Any, target: int, start: int, count: int) -> None:
    """Write `count` letters from position `start`, with N outside the contig."""
    end = start + count
    while start < end:
        if start < row.origin or start >= row.contig_end:
            step = (min(row.origin, end) if start < row.origin else end) - start
            fill_bytes(target, N, step)
        else:
            place = row.offset + start
            page, within = place >> PAGE_BITS, place & (PAGE - 1)
            step = min(end - start, row.contig_end - start, PAGE - within)
            source = word_at(job.pages, 2 * page)
            if not source:
                store_u8(job.wanted + page, 1)
                job.lacks_pages = 1
            elif is_packed(job, page):
                _unpack(job, target, source, within, step)
            else:
                copy_bytes(target, source + within, step)
        target += step
        start += step


@helper
def assemble(job: Any, row: Any, edits: int, edits_end: int, letters: int) -> None:
    """Write the window's letters, on the plus strand."""
    length, first = row.length, edited_position(row.anchor, edits, edits_end) - row.left

    # Only indels break the copying of the reference. Output base i is position i + `shift`.
    shift, done = first, 0
    for address in range(edits, edits_end, CALL_BYTES):
        edit = call_at(address)
        growth = edit.size - (edit.end - edit.start)
        if growth:
            stop = min(edit.start - shift, length)
            _copy_reference(job, row, letters + done, done + shift, stop - done)
            shift -= growth
            done = min(max(edit.end - shift, 0), length)
    _copy_reference(job, row, letters + done, done + shift, length - done)

    # Then each edit's own bases go over the copy.
    shift = first
    for address in range(edits, edits_end, CALL_BYTES):
        edit = call_at(address)
        at = edit.start - shift
        shift -= edit.size - (edit.end - edit.start)
        start, stop = max(at, 0), min(at + edit.size, length)
        if start >= stop:
            continue
        if not edit.bases:
            fill_bytes(letters + start, N, stop - start)
        elif edit.size == 1:
            store_u8(letters + start, load_u8(edit.bases))
        else:
            copy_bytes(letters + start, edit.bases + start - at, stop - start)


@inline
def _number(row: Any, target: int, length: int, start: int, stop: int, shift: int) -> None:
    """Give output bases `start` to `stop` their positions, if those lie on the contig."""
    start = max(start, 0, row.origin - shift)
    stop = min(stop, length, row.contig_end - shift)
    if row.is_reversed:
        for index in range(length - stop, length - start):
            store_u32(target + 4 * index, length - 1 - index + shift)
    else:
        for index in range(start, stop):
            store_u32(target + 4 * index, index + shift)


@helper
def trace(row: Any, edits: int, edits_end: int, target: int, length: int) -> None:
    """Write each output base's reference position as an int32; NOWHERE if it has none."""
    fill_bytes(target, NOWHERE, 4 * length)
    shift, done = edited_position(row.anchor, edits, edits_end) - row.left, 0
    for address in range(edits, edits_end, CALL_BYTES):
        edit = call_at(address)
        span = edit.end - edit.start
        if edit.size != span:
            _number(row, target, length, done, edit.start + min(edit.size, span) - shift, shift)
            shift -= edit.size - span
            done = edit.end - shift
        elif edit.kind & INVERTED:
            _number(row, target, length, done, edit.start - shift, shift)
            done = edit.end - shift
            for index in range(max(edit.start - shift, 0), min(done, length)):
                place = length - 1 - index if row.is_reversed else index
                store_u32(target + 4 * place, edit.start + done - 1 - index)
    _number(row, target, length, done, length, shift)
