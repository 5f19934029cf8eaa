"""Following scattered rows through the nodes of nested Arrow arrays, one node at a time.

pyarrow has checked that each node's buffers hold its length. Offsets are checked here. These
kernels keep the GIL, as they are brief and come between steps that make Python objects.
"""

from __future__ import annotations

from ragbag.formats.arrow.kernels.levels import OUT_OF_BOUNDS, number_at
from ragbag.formats.arrow.kernels.place import NODE_BYTES, node_at
from ragbag.kernels.jit import gil_kernel, inline
from ragbag.kernels.memory import (
    copy_value,
    last_not_above,
    load_u8,
    set_word,
    store_u8,
    struct,
    word_at,
)
from ragbag.kernels.status import OK

COLUMN, column_at = struct(
    "base",  # the address that the nodes' places count from
    "nodes",  # the column's first node in the first batch
    "stride",  # the bytes from one batch's nodes to those of the next
    "starts",  # each batch's first record
    "batches",
)
ROW, row_at = struct(
    "base",
    "nodes",  # the column's first node in the row's batch
    "number",  # in the node that is being read
    "place",  # of its record in the request
)
ROW_BYTES = ROW.itemsize


@inline
def _bit(bitmap: int, number: int) -> int:
    return load_u8(bitmap + (number >> 3)) >> (number & 7) & 1


@gil_kernel
def find_rows(columns: int, records: int, count: int, rows: int) -> None:
    """Each record has the address of its file's COLUMN, and its number in that file."""
    for place in range(count):
        column, record = column_at(word_at(columns, place)), word_at(records, place)
        batch = last_not_above(column.starts, column.batches, record)
        row = row_at(rows + ROW_BYTES * place)
        row.base, row.nodes = column.base, column.nodes + column.stride * batch
        row.number, row.place = record - word_at(column.starts, batch), place


@gil_kernel
def find_nulls(rows: int, count: int, node_number: int, is_valid: int) -> int:
    """Store a bool for each row, and give the number of nulls."""
    nulls = 0
    for entry in range(count):
        row = row_at(rows + ROW_BYTES * entry)
        bitmap = node_at(row.nodes + NODE_BYTES * node_number).validity
        has_value = _bit(row.base + bitmap, row.number) if bitmap else 1
        store_u8(is_valid + entry, has_value)
        nulls += 1 - has_value
    return nulls


@gil_kernel
def read_numbers(rows: int, count: int, node_number: int, bits: int, values: int) -> None:
    """A value of one bit is stored as a byte."""
    width = bits >> 3
    for entry in range(count):
        row = row_at(rows + ROW_BYTES * entry)
        data = row.base + node_at(row.nodes + NODE_BYTES * node_number).data
        if width:
            copy_value(values + width * entry, data + width * row.number, width)
        else:
            store_u8(values + entry, _bit(data, row.number))


@gil_kernel
def read_ranges(
    rows: int, count: int, node_number: int, width: int, of_bytes: bool, ranges: int
) -> tuple[int, int]:
    """Store each row's start and size in the next node. A start `of_bytes` is an address.

    Gives the total of the sizes or, after a failure, the row's `place`.
    """
    total = 0
    for entry in range(count):
        row = row_at(rows + ROW_BYTES * entry)
        offsets = row.base + node_at(row.nodes + NODE_BYTES * node_number).data
        items = node_at(row.nodes + NODE_BYTES * (node_number + 1))
        start = number_at(offsets, width, row.number)
        stop = number_at(offsets, width, row.number + 1)
        if not 0 <= start <= stop <= items.length:
            return OUT_OF_BOUNDS, row.place
        set_word(ranges, 2 * entry, row.base + items.data + start if of_bytes else start)
        set_word(ranges, 2 * entry + 1, stop - start)
        total += stop - start
    return OK, total


@gil_kernel
def list_items(rows: int, count: int, ranges: int, items: int, ends: int) -> None:
    """Store a row for each item of these lists, and the number of items up to each list's end."""
    total = 0
    for entry in range(count):
        row, start = row_at(rows + ROW_BYTES * entry), word_at(ranges, 2 * entry)
        for number in range(start, start + word_at(ranges, 2 * entry + 1)):
            item = row_at(items + ROW_BYTES * total)
            item.base, item.nodes, item.number, item.place = row.base, row.nodes, number, row.place
            total += 1
        set_word(ends, entry, total)
