"""Finds a haplotype's calls near a window. `kernels/encoding.py` writes what this reads."""

from __future__ import annotations

from typing import Any

from ragbag.genomics.kernels.block_layout import (
    DAMAGED,
    FIELD_BITS,
    HEADER_BYTES,
    LAYOUT_BYTES,
    MAX_LOW_BITS,
    layout_at,
)
from ragbag.genomics.kernels.calls import (
    APPLIED,
    CALL_BYTES,
    IGNORED,
    INVERTED,
    KIND,
    MISSING,
    SNV,
    call_at,
)
from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import (
    CACHE_LINE,
    load_i64,
    load_u8,
    prefetch,
    prefetch_range,
    set_word,
    shift_right,
    store_u8,
    struct,
    trailing_zeros,
    word_at,
)
from ragbag.kernels.status import OK

MISSING_CODE = 4
"""Lower codes are SNVs to A, C, G and T. Higher ones point into the block's heap."""
FIRST_HEAP_CODE = 5
ANCHORED = 16
"""In a heap item's kind: the first base of REF stays."""
MAX_VARINT_BYTES = 5
SHORT_RUN_BITS = FIELD_BITS - MAX_LOW_BITS
SHORT_RUN = (1 << SHORT_RUN_BITS) - 1
"""A Rice code whose run of zeros ends within these bits comes whole with one load."""
NO_MORE = 1 << 62

FIRST_MARGIN = 64
"""Reference bases searched beyond a window, as deletions pull them in. It grows as needed."""

FULL, NOT_LOADED = DAMAGED + 1, DAMAGED + 2

ROW, row_at = struct(
    "anchor",  # a reference position
    "left",  # how many of the window's bases come before it
    "length",
    "is_reversed",
    "haplotype",  # the first that is wanted
    "offset",  # where position 0 of the contig would lie among the reference's pages
    "origin",  # the contig's known bases
    "contig_end",
    "first_block",
    "block_count",
    "near_block",  # where to start looking: near the first that can reach the window
)
ROW_BYTES = ROW.itemsize

SEARCH, search_at = struct(
    "starts",  # for each block, its first position
    "reaches",  # the last base that any of its entries touches, plus one
    "earlier_reaches",  # the greatest reach of the blocks before it on the contig
    "group_reaches",  # the greatest reach of the `number & -number` blocks from it on
    "layouts",  # its LAYOUT
    "wanted",  # a byte that asks for it to be loaded
    "letters",  # the address of "ACGT"
    "block",  # out: the one that is damaged
)

LOOK_AHEAD = 4
"""How many rows ahead blocks are brought into the cache."""
MAX_FETCHED_BLOCKS = 8
MAX_FETCHED_TABLE_BYTES = 2048


@inline
def _bits(base: int, at: int, width: int) -> int:
    word: int = shift_right(load_i64(base + (at >> 3)), at & 7)
    return word & ((1 << width) - 1)


@inline
def _varint(at: int, end: int, status: int) -> tuple[int, int, int]:
    """A status, a value and the address after it. A failure before this one is passed on."""
    value = 0
    for place in range(min(MAX_VARINT_BYTES, end - at)):
        byte = load_u8(at + place)
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return status, value, at + place + 1
    return DAMAGED, 0, end


@inline
def _describe(call: Any, position: int, code: int, heap: int, heap_end: int, letters: int) -> int:
    call.position = position
    if code < FIRST_HEAP_CODE:
        is_snv = code < MISSING_CODE
        call.start, call.end, call.bases, call.size = position, position + 1, letters + code, is_snv
        call.kind, call.allele, call.rank = APPLIED + SNV if is_snv else MISSING, is_snv, 0
        return OK
    status, kind, at = _varint(heap + code - FIRST_HEAP_CODE, heap_end, OK)
    status, call.allele, at = _varint(at, heap_end, status)
    status, call.rank, at = _varint(at, heap_end, status)
    status, span, at = _varint(at, heap_end, status)
    status, call.size, call.bases = _varint(at, heap_end, status)
    call.start = position + (kind & ANCHORED != 0)
    call.end, call.kind = call.start + span, kind & (KIND | SNV | INVERTED)
    return status if call.bases + call.size <= heap_end and kind & KIND <= IGNORED else DAMAGED


