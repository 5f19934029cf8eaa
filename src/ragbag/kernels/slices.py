"""Copying a stretch of each value."""

from __future__ import annotations

from ragbag.kernels.jit import helper, kernel
from ragbag.kernels.memory import (
    WORD,
    copy_bytes,
    fill_bytes,
    load_i32,
    load_u16,
    prefetch_range,
    set_word,
    word_at,
)

PREFETCH_VALUES = 2
PREFETCH_BYTES = 2048

# Tokens are stored narrow, and models take int64. Widening them in the copy saves a second pass.
AS_STORED, FROM_UINT16, FROM_INT32 = 1, 4, 2
"""Each is how many times as large the copy is."""


@helper
def _copy(target: int, source: int, size: int, growth: int) -> None:
    if growth == FROM_UINT16:
        for item in range(size * FROM_UINT16 // WORD):
            set_word(target, item, load_u16(source + 2 * item))
    elif growth == FROM_INT32:
        for item in range(size * FROM_INT32 // WORD):
            set_word(target, item, load_i32(source + 4 * item))
    else:
        copy_bytes(target, source, size)


@kernel
def copy_slices(
    spans: int, slices: int, count: int, lines: int, item_bytes: int, growth: int, target: int
) -> None:
    """Copy the slices end to end, with zeros for what lies past a value's end.

    A value is `lines` runs of items, one for each index of the axes before the one that is cut.
    """
    for row in range(count):
        ahead = min(row + PREFETCH_VALUES, count - 1)
        first, last = word_at(slices, 2 * ahead), word_at(slices, 2 * ahead + 1)
        wanted = min((last - first) * item_bytes, PREFETCH_BYTES)
        prefetch_range(word_at(spans, 2 * ahead) + first * item_bytes, wanted)

        address, line_bytes = word_at(spans, 2 * row), word_at(spans, 2 * row + 1)
        if lines > 1:
            line_bytes //= lines
        start = word_at(slices, 2 * row) * item_bytes
        size = word_at(slices, 2 * row + 1) * item_bytes - start
        present = max(0, min(size, line_bytes - start))
        for line in range(lines):
            _copy(target, address + line * line_bytes + start, present, growth)
            if present < size:
                fill_bytes(target + present * growth, 0, (size - present) * growth)
            target += size * growth
