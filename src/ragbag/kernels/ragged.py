"""Checking the parts of a Ragged, and copying its values into boxes of one size."""

from __future__ import annotations

from ragbag.kernels.gather import VARIES
from ragbag.kernels.jit import gil_kernel, kernel
from ragbag.kernels.memory import WORD, copy_bytes, fill_bytes, set_word, word_at

MAX_ELEMENTS = 2**62


@gil_kernel
def measure(offsets: int, shapes: int, are_given: int, count: int, rank: int, box: int) -> int:
    """Check each record's shape against its size, or derive it unless shapes `are_given`.

    `box` is two shapes. The first is the records' own, with VARIES; the second becomes the
    smallest that holds them all. Returns how many records are sound before the first that is not.
    """
    fixed = 1
    for axis in range(rank):
        fixed *= abs(word_at(box, axis))
        set_word(box, rank + axis, max(word_at(box, axis), 0))
    for entry in range(count):
        size, elements = word_at(offsets, entry + 1) - word_at(offsets, entry), 1
        for axis in range(rank):
            expected, place = word_at(box, axis), entry * rank + axis
            if not are_given:
                set_word(shapes, place, size // fixed if expected == VARIES else expected)
            extent = word_at(shapes, place)
            if extent < 0 or (expected != VARIES and extent != expected):
                return entry
            if rank > 1 and extent > MAX_ELEMENTS // max(elements, 1):
                return entry
            elements *= extent
            set_word(box, rank + axis, max(word_at(box, rank + axis), extent))
        if elements != size:
            return entry
    return count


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

    # One long fill runs several times faster than many short ones, as it need not read first.
    is_cleared = not filler and 2 * itemsize * word_at(offsets, count) < count * rows * box_row
    if is_cleared:
        fill_bytes(target, 0, count * rows * box_row)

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
            if filler:
                copy_bytes(target + kept, filler, box_row - kept)
            elif not is_cleared:
                fill_bytes(target + kept, 0, box_row - kept)
            target += box_row