@inline
def _pick(condition: bool, then: int, otherwise: int) -> int:
    """A choice with no branch to mispredict."""
    return otherwise ^ ((then ^ otherwise) & (0 - condition))


@inline
def _next_rare(base: int, at: int, end: int, low_bits: int, entry: int) -> tuple[int, int]:
    """The entry after `entry` in a Rice-coded list, or NO_MORE; and the bit after its code."""
    word, zeros = _bits(base, at, FIELD_BITS), 0
    while not word & SHORT_RUN and at < end:
        at, zeros = min(at + SHORT_RUN_BITS, end), zeros + SHORT_RUN_BITS
        word = _bits(base, at, FIELD_BITS)
    run = trailing_zeros(word | (SHORT_RUN + 1))
    gap = (zeros + run) << low_bits | (word >> (run + 1)) & ((1 << low_bits) - 1)
    return _pick(at < end, entry + 1 + gap, NO_MORE), min(at + run + 1 + low_bits, end)


@inline
def _next_common(base: int, numbers: int, number_bits: int, pattern: int) -> int:
    """The entry that the pattern's lowest bit stands for, or NO_MORE."""
    bit = trailing_zeros(pattern) & 63
    return _pick(pattern != 0, bit + _bits(base, numbers + bit * number_bits, number_bits), NO_MORE)


@inline
def _person(layout: Any, haplotype: int) -> tuple[int, int]:
    """The bit at which a haplotype's list begins, and the one at which its pattern is."""
    at = layout.people + haplotype * (layout.offset_bits + layout.pattern_bits)
    return layout.lists + _bits(layout.base, at, layout.offset_bits), at + layout.offset_bits


@inline
def _read_block(
    search: Any, block: int, haplotype: int, low: int, high: int, out: int, out_end: int
) -> tuple[int, int]:
    """Append the calls that may touch `low` to `high`. Gives a status and the new end."""
    layout = layout_at(search.layouts + block * LAYOUT_BYTES)
    base, entries, longest, commons = layout.base, layout.entries, layout.longest, layout.commons
    table, numbers, number_bits = layout.table, layout.numbers, layout.number_bits
    position_bits, code_bits, low_bits = layout.position_bits, layout.code_bits, layout.low_bits
    entry_bits, heap_end = position_bits + code_bits, base + table // 8
    at, pattern_at = _person(layout, haplotype)
    end, _ = _person(layout, haplotype + 1)
    pattern = _bits(base, pattern_at, layout.pattern_bits)
    if at > end or end > layout.limit or pattern >= (layout.patterns or 1 << commons):
        return DAMAGED, out
    if layout.patterns:
        pattern = _bits(base, layout.dictionary + pattern * commons, commons)

    # Step over the entries that end before the range: first the rare ones, then the common.
    start, heap = word_at(search.starts, block), base + HEADER_BYTES
    passed = low - longest - start
    rare, at = _next_rare(base, at, end, low_bits, -1)
    while rare < entries and _bits(base, table + rare * entry_bits, position_bits) <= passed:
        rare, at = _next_rare(base, at, end, low_bits, rare)
    common = _next_common(base, numbers, number_bits, pattern)
    while common < entries and _bits(base, table + common * entry_bits, position_bits) <= passed:
        pattern &= pattern - 1
        common = _next_common(base, numbers, number_bits, pattern)

    # Merge the two from there on.
    while True:
        entry, is_common = min(common, rare), common < rare
        if entry >= entries:
            return OK if entry == NO_MORE else DAMAGED, out
        position = start + _bits(base, table + entry * entry_bits, position_bits)
        if position >= high:
            return OK, out
        if out == out_end:
            return FULL, out
        code = _bits(base, table + entry * entry_bits + position_bits, code_bits)
        if _describe(call_at(out), position, code, heap, heap_end, search.letters) != OK:
            return DAMAGED, out
        out += CALL_BYTES
        pattern &= pattern - is_common
        common = _next_common(base, numbers, number_bits, pattern)
        later_rare, later_at = _next_rare(base, at, end, low_bits, rare)
        rare, at = _pick(is_common, rare, later_rare), _pick(is_common, at, later_at)


