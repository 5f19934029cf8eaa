"""Copying ragged values into boxes of one size."""

from __future__ import annotations

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import WORD, copy_bytes, fill_bytes, word_at


@inline
def _fill(target: int, size: int, filler: int) -> None:
    if filler:
        copy_bytes(target, filler, size)
    else:
        fill_bytes(target, 0, size)


@kernel
def pad_values(
    target: int,
    values: int,
    offsets: int,
    shapes: int,
    count: int,
    rank: int,
    box: int,
    row_axis: int,
    itemsize: int,
    filler: int,
) -> None:
    """Write each value into its own box, cutting what sticks out and filling the rest.

    Axes after `row_axis` are the same in every value and in the box, so from that axis on a row
    is contiguous. `filler` is the address of one box row of fill values, or 0 for zeros.
    """
    step = itemsize
    for axis in range(row_axis + 1, rank):
        step *= word_at(box, axis)
    box_row = step * word_at(box, row_axis)
    rows = 1
    for axis in range(row_axis):
        rows *= word_at(box, axis)

    for entry in range(count):
        shape = shapes + WORD * rank * entry
        value = values + itemsize * word_at(offsets, entry)
        value_row = step * word_at(shape, row_axis)
        for row in range(rows):
            source, stride, rest = value, value_row, row
            kept = min(value_row, box_row)
            for axis in range(row_axis - 1, -1, -1):
                index = rest % word_at(box, axis)
                rest //= word_at(box, axis)
                if index >= word_at(shape, axis):
                    kept = 0
                source += index * stride
                stride *= word_at(shape, axis)
            copy_bytes(target, source, kept)
            _fill(target + kept, box_row - kept, filler)
            target += box_row
