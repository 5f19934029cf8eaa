"""A CRC32C for each block of each buffer, checked the first time that a read touches the block.

The sums stay in the file, as eight hex digits each, so opening costs nothing for them.
"""

from __future__ import annotations

from typing import Any

from ragbag.kernels.crc import crc32c
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import load_i64, load_u8, prefetch_range, set_word, store_u8

BLOCK_BITS = 12
BLOCK_BYTES = 1 << BLOCK_BITS
SUM_BYTES = 8
SOUND = -1


@helper
def _block_sum(buffer: int, size: int, block: int) -> int:
    """The block's CRC as the word whose bytes are its hex digits."""
    start = block << BLOCK_BITS
    size = min(BLOCK_BYTES, size - start)
    prefetch_range(buffer + start, size)
    crc, digits = crc32c(buffer + start, size, 0), 0
    for _ in range(SUM_BYTES):
        nibble = crc & 0xF
        digits = (digits << 8) | (nibble + (0x30 if nibble < 10 else 0x61 - 10))  # '0', 'a'
        crc >>= 4
    return digits


@kernel
def write_sums(buffer: int, size: int, sums: int) -> None:
    for block in range((size + BLOCK_BYTES - 1) >> BLOCK_BITS):
        set_word(sums, block, _block_sum(buffer, size, block))


@inline
def is_checked(level: Any, start: int, stop: int) -> bool:
    """Whether some bytes need no check, or lie in one block that has passed its own."""
    if not level.sums:
        return True
    number = level.first_block + (start >> BLOCK_BITS)
    is_one_block = (start ^ (stop - 1)) >> BLOCK_BITS == 0
    return bool(load_u8(level.checked + (number >> 3)) >> (number & 7) & is_one_block)


@inline
def first_damage(level: Any, start: int, stop: int) -> int:
    """The address of the first bad block among a level's bytes from `start` to `stop`, or SOUND."""
    if level.sums and start < stop:
        for block in range(start >> BLOCK_BITS, ((stop - 1) >> BLOCK_BITS) + 1):
            number = level.first_block + block
            flags, bit = level.checked + (number >> 3), 1 << (number & 7)
            if not load_u8(flags) & bit:
                stored = load_i64(level.sums + SUM_BYTES * number)
                if _block_sum(level.data, level.size, block) != stored:
                    return int(level.data + (block << BLOCK_BITS))
                # Threads may race here. A bit that is lost only means checking again.
                store_u8(flags, load_u8(flags) | bit)
    return SOUND
