"""Copying a stretch of each value."""

from __future__ import annotations

from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import copy_bytes, fill_bytes, prefetch_range, word_at

PREFETCH_VALUES = 4
PREFETCH_BYTES = 1024


@kernel
def copy_slices(
    spans: int, slices: int, count: int, lines: int, item_bytes: int, target: int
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
            copy_bytes(target, address + line * line_bytes + start, present)
            if present < size:
                fill_bytes(target + present, 0, size - present)
            target += size
