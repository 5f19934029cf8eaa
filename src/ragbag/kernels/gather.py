"""The one way that batches are built, whatever the format.

A format's kernel says where each value lies by calling `put`, `put_shaped`, `put_list` or
`put_missing` on a column. A fixed-size value is copied at once, while it is in the CPU's cache.
Any other is noted as a span (address, size), and `gather_spans` copies it once Python has made
room for them all, unless Python has guessed that room beforehand. A value that must be decoded
first is decoded into the scratch space.
"""

from __future__ import annotations

from typing import Any

from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    CACHE_LINE,
    WORD,
    load_i64,
    prefetch_range,
    set_word,
    store_i64,
    struct,
    word_at,
)
from ragbag.kernels.output import write_bytes
from ragbag.kernels.status import OK
from ragbag.limits import MAX_BATCH_BYTES

# Statuses. Formats number their own from FIRST_FORMAT_STATUS.
NO_SCRATCH = 1  # found: the bytes needed
NO_ENTRIES = 2  # found: the entries needed
WRONG_SIZE = 3  # found: the value's bytes; expected: its elements, or -1
WRONG_SHAPE = 4  # found: the address of the shape; expected: its rank
MISSING = 5
FIRST_FORMAT_STATUS = 16

# Kinds of column.
DENSE = 0  # entries are the values themselves
SPANS = 1  # entries are (address, size)
LISTS = 2  # entries are (first, count) among the entries of the next column

VARIES = -1
SPAN = 2 * WORD
PREFETCH_BYTES = 8192
"""How far prefetching runs ahead of copying. The CPU finds the rest of a longer value by itself."""

# A table is a header followed by columns.
HEADER, header_at = struct(
    "scratch_start",
    "scratch",  # the first free byte
    "scratch_end",
    "columns",
    "is_measuring",  # only sizes are wanted, so values need not be touched
    "slices",  # 0, or each row's start and stop along its first axis: no more will be copied
    # Where and why the last call failed:
    "position",
    "column",
    "found",
    "expected",
)
COLUMN, column_at = struct(
    # Set once, from the field:
    "number",
    "kind",
    "itemsize",
    "width",  # the bytes in each value, or VARIES
    "unit",  # when width varies, it is a multiple of this
    "rank",
    "template",  # the field's shape, with VARIES for None
    "default",  # an address, or 0 for none
    "default_size",
    "default_shape",
    # Set for each read:
    "entries",
    "shapes",  # (entries, rank), or 0 if shapes follow from sizes
    "capacity",
    "used",
    "total",  # the bytes in all spans
    "values",
    "streams",  # whether the values are written past the CPU's cache
    "early_bytes",  # the room at `values` for copying spans as they are put, or 0
    "early_count",  # the first entries, which have been copied there
    "offsets",
)
HEADER_BYTES, COLUMN_BYTES = HEADER.itemsize, COLUMN.itemsize


@inline
def column_of(table: int, number: int) -> Any:
    return column_at(table + HEADER_BYTES + number * COLUMN_BYTES)


@inline
def fail(table: int, status: int, column: int, found: int, expected: int) -> int:
    header = header_at(table)
    header.column, header.found, header.expected = column, found, expected
    return status


@inline
def has_scratch(table: int, size: int) -> bool:
    """Whether `size` bytes are free. If not, the caller returns NO_SCRATCH and is run again."""
    header = header_at(table)
    if size <= header.scratch_end - header.scratch:
        return True
    header.found = header.scratch - header.scratch_start + size
    return False


@inline
def keep_scratch(table: int, column: Any, size: int) -> None:
    """Protect a value that was decoded into scratch until it has been copied."""
    if column.kind != DENSE:
        header_at(table).scratch += size


@inline
def note_span(column: Any, entry: int, address: int, size: int) -> None:
    store_i64(column.entries + entry * SPAN, address)
    store_i64(column.entries + entry * SPAN + WORD, size)
    column.total += size


@inline
def size_fits(column: Any, size: int) -> bool:
    fits: bool = size == column.width
    if column.width == VARIES:
        unit = column.unit
        fits = (size & (unit - 1) if unit & (unit - 1) == 0 else size % unit) == 0
    return fits


@inline
def is_copied_early(column: Any, entry: int, size: int) -> bool:
    """Whether `put` will copy this span at once, as it comes next and the room has not run out."""
    return bool(entry == column.early_count and column.total + size < column.early_bytes)


@inline
def put(table: int, column: Any, entry: int, address: int, size: int) -> int:
    """Accept a value whose shape, if it has one, follows from its size.

    A value that was decoded where it is to be copied to is left there.
    """
    if not size_fits(column, size):
        return fail(table, WRONG_SIZE, column.number, size, VARIES)
    if column.kind == DENSE:
        if address != column.entries + entry * size:
            write_bytes(column.entries + entry * size, address, size, column.streams)
        return OK
    if is_copied_early(column, entry, size):
        if address != column.values + column.total:
            write_bytes(column.values + column.total, address, size, column.streams)
        address = column.values + column.total
        column.early_count += 1
    note_span(column, entry, address, size)
    return OK


