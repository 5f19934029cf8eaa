"""Packs calls into one block. `kernels/block_search.py` reads it, and the docs give its layout."""

from __future__ import annotations

from typing import Any

from ragbag.genomics.kernels.block_layout import FIELD_BITS, HEADER_BYTES, MAX_LOW_BITS
from ragbag.genomics.kernels.block_search import FIRST_HEAP_CODE
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    copy_bytes,
    fill_bytes,
    leading_zeros,
    load_i64,
    load_u32,
    set_word,
    shift_right,
    store_i64,
    store_u8,
    store_u32,
    struct,
    word_at,
)
from ragbag.kernels.splitmix import GOLDEN

ENTRY, entry_at = struct(
    "position",
    "end",
    "description",  # below FIRST_HEAP_CODE, one that needs no place in the heap
    "count",  # of its calls
    "opens_site",  # calls are in the order of their sites, so a block can end only before these
    "code",  # scratch: its code in the block
    "bit",  # scratch: its bit in a pattern, or 0 if it is rare
)
ENTRY_BYTES = ENTRY.itemsize

BLOCK, block_at = struct(
    "haplotypes",
    "least_common",  # the calls that make an entry common
    "most_rare_calls",
    "most_entries",
    "entries",
    "entry_count",
    "entry_of_call",  # uint32
    "carriers",  # uint32
    "descriptions",  # their bytes, end to end
    "description_starts",
    "codes",  # scratch, a word for each description; all 0 between blocks
    "patterns",  # scratch, a word for each haplotype
    "lists",  # scratch, a word for each haplotype: its last entry, then its list's size
    "places",  # scratch, a uint32 for each haplotype: its pattern's place in the dictionary
    "dictionary",  # scratch, a word for each haplotype
    "hashed",  # scratch, 2 ** `hash_bits` uint32: places in the dictionary, plus 1
    "hash_bits",
    "gaps",  # scratch, a word for each rare call: its gap above its haplotype
    "first",  # the block's first entry
    "first_call",
    "stop",  # from here on, `measure_block` sets the members
    "stop_call",
    "is_full",
    "reach",
    "longest",
    "heap_bytes",
    "commons",
    "rare_calls",
    "distinct",  # the patterns in the dictionary; 0 if there is none
    "position_bits",
    "code_bits",
    "number_bits",
    "pattern_bits",
    "offset_bits",
    "low_bits",
    "list_bits",
    "size",
)
LOW_HALF = 2**32 - 1


@inline
def _width(value: int) -> int:
    return 64 - leading_zeros(value)


@inline
def _entry(block: Any, number: int) -> Any:
    return entry_at(block.entries + number * ENTRY_BYTES)


@helper
def _choose_end(block: Any) -> None:
    """Take whole sites, until the patterns have no bit left or the lists grow long."""
    commons = rare_calls = 0
    call, block.is_full = block.first_call, 1
    for number in range(block.first, block.entry_count):
        entry = _entry(block, number)
        if entry.opens_site:
            block.stop, block.stop_call = number, call
            if rare_calls >= block.most_rare_calls or number - block.first >= block.most_entries:
                return
        is_common = entry.count >= block.least_common
        commons, call = commons + is_common, call + entry.count
        rare_calls += 0 if is_common else entry.count
        if commons > FIELD_BITS:
            return
    block.stop, block.stop_call, block.is_full = block.entry_count, call, 0


@helper
def _number_entries(block: Any) -> None:
    """Give each entry its code and its bit."""
    heap_bytes = commons = last_code = last_number = reach = longest = 0
    for number in range(block.first, block.stop):
        entry = _entry(block, number)
        entry.code = item = entry.description
        if item >= FIRST_HEAP_CODE:
            if not word_at(block.codes, item):
                set_word(block.codes, item, FIRST_HEAP_CODE + heap_bytes)
                starts = block.description_starts
                heap_bytes += word_at(starts, item + 1) - word_at(starts, item)
            entry.code = word_at(block.codes, item)
        entry.bit = 0
        if entry.count >= block.least_common:
            entry.bit, last_number = 1 << commons, number - block.first - commons
            commons += 1
        last_code, reach = max(last_code, entry.code), max(reach, entry.end)
        longest = max(longest, entry.end - entry.position)
    for number in range(block.first, block.stop):
        set_word(block.codes, _entry(block, number).description, 0)
    block.heap_bytes, block.commons = heap_bytes, commons
    block.reach, block.longest = reach, longest
    block.code_bits, block.number_bits = _width(last_code), _width(last_number)
    distance = _entry(block, block.stop - 1).position - _entry(block, block.first).position
    block.position_bits = _width(distance)


@helper
def _spread_calls(block: Any) -> int:
    """Put common calls into the patterns, and list the gaps between rare ones. Gives their sum."""
    patterns, lists, gaps, first = block.patterns, block.lists, block.gaps, block.first
    entries, entry_of_call, carriers = block.entries, block.entry_of_call, block.carriers
    fill_bytes(patterns, 0, WORD * block.haplotypes)
    fill_bytes(lists, 0, WORD * block.haplotypes)
    rare_calls = total = 0
    for call in range(block.first_call, block.stop_call):
        number, haplotype = load_u32(entry_of_call + 4 * call), load_u32(carriers + 4 * call)
        bit = entry_at(entries + number * ENTRY_BYTES).bit
        if bit:
            set_word(patterns, haplotype, word_at(patterns, haplotype) | bit)
        else:
            gap = number - first - word_at(lists, haplotype)
            set_word(lists, haplotype, number - first + 1)
            set_word(gaps, rare_calls, gap << 32 | haplotype)
            rare_calls, total = rare_calls + 1, total + gap
    block.rare_calls = rare_calls
    return total


