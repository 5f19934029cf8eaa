"""Choosing which records share a row, and laying them out in it."""

from __future__ import annotations

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import WORD, fill_bytes, last_not_above, set_int32, set_word, word_at
from ragbag.kernels.status import OK

OVERFLOWS = 1
INT32 = 4


@inline
def _stocked(shorter: int, kind: int) -> int:
    """The longest kind, from this one down, that has records left; -1 if none has."""
    found = kind
    while found >= 0 and word_at(shorter, found) != found:
        found = word_at(shorter, found)
    while kind != found:  # later searches skip straight there
        following = word_at(shorter, kind)
        set_word(shorter, kind, found)
        kind = following
    return found


@kernel
def fill_rows(
    lengths: int, kinds: int, bounds: int, work: int, width: int, slots: int, row_starts: int
) -> int:
    """Fill one row after another with the longest record that still fits. Returns the rows.

    There are `kinds` distinct rising `lengths`, none above `width`. The records of kind `k` are
    numbered from `bounds[k]` to `bounds[k + 1]`; `slots` gets those numbers in packing order.
    `work` has room for two words for each kind.
    """
    unused, shorter = work, work + WORD * kinds
    for kind in range(kinds):
        set_word(unused, kind, word_at(bounds, kind))
        set_word(shorter, kind, kind)
    rows = placed = 0
    while placed < word_at(bounds, kinds):
        kind = _stocked(shorter, kinds - 1)
        set_word(row_starts, rows, placed)
        rows += 1
        space = width
        while kind >= 0:
            slot = word_at(unused, kind)
            set_word(slots, placed, slot)
            set_word(unused, kind, slot + 1)
            if slot + 1 == word_at(bounds, kind + 1):
                set_word(shorter, kind, kind - 1)
            placed += 1
            space -= word_at(lengths, kind)
            if space < word_at(lengths, 0):
                break
            kind = _stocked(shorter, last_not_above(lengths, kind + 1, space))
    return rows


@kernel
def label_rows(
    lengths: int, row_bounds: int, rows: int, width: int, segments: int, positions: int
) -> tuple[int, int]:
    """Number each cell's record within its row from 1, and its place in that record from 0.

    Both are 0 in the padding. With OVERFLOWS, returns the first record that does not fit its row.
    """
    for row in range(rows):
        cell, end = row * width, (row + 1) * width
        first = word_at(row_bounds, row)
        for record in range(first, word_at(row_bounds, row + 1)):
            length = word_at(lengths, record)
            if not 0 <= length <= end - cell:
                return OVERFLOWS, record
            for position in range(length):
                set_int32(segments, cell + position, record - first + 1)
            for position in range(length):
                set_int32(positions, cell + position, position)
            cell += length
        fill_bytes(segments + INT32 * cell, 0, INT32 * (end - cell))
        fill_bytes(positions + INT32 * cell, 0, INT32 * (end - cell))
    return OK, 0
