"""Where the sections of a block lie. A header is read and checked once, when it is loaded."""

from __future__ import annotations

from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import WORD, load_u8, load_u32, struct
from ragbag.kernels.status import OK

DAMAGED = 1

HEADER_BYTES = 24
FIELD_BITS = 56
"""The widest field: what one unaligned load is sure to hold."""
MAX_LOW_BITS = 16

LAYOUT, layout_at = struct(
    "base",  # the block's address; 0 until it is loaded
    "entries",
    "longest",
    "patterns",
    "commons",
    "position_bits",
    "code_bits",
    "number_bits",
    "pattern_bits",
    "offset_bits",
    "low_bits",
    "table",  # from here on, each section's first bit
    "numbers",
    "dictionary",
    "people",
    "lists",
    "limit",  # the last word is padding, so any bit up to here can be loaded
    "list_size",  # of the mean haplotype, in 256ths of a byte
)
LAYOUT_BYTES = LAYOUT.itemsize


@kernel
def read_headers(layouts: int, count: int, haplotypes: int) -> tuple[int, int]:
    """Fill in layouts whose `base` is given, with the block's size in `limit`.

    Gives a status and, after a failure, the first whose sections do not fit inside it.
    """
    for number in range(count):
        block = layout_at(layouts + number * LAYOUT_BYTES)
        base, block.limit = block.base, 8 * (block.limit - WORD)
        if block.limit < 8 * HEADER_BYTES:
            return DAMAGED, number
        block.entries, block.longest = load_u32(base), load_u32(base + 4)
        block.patterns, heap_bytes = load_u32(base + 8), load_u32(base + 12)
        block.position_bits, block.code_bits = load_u8(base + 16), load_u8(base + 17)
        block.commons, block.number_bits = load_u8(base + 18), load_u8(base + 19)
        block.pattern_bits, block.offset_bits = load_u8(base + 20), load_u8(base + 21)
        block.low_bits = load_u8(base + 22)

        block.table = 8 * (HEADER_BYTES + heap_bytes)
        block.numbers = block.table + block.entries * (block.position_bits + block.code_bits)
        block.dictionary = block.numbers + block.commons * block.number_bits
        block.people = block.dictionary + block.patterns * block.commons
        person_bits = block.offset_bits + block.pattern_bits
        block.lists = block.people + haplotypes * person_bits + block.offset_bits
        block.list_size = 32 * (block.limit - block.lists) // haplotypes
        if (
            block.lists > block.limit
            or max(block.commons, block.pattern_bits, block.offset_bits) > FIELD_BITS
            or max(block.position_bits, block.code_bits, block.number_bits) > 32
            or block.low_bits > MAX_LOW_BITS
        ):
            return DAMAGED, number
    return OK, count