@helper
def _choose_low_bits(block: Any, gap_total: int) -> None:
    """A gap is coded as its high part in zeros, a one, and its low part (a Rice code)."""
    count, gaps = block.rare_calls, block.gaps
    widest = min(_width(gap_total // max(count, 1)), MAX_LOW_BITS)  # the best is close to this
    for width in range(widest, max(widest - 3, -1), -1):
        bits = (1 + width) * count
        for number in range(count):
            bits += word_at(gaps, number) >> 32 + width
        if width == widest or bits <= block.list_bits:
            block.low_bits, block.list_bits = width, bits
    block.offset_bits = _width(block.list_bits)


@helper
def _make_dictionary(block: Any) -> None:
    """Number the distinct patterns, unless there are too many for that to save room."""
    haplotypes, commons, hashed = block.haplotypes, block.commons, block.hashed
    patterns, dictionary, hash_bits = block.patterns, block.dictionary, block.hash_bits
    block.distinct, block.pattern_bits = 0, commons
    fill_bytes(hashed, 0, 4 << hash_bits)
    distinct = 0
    for haplotype in range(haplotypes):
        pattern = word_at(patterns, haplotype)
        slot = shift_right(pattern * GOLDEN, 64 - hash_bits)
        place = load_u32(hashed + 4 * slot)
        while place and word_at(dictionary, place - 1) != pattern:
            slot = (slot + 1) & ((1 << hash_bits) - 1)
            place = load_u32(hashed + 4 * slot)
        if not place:
            if (distinct + 1) * commons >= haplotypes * (commons - _width(distinct)):
                return
            set_word(dictionary, distinct, pattern)
            place = distinct = distinct + 1
            store_u32(hashed + 4 * slot, place)
        store_u32(block.places + 4 * haplotype, place - 1)
    block.distinct, block.pattern_bits = distinct, _width(distinct - 1)


@kernel
def find_block_end(address: int) -> None:
    _choose_end(block_at(address))


@kernel
def measure_block(address: int) -> None:
    """Work out the layout and size of the block that `find_block_end` chose."""
    block = block_at(address)
    _number_entries(block)
    _choose_low_bits(block, _spread_calls(block))
    _make_dictionary(block)
    bits = (block.stop - block.first) * (block.position_bits + block.code_bits)
    bits += block.commons * (block.number_bits + block.distinct)
    bits += block.haplotypes * (block.offset_bits + block.pattern_bits) + block.offset_bits
    # A word of padding lets a reader load any field whole.
    block.size = HEADER_BYTES + block.heap_bytes + (bits + block.list_bits + 7) // 8 + WORD


@inline
def _put(base: int, at: int, value: int, width: int) -> int:
    """Write a field over bits that are zero. Gives the bit after it."""
    store_i64(base + (at >> 3), load_i64(base + (at >> 3)) | value << (at & 7))
    return at + width


@inline
def _write_header(block: Any, base: int) -> None:
    counts = block.stop - block.first, block.longest, block.distinct, block.heap_bytes
    for place in range(len(counts)):
        store_u32(base + 4 * place, counts[place])
    widths = (
        block.position_bits,
        block.code_bits,
        block.commons,
        block.number_bits,
        block.pattern_bits,
        block.offset_bits,
        block.low_bits,
    )
    for place in range(len(widths)):
        store_u8(base + 4 * len(counts) + place, widths[place])


@inline
def _write_entries(block: Any, base: int) -> int:
    """The heap, the entries and the numbers. Gives the bit after them."""
    at: int = 8 * (HEADER_BYTES + block.heap_bytes)
    start = _entry(block, block.first).position
    written = commons = 0
    for number in range(block.first, block.stop):
        entry = _entry(block, number)
        if entry.code == FIRST_HEAP_CODE + written:
            offset = word_at(block.description_starts, entry.description)
            size = word_at(block.description_starts, entry.description + 1) - offset
            copy_bytes(base + HEADER_BYTES + written, block.descriptions + offset, size)
            written += size
        at = _put(base, at, entry.position - start, block.position_bits)
        at = _put(base, at, entry.code, block.code_bits)
    for number in range(block.first, block.stop):
        if _entry(block, number).bit:
            at = _put(base, at, number - block.first - commons, block.number_bits)
            commons += 1
    return at


@kernel
def write_block(address: int, base: int) -> None:
    """Write the block that was just measured, over `size` bytes that are zero."""
    block = block_at(address)
    _write_header(block, base)
    at = _write_entries(block, base)
    for place in range(block.distinct):
        at = _put(base, at, word_at(block.dictionary, place), block.commons)

    lists, gaps, low_bits = block.lists, block.gaps, block.low_bits
    fill_bytes(lists, 0, WORD * block.haplotypes)
    for number in range(block.rare_calls):
        gap, haplotype = word_at(gaps, number) >> 32, word_at(gaps, number) & LOW_HALF
        set_word(lists, haplotype, word_at(lists, haplotype) + (gap >> low_bits) + 1 + low_bits)
    offset = 0
    for haplotype in range(block.haplotypes):
        place, pattern = load_u32(block.places + 4 * haplotype), word_at(block.patterns, haplotype)
        at = _put(base, at, offset, block.offset_bits)
        at = _put(base, at, place if block.distinct else pattern, block.pattern_bits)
        size = word_at(lists, haplotype)
        set_word(lists, haplotype, offset)
        offset += size
    at = _put(base, at, offset, block.offset_bits)

    for number in range(block.rare_calls):
        gap, haplotype = word_at(gaps, number) >> 32, word_at(gaps, number) & LOW_HALF
        one = word_at(lists, haplotype) + (gap >> low_bits)
        _put(base, at + one, (gap & ((1 << low_bits) - 1)) << 1 | 1, 0)
        set_word(lists, haplotype, one + 1 + low_bits)
