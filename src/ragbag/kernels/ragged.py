"""Measuring ragged values, and copying them into boxes of one size.

Values are given as spans, so they may lie end to end in a Ragged or scattered over a file.
`measure` and `pad_values` take one field of several batches. Batch `b` has the records from
`bounds[b]` to `bounds[b + 1]`, and the shape `boxes[b]`.
"""

from __future__ import annotations

from ragbag.kernels.gather import SPAN, VARIES, copy_spans, prefetch_past
from ragbag.kernels.jit import gil_kernel, inline, kernel
from ragbag.kernels.memory import WORD, set_word, trailing_zeros, word_at
from ragbag.kernels.output import write_bytes, write_zeros
from ragbag.kernels.status import OK

MAX_ELEMENTS = 2**62
UNSOUND = 1
ONLY_FILL = -1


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
def note_spans(
    values: int, size: int, itemsize: int, offsets: int, count: int, spans: int
) -> tuple[int, int]:
    """The spans of a Ragged of `size` elements. With UNSOUND, returns the record at fault."""
    if word_at(offsets, 0) != 0 or word_at(offsets, count) != size:
        return UNSOUND, 0
    for entry in range(count):
        start, stop = word_at(offsets, entry), word_at(offsets, entry + 1)
        if not start <= stop <= size:
            return UNSOUND, entry
        set_word(spans, 2 * entry, values + itemsize * start)
        set_word(spans, 2 * entry + 1, itemsize * (stop - start))
    return OK, 0


@gil_kernel
def restart_offsets(offsets: int, bounds: int, batches: int, restarted: int) -> None:
    """Give each batch offsets of its own, from 0. Those of batch `b` start at `bounds[b] + b`."""
    for batch in range(batches):
        first = word_at(bounds, batch)
        origin = word_at(offsets, first)
        for entry in range(first, word_at(bounds, batch + 1) + 1):
            set_word(restarted, entry + batch, word_at(offsets, entry) - origin)


@gil_kernel
def measure(
    spans: int,
    itemsize: int,
    bounds: int,
    batches: int,
    template: int,
    rank: int,
    shapes: int,
    are_given: int,
    boxes: int,
) -> tuple[int, int]:
    """Check each record's shape against its size, or derive it unless shapes `are_given`.

    Each box becomes the smallest that holds its batch. With UNSOUND, returns the place in its
    batch of the record at fault.
    """
    fixed = 1
    for axis in range(rank):
        fixed *= abs(word_at(template, axis))
    for batch in range(batches):
        first, box = word_at(bounds, batch), boxes + WORD * rank * batch
        for axis in range(rank):
            set_word(box, axis, max(word_at(template, axis), 0))
        for entry in range(first, word_at(bounds, batch + 1)):
            size = word_at(spans, 2 * entry + 1) >> trailing_zeros(itemsize)
            shape = shapes + WORD * rank * entry
            if not are_given:
                length = size if fixed == 1 else size // fixed
                for axis in range(rank):
                    expected = word_at(template, axis)
                    set_word(shape, axis, length if expected == VARIES else expected)
            if not _fits(size, shape, template, rank, box):
                return UNSOUND, entry - first
    return OK, 0


@inline
def _product(shape: int, first: int, stop: int) -> int:
    product = 1
    for axis in range(first, stop):
        product *= word_at(shape, axis)
    return product


@inline
def _row_of_value(row: int, shape: int, box: int, row_axis: int, is_left: bool) -> int:
    """Which row of a value goes into this row of its box, or ONLY_FILL."""
    found, stride = 0, 1
    for axis in range(row_axis - 1, -1, -1):
        extent, room = word_at(shape, axis), word_at(box, axis)
        index = row % room - (max(room - extent, 0) if is_left else 0)
        if not 0 <= index < extent:
            return ONLY_FILL
        row //= room
        found += index * stride
        stride *= extent
    return found


@kernel
def pad_values(
    targets: int,
    spans: int,
    bounds: int,
    batches: int,
    shapes: int,
    boxes: int,
    rank: int,
    row_axis: int,
    itemsize: int,
    filler: int,
    is_left: bool,
    streams: bool,
) -> None:
    """Write each value into its own box, cutting what sticks out and filling the rest.

    Batch `b` goes to the address `targets[b]`. Axes after `row_axis` are the same in every value
    and box, so from that axis on a row is contiguous. `filler` is the address of the longest box
    row of fill values, or 0 for zeros. The fill follows the value along each axis or, if
    `is_left`, comes before it.
    """
    for batch in range(batches):
        target, box = word_at(targets, batch), boxes + WORD * rank * batch
        first, stop = word_at(bounds, batch), word_at(bounds, batch + 1)
        step = itemsize * _product(box, row_axis + 1, rank)
        rows, box_row = _product(box, 0, row_axis), step * word_at(box, row_axis)
        ahead, lead = spans + SPAN * first, 0
        for entry in range(first, stop if rows and box_row else first):
            ahead, lead = prefetch_past(spans + SPAN * entry, spans + SPAN * stop, ahead, lead)
            value, shape = word_at(spans, 2 * entry), shapes + WORD * rank * entry
            value_row = step * word_at(shape, row_axis)
            for row in range(rows):
                source = _row_of_value(row, shape, box, row_axis, is_left)
                kept = 0 if source == ONLY_FILL else min(value_row, box_row)
                value_at, fill_at = (box_row - kept, 0) if is_left else (0, kept)
                write_bytes(target + value_at, value + source * value_row, kept, streams)
                if filler:
                    write_bytes(target + fill_at, filler, box_row - kept, streams)
                else:
                    write_zeros(target + fill_at, box_row - kept, streams)
                target += box_row


@kernel
def join_spans(spans: int, count: int, target: int) -> None:
    copy_spans(spans, count, target, False)
