"""A column of one record batch, as a chain of levels.

A row is the range (row, row + 1) of the first level. Each level turns a range of its own entries
into a range of the next level's, until the last gives bytes.
"""

from __future__ import annotations

from typing import Any

from ragbag.formats.arrow.kernels.checksums import SOUND, first_damage
from ragbag.kernels.gather import FIRST_FORMAT_STATUS, fail
from ragbag.kernels.jit import inline
from ragbag.kernels.memory import load_i32, load_i64, load_u8, struct
from ragbag.kernels.status import OK

# Kinds of level. `width` is in bytes, unless the comment says otherwise.
VALUES = 0  # `data` holds values
OFFSETS = 1  # `data` holds where each list starts
REPEAT = 2  # a fixed-size list of `width` entries, or a struct's one
SHAPES = 3  # `data` holds `rank` sizes for each entry; with a width of 0, the same ones for all
BITS = 4  # `data` holds a bit for each value
VIEWS = 5  # `data` holds 16-byte views into the (address, size) pairs at `extra`
PACKED = 6  # what follows is a compressed value with `rank` axes; `extra` is its codec
ABSENT = 7  # every value is missing
EMPTY = 8  # every value is an empty list

BAD_CHECKSUM, OUT_OF_BOUNDS, UNEVEN, DECLINED = range(FIRST_FORMAT_STATUS, FIRST_FORMAT_STATUS + 4)

LEVEL, level_at = struct(
    "kind",
    "width",
    "is_axis",  # its lists are a List's items, or an axis whose size must be checked
    "rank",  # for a REPEAT, 1 if it is a list and 0 if it is a struct
    "extra",
    "length",  # entries, as far as the buffers really hold them
    "validity",  # a bit for each entry, or 0 if none is null
    "data",
    "size",
    "sums",  # the file's block sums, or 0 if it has none
    "checked",  # a bit for each block of the file
    "first_block",
)
LEVEL_BYTES = LEVEL.itemsize


@inline
def check_bytes(table: int, column: Any, level: Any, start: int, stop: int) -> int:
    damaged = first_damage(level, start, stop)
    return OK if damaged == SOUND else fail(table, BAD_CHECKSUM, column.number, damaged, 0)


@inline
def bit_at(bits: int, index: int) -> int:
    return (load_u8(bits + (index >> 3)) >> (index & 7)) & 1


@inline
def number_at(data: int, width: int, index: int) -> int:
    return load_i64(data + 8 * index) if width == 8 else load_i32(data + 4 * index)