@inline
def _read_range(
    search: Any, row: Any, haplotype: int, low: int, high: int, out: int, out_end: int
) -> tuple[int, int]:
    first, count, begin = row.first_block, row.block_count, row.near_block
    while begin > first and word_at(search.earlier_reaches, begin) > low:
        begin -= 1
    is_loaded = True
    block = begin
    while block < first + count and word_at(search.starts, block) < high:
        if word_at(search.reaches, block) <= low:
            # Thousands of blocks can lie between a long deletion's start and the window.
            block += block & -block if block and word_at(search.group_reaches, block) <= low else 1
            continue
        if layout_at(search.layouts + block * LAYOUT_BYTES).base:
            status, out = _read_block(search, block, haplotype, low, high, out, out_end)
            if status != OK:
                search.block = block
                return status, out
        else:
            store_u8(search.wanted + block, 1)
            is_loaded = False
        block += 1
    return OK if is_loaded else NOT_LOADED, out


@inline
def _deleted(calls: int, end: int, anchor: int) -> tuple[int, int]:
    """At most how many bases these calls delete before the anchor, and from it on."""
    before = after = 0
    for address in range(calls, end, CALL_BYTES):
        call = call_at(address)
        if call.kind == APPLIED:
            lost = max(call.end - call.start - call.size, 0)
            before += lost if call.start < anchor else 0
            after += lost if call.end > anchor else 0
    return before, after


@inline
def _read_window(search: Any, row: Any, haplotype: int, out: int, out_end: int) -> tuple[int, int]:
    """Read a wider range until it makes up for the bases that its own calls delete."""
    before = after = FIRST_MARGIN
    while True:
        low = row.anchor - row.left - before
        high = row.anchor - row.left + row.length + after
        status, end = _read_range(search, row, haplotype, low, high, out, out_end)
        if status != OK:
            return status, out
        lost_before, lost_after = _deleted(out, end, row.anchor)
        is_short_before = row.left > 0 and lost_before > before and low > 0
        is_short_after = lost_after > after and high < row.contig_end
        if not (is_short_before or is_short_after):
            return OK, end
        before += lost_before * is_short_before
        after += lost_after * is_short_after


@inline
def _fetch(search: Any, row: Any) -> None:
    """Bring what a row will read into the cache. Shuffled reads would mostly wait for it."""
    end = row.anchor - row.left + row.length
    stop = min(row.first_block + row.block_count, row.near_block + MAX_FETCHED_BLOCKS)
    for block in range(row.near_block, stop):
        if word_at(search.starts, block) >= end:
            return
        layout = layout_at(search.layouts + block * LAYOUT_BYTES)
        prefetch_range(layout.base, min(layout.people >> 3, MAX_FETCHED_TABLE_BYTES))
        person = layout.people + row.haplotype * (layout.offset_bits + layout.pattern_bits)
        prefetch(layout.base + (person >> 3))
        # Only what has just been asked for says where the lists are, so this is a guess.
        lists = layout.base + (layout.lists >> 3) + (row.haplotype * layout.list_size >> 8)
        prefetch(lists - CACHE_LINE // 2)
        prefetch(lists + CACHE_LINE // 2)


@kernel
def find_calls(
    address: int, rows: int, count: int, copies: int, calls: int, room: int, bounds: int
) -> int:
    """List the calls of `copies` haplotypes for each row: all that can reach its window."""
    search = search_at(address)
    out, outcome = calls, OK
    for number in range(count):
        row = row_at(rows + number * ROW_BYTES)
        if number + LOOK_AHEAD < count:
            _fetch(search, row_at(rows + (number + LOOK_AHEAD) * ROW_BYTES))
        for copy in range(copies):
            status, out = _read_window(
                search, row, row.haplotype + copy, out, calls + room * CALL_BYTES
            )
            if status == NOT_LOADED:  # go on, to learn of every block that is needed
                outcome = NOT_LOADED
            elif status != OK:
                return status
            set_word(bounds, number * copies + copy + 1, (out - calls) // CALL_BYTES)
    return outcome
