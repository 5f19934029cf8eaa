"""Finding where a JPEG's blocks begin, from several places in the scan at once.

Each code's place follows from the last one's, so one reader leaves most of a CPU core waiting.
Several readers therefore start at evenly spaced bits, as if an MCU began there, and take turns
without branching. Each lists the positions at which it finds a block to start. Huffman codes fall
back into step by themselves, so each list is soon right. A list is trusted only from where it meets
a position that is known to be true: a wrong guess costs time, and never changes the result.
"""

from __future__ import annotations

from typing import Any

from ragbag.images.kernels import huffman
from ragbag.images.kernels.huffman import COEFFICIENTS, SKIPS, WINDOW
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    WORD,
    load_u32,
    set_word,
    shift_right,
    store_u32,
    struct,
    word_at,
)

READERS = 4
ROUND_STEPS = 32
START_BYTES = 4
"""An entry in a reader's list is the position of a block."""

# A state is a block of the MCU and a coefficient. Those past the 63rd mean the next block's first.
# Each has four 32-bit values, which locate tables and states by their offset in the working memory.
TABLE, SAME_STATE, NOTED_BYTES, COEFFICIENTS_LEFT = range(0, 16, 4)
STATE_BYTES = 16
BLOCK_STATES_BYTES = 2 * COEFFICIENTS * STATE_BYTES

CURSOR, cursor_at = struct("reader", "entry", "starts", "list_bytes")
ENDS = CURSOR.itemsize
CURSOR_BYTES = ENDS + READERS * WORD
"""The entry that is next to be looked at, and where each reader's list ends."""


@helper
def describe_block(scratch: int, states: int, block: int, blocks: int, dc: int, ac: int) -> None:
    """Fill in the states for one of an MCU's blocks. All but `scratch` are offsets from it."""
    first = states + block * BLOCK_STATES_BYTES
    before = states + (block + blocks - 1) % blocks * BLOCK_STATES_BYTES
    for coefficient in range(COEFFICIENTS):
        state = first + coefficient * STATE_BYTES
        _describe(scratch + state, ac, state, 0, COEFFICIENTS - coefficient)
        overrun = before + (COEFFICIENTS + coefficient) * STATE_BYTES
        _describe(scratch + overrun, dc, first, START_BYTES, COEFFICIENTS)
    _describe(scratch + first, dc, first, START_BYTES, COEFFICIENTS)


@inline
def _describe(state: int, table: int, same_state: int, noted: int, left: int) -> None:
    store_u32(state + TABLE, table)
    store_u32(state + SAME_STATE, same_state)
    store_u32(state + NOTED_BYTES, noted)
    store_u32(state + COEFFICIENTS_LEFT, left)


@inline
def _step(scratch: int, reader: tuple[int, int, int]) -> tuple[int, int, int]:
    """A reader is its position, counted from `scratch`, its state's offset, and its next entry."""
    position, state, entry = reader
    store_u32(entry, position)
    table, bits = scratch + load_u32(scratch + state + TABLE), huffman.peek(scratch, position)
    skip = load_u32(table + SKIPS + 4 * shift_right(bits, 64 - WINDOW))
    if skip >> 16 >= load_u32(scratch + state + COEFFICIENTS_LEFT):
        skip = huffman.single_skip(table, bits, load_u32(scratch + state + NOTED_BYTES) != 0)
    return (
        position + (skip & 0xFF),
        load_u32(scratch + state + SAME_STATE) + (skip >> 8 & 0xFF) * STATE_BYTES,
        entry + load_u32(scratch + state + NOTED_BYTES),
    )


@helper
def find(scratch: int, states: int, cursor: int, start: int, stop: int, end: int) -> None:
    """List the blocks from position `start` to about `stop`, and read little past `end`."""
    share, starts, size = (
        (stop - start) // READERS,
        cursor_at(cursor).starts,
        cursor_at(cursor).list_bytes,
    )
    a = start, states, starts
    b = start + share, states, starts + size
    c = start + 2 * share, states, starts + 2 * size
    d = start + 3 * share, states, starts + 3 * size
    goal = a[0] + b[0] + c[0] + d[0] + READERS * share
    while a[0] + b[0] + c[0] + d[0] < goal and max(a[0], b[0], c[0], d[0]) < end:
        used = max(a[2], b[2] - size, c[2] - 2 * size, d[2] - 3 * size) - starts
        if used + ROUND_STEPS * START_BYTES > size:
            break
        for _ in range(ROUND_STEPS):
            a, b, c, d = _step(scratch, a), _step(scratch, b), _step(scratch, c), _step(scratch, d)
    set_word(cursor + ENDS, 0, a[2])
    set_word(cursor + ENDS, 1, b[2])
    set_word(cursor + ENDS, 2, c[2])
    set_word(cursor + ENDS, 3, d[2])
    cursor_at(cursor).reader, cursor_at(cursor).entry = 0, starts


@inline
def starts_from(address: int, position: int, blocks: int) -> int:
    """Where the blocks of the MCU at `position` are listed, and then the next MCU; 0 if nowhere."""
    cursor: Any = cursor_at(address)
    while cursor.reader < READERS:
        entry = cursor.entry
        if entry + blocks * START_BYTES >= word_at(address + ENDS, cursor.reader):
            cursor.reader += 1
            cursor.entry = cursor.starts + cursor.reader * cursor.list_bytes
        elif load_u32(entry) > position:
            break
        else:
            cursor.entry = entry + blocks * START_BYTES
            if load_u32(entry) == position:
                return int(entry)
    return 0
