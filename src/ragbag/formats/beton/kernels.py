"""Finding values in .beton files. Every pointer and size from a row is checked before use."""

from __future__ import annotations

from typing import Any

from ragbag.kernels.gather import (
    FIRST_FORMAT_STATUS,
    LISTS,
    NO_ENTRIES,
    NO_SCRATCH,
    OK,
    PREFETCH_BYTES,
    column_of,
    fail,
    has_scratch,
    header_at,
    put,
    put_list,
    put_missing,
    put_shaped,
)
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    load_i64,
    load_u8,
    load_u16,
    prefetch_range,
    set_word,
    struct,
    word_at,
)
from ragbag.kernels.shards import find_shard, row_for

OUTSIDE = FIRST_FORMAT_STATUS  # found: the pointer; expected: the size
NOT_TERMINATED = FIRST_FORMAT_STATUS + 1  # likewise
WRONG_MODE = FIRST_FORMAT_STATUS + 2  # found: the image's mode

# What a field has in a row.
ABSENT = 0  # nothing: this file lacks it
IN_ROW = 1  # its value
FIXED = 2  # a pointer
SIZED = 3  # a pointer and a size
TERMINATED = 4  # likewise, and the size counts a last NUL
IMAGE = 5  # u8 mode, u16 width, u16 height and a pointer

JPEG_MODE, RAW_MODE = 0, 1
WIDTH_AT, HEIGHT_AT, IMAGE_POINTER_AT = 1, 3, 5
IMAGE_RANK = CHANNELS = 3

POINTER_BITS = 2**48 - 1
"""Keeps an unchecked pointer from overflowing in a prefetch, which is otherwise harmless."""

BLOCK = 32
"""Records are taken this many at a time, so that their cache misses overlap."""

# A shard's descriptor is a FILE, then a SLOT for each field that was opened.
FILE, file_at = struct("start", "rows", "row_size", "blobs_start", "blobs_end")
SLOT, slot_at = struct("kind", "offset", "size", "rank", "shape", "listed_sizes")
FILE_BYTES, SLOT_BYTES = FILE.itemsize, SLOT.itemsize


@inline
def _blob(slot: Any, entry: int) -> tuple[int, int]:
    """The offset in the file and the size that a row's entry claims."""
    if slot.kind == FIXED:
        return load_i64(entry), slot.size
    if slot.kind == IMAGE:
        pixels = load_u16(entry + WIDTH_AT) * load_u16(entry + HEIGHT_AT)
        return load_i64(entry + IMAGE_POINTER_AT), pixels * CHANNELS
    return load_i64(entry), load_i64(entry + WORD)


@helper
def _put_blob(table: int, column: Any, row: int, file: Any, slot: Any, entry: int) -> int:
    pointer, size = _blob(slot, entry)
    shape, rank = slot.shape, slot.rank
    if slot.kind == IMAGE:
        mode = load_u8(entry)
        if mode == JPEG_MODE and slot.listed_sizes and not column.rank:
            size = word_at(slot.listed_sizes, (entry - file.rows) // file.row_size)
        elif mode != RAW_MODE:
            return fail(table, WRONG_MODE, column.number, mode, 0)
        shape, rank = header_at(table).scratch, IMAGE_RANK
        set_word(shape, 0, load_u16(entry + HEIGHT_AT))
        set_word(shape, 1, load_u16(entry + WIDTH_AT))
        set_word(shape, 2, CHANNELS)
    if size == 0:
        pointer = file.blobs_start  # FFCV's pointer for an empty blob can be anywhere
    if size < 0 or pointer < file.blobs_start or size > file.blobs_end - pointer:
        return fail(table, OUTSIDE, column.number, pointer, size)
    address = file.start + pointer
    if slot.kind == TERMINATED:
        if size == 0 or load_u8(address + size - 1):
            return fail(table, NOT_TERMINATED, column.number, pointer, size)
        size -= 1
    if column.kind == LISTS:  # an image to decode: its mode and size, then its bytes
        first = put_list(table, column, row, 2)
        if first < 0:
            return NO_ENTRIES
        items = column_of(table, column.number + 1)
        put(table, items, first, entry, IMAGE_POINTER_AT)
        return put(table, items, first + 1, address, size)
    return _put_value(table, column, row, address, size, shape, rank if column.rank else 0)


@inline
def _put_value(
    table: int, column: Any, row: int, address: int, size: int, shape: int, rank: int
) -> int:
    if rank > 1:
        return put_shaped(table, column, row, address, size, shape, rank)
    if column.shapes:  # a flat value takes the declared shape, if its size settles that
        return put_shaped(table, column, row, address, size, column.template, column.rank)
    return put(table, column, row, address, size)


@kernel
def locate(
    table: int, shards: int, indices: int, rows: int, count: int, wanted: int, fields: int
) -> int:
    """Put `count` records. `wanted` holds a column's number and a slot's for each of `fields`."""
    if not has_scratch(table, (IMAGE_RANK + 2 * BLOCK) * WORD):
        return NO_SCRATCH
    header = header_at(table)
    descriptors = header.scratch + IMAGE_RANK * WORD
    file_rows = descriptors + BLOCK * WORD
    for first in range(0, count, BLOCK):
        members = min(BLOCK, count - first)
        for member in range(members):
            descriptor, record = find_shard(shards, word_at(indices, first + member))
            file = file_at(descriptor)
            set_word(descriptors, member, descriptor)
            set_word(file_rows, member, file.rows + record * file.row_size)
            prefetch_range(word_at(file_rows, member), min(file.row_size, PREFETCH_BYTES))

        for field in range(fields):
            column = column_of(table, word_at(wanted, 2 * field))
            slot_offset = FILE_BYTES + word_at(wanted, 2 * field + 1) * SLOT_BYTES
            for member in range(members):
                slot = slot_at(word_at(descriptors, member) + slot_offset)
                if slot.kind == FIXED:  # these are copied at once; spans are prefetched later
                    pointer = load_i64(word_at(file_rows, member) + slot.offset)
                    start = file_at(word_at(descriptors, member)).start
                    prefetch_range(start + (pointer & POINTER_BITS), min(slot.size, PREFETCH_BYTES))

            for member in range(members):
                descriptor, row = word_at(descriptors, member), row_for(rows, first + member)
                slot = slot_at(descriptor + slot_offset)
                entry = word_at(file_rows, member) + slot.offset
                if slot.kind == ABSENT and column.kind == LISTS:
                    status = OK if put_list(table, column, row, 0) >= 0 else NO_ENTRIES
                elif slot.kind == ABSENT:
                    status = put_missing(table, column, row)
                elif slot.kind == IN_ROW:
                    status = _put_value(table, column, row, entry, slot.size, 0, 0)
                else:
                    status = _put_blob(table, column, row, file_at(descriptor), slot, entry)
                if status != OK:
                    header.position = first + member
                    return status
    return OK
