"""A CRC32C for each block of each buffer, checked the first time that a read touches the block.

The sums stay in the file, as eight hex digits each, so opening costs nothing for them.
"""

from __future__ import annotations

from typing import Any

from ragbag.kernels.crc import crc32c_fetching
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    load_i64,
    load_u8,
    prefetch,
    set_word,
    store_u8,
)
from ragbag.kernels.output import write_bytes

BLOCK_BITS = 12
BLOCK_BYTES = 1 << BLOCK_BITS
SUM_BYTES = 8
SOUND = -1


@helper
def _block_sum(buffer: int, size: int, block: int, upcoming: int) -> int:
    """The block's CRC as the word whose bytes are its hex digits.

    Meanwhile the block at `upcoming` is prefetched, unless that is 0.
    """
    start, upcoming_end = block << BLOCK_BITS, upcoming + BLOCK_BYTES if upcoming else 0
    size, digits = min(BLOCK_BYTES, size - start), 0
    crc = crc32c_fetching(buffer + start, size, 0, upcoming, upcoming_end)
    for _ in range(SUM_BYTES):
        nibble = crc & 0xF
        digits = (digits << 8) | (nibble + (0x30 if nibble < 10 else 0x61 - 10))  # '0', 'a'
        crc >>= 4
    return digits


@kernel
def write_sums(buffer: int, size: int, sums: int) -> None:
    for block in range((size + BLOCK_BYTES - 1) >> BLOCK_BITS):
        following = buffer + ((block + 1) << BLOCK_BITS)
        set_word(sums, block, _block_sum(buffer, size, block, following))


@inline
def block_address(level: Any, block: int) -> int:
    return int(level.data + (block << BLOCK_BITS))


@inline
def sum_address(level: Any, block: int) -> int:
    return int(level.sums + SUM_BYTES * (level.first_block + block))


@inline
def has_passed(level: Any, block: int) -> bool:
    """For a level that has sums."""
    number = level.first_block + block
    return bool(load_u8(level.checked + (number >> 3)) >> (number & 7) & 1)


@inline
def is_checked(level: Any, start: int, size: int) -> bool:
    """Whether some bytes need no check, or are few and lie in blocks that have passed theirs."""
    if not level.sums:
        return True
    first, last = start >> BLOCK_BITS, (start + size - 1) >> BLOCK_BITS
    return has_passed(level, first) & has_passed(level, last) & (last - first <= 1)


@inline
def check_block(level: Any, block: int, upcoming: int) -> bool:
    """Whether a block matches its sum, which is remembered. `upcoming` is as in `_block_sum`."""
    prefetch(sum_address(level, block))
    found = _block_sum(level.data, level.size, block, upcoming)
    if found != load_i64(sum_address(level, block)):
        return False
    number = level.first_block + block
    flags = level.checked + (number >> 3)
    # Threads may race here. A bit that is lost only means checking again.
    store_u8(flags, load_u8(flags) | 1 << (number & 7))
    return True


@inline
def first_damage(level: Any, start: int, stop: int) -> int:
    """The address of the first bad block among a level's bytes from `start` to `stop`, or SOUND."""
    if level.sums and start < stop:
        for block in range(start >> BLOCK_BITS, ((stop - 1) >> BLOCK_BITS) + 1):
            if not has_passed(level, block):
                return copy_checking(level, max(start, block << BLOCK_BITS), stop, 0, False)
    return SOUND


@helper
def copy_checking(level: Any, start: int, stop: int, target: int, streams: int) -> int:
    """`first_damage`, which also copies the bytes to `target` unless that is 0.

    Each block is copied right after its check, while it is still in the CPU's nearest cache.
    """
    while start < stop:
        block = start >> BLOCK_BITS
        end = min((block + 1) << BLOCK_BITS, stop)
        if not level.sums or has_passed(level, block):
            while end < stop and (not level.sums or has_passed(level, end >> BLOCK_BITS)):
                end = min(end + BLOCK_BYTES, stop)
        else:
            upcoming = level.data + end + BLOCK_BYTES if end + BLOCK_BYTES < stop else 0
            if not check_block(level, block, upcoming):
                return block_address(level, block)
        if target:
            write_bytes(target, level.data + start, end - start, streams)
            target += end - start
        start = end
    return SOUND
