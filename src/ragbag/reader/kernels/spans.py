"""Putting values whose places an index gives."""

from __future__ import annotations

from typing import Any

from ragbag.kernels.gather import (
    DENSE,
    FIRST_FORMAT_STATUS,
    NO_SCRATCH,
    PREFETCH_BYTES,
    column_of,
    has_scratch,
    header_at,
    put,
    put_missing,
    put_shaped,
    wanted_bytes,
)
from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import WORD, prefetch, prefetch_range, set_word, struct, word_at
from ragbag.kernels.status import OK
from ragbag.reader.kernels.pages import ask_for_pages
from ragbag.reader.kernels.shards import find_shard, row_for

OUTSIDE = FIRST_FORMAT_STATUS
NO_VALUE = -1
"""The size of a value that is missing."""

GROUP = 32
"""Records are taken this many at a time, so that their cache misses overlap."""

# A shard's descriptor is one of these for each field that was opened.
SLOT, slot_at = struct(
    "data",
    "data_size",
    "spans",  # a start and a size for each record, or 0 if the next three give them
    "start",
    "stride",
    "size",
    "shapes",  # `rank` sizes, or 0 if the shape follows from the size
    "shape_stride",  # the bytes from one record's shape to the next; 0 if all have the same
    "rank",
)
SLOT_BYTES = SLOT.itemsize

# A locator is one of these for each field that it reads.
WANTED, wanted_at = struct("column", "slot")
WANTED_BYTES = WANTED.itemsize


@inline
def _place(slot: Any, record: int) -> tuple[int, int]:
    if slot.spans:
        return word_at(slot.spans, 2 * record), word_at(slot.spans, 2 * record + 1)
    return slot.start + record * slot.stride, slot.size


@inline
def _put(table: int, column: Any, row: int, slot: Any, record: int) -> int:
    start, size = _place(slot, record)
    if size == NO_VALUE:
        return put_missing(table, column, row)
    if start < 0 or size < 0 or size > slot.data_size - start:
        header_at(table).column = column.number
        return OUTSIDE
    address = slot.data + start
    if slot.shapes and column.rank:
        shape = slot.shapes + record * slot.shape_stride
        return put_shaped(table, column, row, address, size, shape, slot.rank)
    if column.shapes:  # a flat value takes the declared shape, if its size settles that
        return put_shaped(table, column, row, address, size, column.template, column.rank)
    return put(table, column, row, address, size)


@kernel
def locate(
    table: int, wanted: int, fields: int, shards: int, indices: int, rows: int, count: int
) -> int:
    if not has_scratch(table, 2 * GROUP * WORD):
        return NO_SCRATCH
    header = header_at(table)
    descriptors, records = header.scratch, header.scratch + GROUP * WORD
    for first in range(0, count, GROUP):
        members = min(GROUP, count - first)
        for member in range(members):
            descriptor, record = find_shard(shards, word_at(indices, first + member))
            set_word(descriptors, member, descriptor)
            set_word(records, member, record)

        for number in range(fields):
            field = wanted_at(wanted + number * WANTED_BYTES)
            column, offset = column_of(table, field.column), field.slot * SLOT_BYTES
            for member in range(members):
                slot = slot_at(word_at(descriptors, member) + offset)
                prefetch(slot.spans + 2 * WORD * word_at(records, member))
            if column.kind == DENSE:  # these are copied at once; spans are prefetched later
                for member in range(members):
                    slot = slot_at(word_at(descriptors, member) + offset)
                    start, size = _place(slot, word_at(records, member))
                    if 0 <= start < slot.data_size:
                        prefetch_range(slot.data + start, min(size, PREFETCH_BYTES))
            for member in range(members):
                slot = slot_at(word_at(descriptors, member) + offset)
                row = row_for(rows, first + member)
                status = _put(table, column, row, slot, word_at(records, member))
                if status != OK:
                    header.position = first + member
                    return status
    return OK


@kernel
def ask_for_records(
    table: int, wanted: int, fields: int, shards: int, indices: int, first: int, stop: int
) -> None:
    for position in range(first, stop):
        descriptor, record = find_shard(shards, word_at(indices, position))
        for number in range(fields):
            field = wanted_at(wanted + number * WANTED_BYTES)
            column = column_of(table, field.column)
            slot = slot_at(descriptor + field.slot * SLOT_BYTES)
            start, size = _place(slot, record)
            start, end = wanted_bytes(table, column, position, start, start + size)
            ask_for_pages(slot.data + start, slot.data + end)
