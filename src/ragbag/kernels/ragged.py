"""Checking the parts of a Ragged, and copying its values.

`measure` and `pad_values` take one field of several batches. Batch `b` has the records from
`bounds[b]` to `bounds[b + 1]`, whose shapes lie in one table for all, and the shape `boxes[b]`.
"""

from __future__ import annotations

from ragbag.kernels.gather import VARIES
from ragbag.kernels.jit import gil_kernel, inline, kernel
from ragbag.kernels.memory import WORD, copy_bytes, fill_bytes, set_word, word_at

MAX_ELEMENTS = 2**62
ALL_SOUND = -1
CLEARED_AT_ONCE = 2**18  # few enough bytes to be still in the cache when the values follow


@inline
def _fits(size: int, shape: int, template: int, rank: int, box: int) -> bool:
    """Whether a shape has this size and fits the template. The box grows to hold it."""
    elements = 1
    for axis in range(rank):
        expected, extent = word_at(template, axis), word_at(shape, axis)
        if extent < 0 or (expected != VARIES and extent != expected):
            return False
        if axis and (extent | elements) >> 31 and extent > MAX_ELEMENTS // max(elements, 1):
            return False
        elements *= extent
        set_word(box, axis, max(word_at(box, axis), extent))
    return elements == size


@gil_kernel
def measure(
    offsets: int,
    sizes: int,
    bounds: int,
    batches: int,
    template: int,
    rank: int,
    shapes: int,
    are_given: int,
    boxes: int,
) -> int:
    """Check each record's shape against its size, or derive it unless shapes `are_given`.

    Batch `b` has `sizes[b]` elements, and its offsets at the address `offsets[b]`. Its box becomes
    the smallest that holds its records. Returns the first unsound record in its batch, or
    ALL_SOUND.
    """
    fixed = 1
    for axis in range(rank):
        fixed *= abs(word_at(template, axis))
    for batch in range(batches):
        own, box = word_at(offsets, batch), boxes + WORD * rank * batch
        count = word_at(bounds, batch + 1) - word_at(bounds, batch)
        if word_at(own, 0) != 0 or word_at(own, count) != word_at(sizes, batch):
            return 0
        for axis in range(rank):
            set_word(box, axis, max(word_at(template, axis), 0))
        for entry in range(count):
            start, stop = word_at(own, entry), word_at(own, entry + 1)
            size = stop - start
            if not are_given:
                length = size if fixed == 1 else size // fixed
                for axis in range(rank):
                    expected = word_at(template, axis)
                    set_word(shapes, axis, length if expected == VARIES else expected)
            if stop < start or not _fits(size, shapes, template, rank, box):
                return entry
            shapes += WORD * rank
    return ALL_SOUND


@inline
def _product(shape: int, first: int, stop: int) -> int:
    product = 1
    for axis in range(first, stop):
        product *= word_at(shape, axis)
    return product


@kernel
def pad_values(
    target: int,
    values: int,
    sizes: int,
    bounds: int,
    batches: int,
    shapes: int,
    boxes: int,
    rank: int,
    row_axis: int,
    itemsize: int,
    filler: int,
) -> None:
    """Write each value into its own box, cutting what sticks out and filling the rest.

    Batch `b` has its values at the address `values[b]`. Axes after `row_axis` are the same in every
    value and box, so from that axis on a row is contiguous. `filler` is the address of the longest
    box row of fill values, or 0 for zeros.
    """
    for batch in range(batches):
        value, box = word_at(values, batch), boxes + WORD * rank * batch
        first, stop = word_at(bounds, batch), word_at(bounds, batch + 1)
        step = itemsize * _product(box, row_axis + 1, rank)
        rows, box_row = _product(box, 0, row_axis), step * word_at(box, row_axis)
        total = (stop - first) * rows * box_row
        if total == 0:
            continue

        # One long fill runs several times faster than many short ones, as it need not read first.
        is_cleared = not filler and 2 * itemsize * word_at(sizes, batch) < total
        cleared, end = target, target + total

        for entry in range(first, stop):
            shape = shapes + WORD * rank * entry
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
                if is_cleared and cleared < target + box_row:
                    size = min(max(CLEARED_AT_ONCE, box_row), end - cleared)
                    fill_bytes(cleared, 0, size)
                    cleared += size
                copy_bytes(target, source, kept)
                if filler:
                    copy_bytes(target + kept, filler, box_row - kept)
                elif not is_cleared:
                    fill_bytes(target + kept, 0, box_row - kept)
                target += box_row
            value += value_row * _product(shape, 0, row_axis)


@kernel
def copy_runs(target: int, source: int, starts: int, sizes: int, count: int, itemsize: int) -> None:
    """Lay runs of elements end to end. Each must lie inside `source`."""
    for entry in range(count):
        size = itemsize * word_at(sizes, entry)
        copy_bytes(target, source + itemsize * word_at(starts, entry), size)
        target += size
