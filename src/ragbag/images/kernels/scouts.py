"""Finding where a JPEG's blocks begin, from several places in the scan at once.

Each code's place follows from the last one's, so one reader leaves most of a CPU core waiting.
Scouts start at evenly spaced bits, as if an MCU began there, and take turns without branching.
Huffman codes fall back into step by themselves, so each is soon right. A scout's trail is trusted
only from where it meets the true one: a wrong guess costs time, and never changes the result.
"""

from __future__ import annotations

from typing import Any

from ragbag.images.kernels import huffman
from ragbag.images.kernels.huffman import COEFFICIENTS, LEAPS, WINDOW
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

SCOUTS = 4
ROUND_STEPS = 32
MARK_BYTES = 4
"""A mark is the position of a block."""

# A state is a block of the MCU and a coefficient. Those past the 63rd mean the next block's first.
# Each has four 32-bit values, which locate tables and states by their offset in the working memory.
TABLE, SAME_STATE, MARKED_BYTES, COEFFICIENTS_LEFT = range(0, 16, 4)
STATE_BYTES = 16
BLOCK_STATES_BYTES = 2 * COEFFICIENTS * STATE_BYTES

TRAILS, trails_at = struct("scout", "mark", "marks", "marks_bytes")
ENDS = TRAILS.itemsize
TRAILS_BYTES = ENDS + SCOUTS * WORD
"""The mark that is next to be looked at, and where each scout's marks end."""


@helper
def describe_block(room: int, states: int, block: int, blocks: int, dc: int, ac: int) -> None:
    """Fill in the states for one of an MCU's blocks. All but `room` are offsets from it."""
    first = states + block * BLOCK_STATES_BYTES
    before = states + (block + blocks - 1) % blocks * BLOCK_STATES_BYTES
    for coefficient in range(COEFFICIENTS):
        state = first + coefficient * STATE_BYTES
        _describe(room + state, ac, state, 0, COEFFICIENTS - coefficient)
        overrun = before + (COEFFICIENTS + coefficient) * STATE_BYTES
        _describe(room + overrun, dc, first, MARK_BYTES, COEFFICIENTS)
    _describe(room + first, dc, first, MARK_BYTES, COEFFICIENTS)


@inline
def _describe(state: int, table: int, same_state: int, marked: int, left: int) -> None:
    store_u32(state + TABLE, table)
    store_u32(state + SAME_STATE, same_state)
    store_u32(state + MARKED_BYTES, marked)
    store_u32(state + COEFFICIENTS_LEFT, left)


@inline
def _step(room: int, scout: tuple[int, int, int]) -> tuple[int, int, int]:
    """A scout is its position, counted from `room`, its state's offset, and its next mark."""
    position, state, mark = scout
    store_u32(mark, position)
    table, bits = room + load_u32(room + state + TABLE), huffman.peek(room, position)
    leap = load_u32(table + LEAPS + 4 * shift_right(bits, 64 - WINDOW))
    if leap >> 16 >= load_u32(room + state + COEFFICIENTS_LEFT):
        leap = huffman.single_leap(table, bits, load_u32(room + state + MARKED_BYTES) != 0)
    return (
        position + (leap & 0xFF),
        load_u32(room + state + SAME_STATE) + (leap >> 8 & 0xFF) * STATE_BYTES,
        mark + load_u32(room + state + MARKED_BYTES),
    )


@helper
def explore(room: int, states: int, trails: int, start: int, stop: int, end: int) -> None:
    """Mark the blocks from position `start` to about `stop`, and read little past `end`."""
    share, marks, size = (
        (stop - start) // SCOUTS,
        trails_at(trails).marks,
        trails_at(trails).marks_bytes,
    )
    a = start, states, marks
    b = start + share, states, marks + size
    c = start + 2 * share, states, marks + 2 * size
    d = start + 3 * share, states, marks + 3 * size
    goal = a[0] + b[0] + c[0] + d[0] + SCOUTS * share
    while a[0] + b[0] + c[0] + d[0] < goal and max(a[0], b[0], c[0], d[0]) < end:
        used = max(a[2], b[2] - size, c[2] - 2 * size, d[2] - 3 * size) - marks
        if used + ROUND_STEPS * MARK_BYTES > size:
            break
        for _ in range(ROUND_STEPS):
            a, b, c, d = _step(room, a), _step(room, b), _step(room, c), _step(room, d)
    set_word(trails + ENDS, 0, a[2])
    set_word(trails + ENDS, 1, b[2])
    set_word(trails + ENDS, 2, c[2])
    set_word(trails + ENDS, 3, d[2])
    trails_at(trails).scout, trails_at(trails).mark = 0, marks


@inline
def marks_from(address: int, position: int, blocks: int) -> int:
    """The marks of the MCU at `position`, and then the next one's; 0 if no scout has them."""
    trails: Any = trails_at(address)
    while trails.scout < SCOUTS:
        mark = trails.mark
        if mark + blocks * MARK_BYTES >= word_at(address + ENDS, trails.scout):
            trails.scout += 1
            trails.mark = trails.marks + trails.scout * trails.marks_bytes
        elif load_u32(mark) > position:
            break
        else:
            trails.mark = mark + blocks * MARK_BYTES
            if load_u32(mark) == position:
                return int(mark)
    return 0