@helper
def put_shaped(
    table: int, column: Any, entry: int, address: int, size: int, shape: int, rank: int
) -> int:
    """Accept a value with the `rank` sizes at `shape`, one of which may be VARIES."""
    elements, unknown_axis = 1, -1
    is_valid = rank == column.rank
    bound = column.itemsize  # ignores empty axes, as NumPy does when it refuses a shape
    for axis in range(rank if is_valid else 0):
        extent = word_at(shape, axis)
        if extent == VARIES and unknown_axis < 0:
            unknown_axis = axis
        elif extent < 0 or extent > MAX_BATCH_BYTES // bound:
            is_valid = False
        else:
            elements *= extent
            bound *= max(extent, 1)
    if not is_valid:
        return fail(table, WRONG_SHAPE, column.number, shape, rank)

    inferred = 0
    if unknown_axis >= 0 and elements > 0:
        inferred = size // (elements * column.itemsize)
        elements *= inferred
    if elements * column.itemsize != size:
        return fail(table, WRONG_SIZE, column.number, size, elements)

    for axis in range(rank):
        extent = inferred if axis == unknown_axis else word_at(shape, axis)
        if word_at(column.template, axis) != VARIES and word_at(column.template, axis) != extent:
            return fail(table, WRONG_SHAPE, column.number, shape, rank)
        if column.shapes:
            set_word(column.shapes, entry * rank + axis, extent)
    return put(table, column, entry, address, size)


@inline
def put_list(table: int, column: Any, entry: int, count: int) -> tuple[int, int]:
    """Accept a list, and give the entry of its first item in the next column."""
    items = column_of(table, column.number + 1)
    first: int = items.used
    if count > items.capacity - first:
        return fail(table, NO_ENTRIES, items.number, first + count, 0), first
    items.used += count
    note_span(column, entry, first, count)
    return OK, first


@helper
def put_missing(table: int, column: Any, entry: int) -> int:
    """Accept the column's default in place of a value that is not there."""
    if not column.default:
        return fail(table, MISSING, column.number, 0, 0)
    if column.shapes:
        for axis in range(column.rank):
            set_word(column.shapes, entry * column.rank + axis, word_at(column.default_shape, axis))
    return put(table, column, entry, column.default, column.default_size)


@inline
def wanted_bytes(table: int, column: Any, row: int, start: int, stop: int) -> tuple[int, int]:
    """The part of a value's bytes that will be copied, and so must be checked."""
    slices = header_at(table).slices
    if not slices:
        return start, stop
    first, last = word_at(slices, 2 * row), word_at(slices, 2 * row + 1)
    return min(start + first * column.unit, stop), min(start + last * column.unit, stop)


@inline
def _prefetch_cost(span: int) -> int:
    return min(load_i64(span + WORD), PREFETCH_BYTES) + 4 * CACHE_LINE


@inline
def prefetch_past(span: int, spans_end: int, ahead: int, lead: int) -> tuple[int, int]:
    """Call this before copying each span in turn, to keep those that follow it coming from memory.

    `ahead` is the first span that has not been prefetched, and `lead` the bytes before it. They
    start as the first span and 0, and their new values are returned.
    """
    lead -= _prefetch_cost(span)
    while lead < PREFETCH_BYTES and ahead < spans_end:
        prefetch_range(load_i64(ahead), min(load_i64(ahead + WORD), PREFETCH_BYTES))
        lead += _prefetch_cost(ahead)
        ahead += SPAN
    return ahead, lead


@helper
def copy_spans(spans: int, count: int, target: int, streams: int) -> None:
    """Copy spans end to end. Neighbours are copied as one; scattered ones are prefetched."""
    end, ahead, lead = spans + count * SPAN, spans, 0
    while spans < end:
        address, size, following = load_i64(spans), load_i64(spans + WORD), spans + SPAN
        while following < end and load_i64(following) == address + size:
            size += load_i64(following + WORD)
            following += SPAN
        if following == spans + SPAN:
            ahead, lead = prefetch_past(spans, end, ahead, lead)
        else:
            ahead, lead = following, 0
        write_bytes(target, address, size, streams)
        spans, target = following, target + size


@kernel
def gather_spans(table: int) -> None:
    """Fill the values, and the offsets if wanted, of each column that was given room."""
    for number in range(header_at(table).columns):
        column = column_of(table, number)
        if column.offsets:
            offset = 0
            set_word(column.offsets, 0, 0)
            for entry in range(column.used):
                offset += word_at(column.entries, 2 * entry + 1)
                set_word(column.offsets, entry + 1, offset // column.itemsize)
        if column.values:
            copy_spans(column.entries, column.used, column.values, column.streams)
