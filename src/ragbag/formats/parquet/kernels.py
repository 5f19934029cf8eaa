"""Reading the numbers that a Parquet footer has for each column chunk.

pyarrow can give them too, but it takes several calls for each chunk, and it aborts the process if
a chunk's statistics are malformed. A footer is in Thrift's compact protocol, and parquet.thrift
gives the numbers of its fields.
"""

from __future__ import annotations

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import load_u8, set_word, shift_right, struct, word_at
from ragbag.kernels.span import Span, size_of, skip, span_at
from ragbag.kernels.status import OK

MALFORMED = 1

# Thrift's types. It also has maps, which Parquet does not use.
STOP, TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET = range(11)
STRUCT = 12
LONG_LIST = 15
"""In place of a list's size, this says that the size follows."""

MAX_DEPTH = 32
FIELD_BITS = 8
"""A path is the numbers of the fields that lead to a value, with this many bits for each."""

UNKNOWN_PATH = 1 << 48

LEVEL, level_at = struct(
    "path",
    "item_type",  # of a list; STOP for a struct
    "counter",  # a list's items that are still to come, or the number of a struct's last field
)
LEVEL_BYTES = LEVEL.itemsize


@inline
def _varint(data: Span) -> tuple[int, int, Span]:
    value = 0
    for count in range(min(size_of(data), 10)):
        byte = load_u8(data.start + count)
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return OK, value, skip(data, count + 1)
    return MALFORMED, 0, data


@inline
def _signed(zigzag: int) -> int:
    return shift_right(zigzag, 1) ^ -(zigzag & 1)


@inline
def _next_in(address: int, data: Span) -> tuple[int, int, int, Span]:
    """The type and the path of the next value in a list or struct. The type is STOP at its end."""
    level = level_at(address)
    if level.item_type != STOP:
        level.counter -= 1
        kind = BYTE if level.item_type <= FALSE else level.item_type  # a listed bool takes a byte
        return OK, STOP if level.counter < 0 else kind, level.path, data
    if not size_of(data):
        return MALFORMED, STOP, 0, data
    status, header, data = OK, load_u8(data.start), skip(data, 1)
    kind, step = header & 15, header >> 4
    level.counter += step
    if kind != STOP and not step:
        status, number, data = _varint(data)
        level.counter = _signed(number)
    is_known = 0 < level.counter < 1 << FIELD_BITS and level.path < UNKNOWN_PATH
    path = level.path << FIELD_BITS | level.counter if is_known else UNKNOWN_PATH
    return status, kind, path, data


@inline
def _enter(address: int, kind: int, path: int, data: Span) -> tuple[int, Span]:
    """Begin a level for a struct or a list."""
    level = level_at(address)
    level.path, level.item_type, level.counter = path, STOP, 0
    if kind == STRUCT:
        return OK, data
    if not size_of(data):
        return MALFORMED, data
    status, header, data = OK, load_u8(data.start), skip(data, 1)
    count = header >> 4
    if count == LONG_LIST:
        status, count, data = _varint(data)
    level.item_type, level.counter = max(header & 15, TRUE), count
    return status, data


@inline
def _scalar(kind: int, data: Span) -> tuple[int, int, Span]:
    """Pass any other value. The result is meaningful if it is an integer."""
    if I16 <= kind <= I64:
        status, zigzag, data = _varint(data)
        return status, _signed(zigzag), data
    status, size = OK, 8 if kind == DOUBLE else 1 if kind == BYTE else 0
    if kind == BINARY:
        status, size, data = _varint(data)
    if status != OK or kind > BINARY or not 0 <= size <= size_of(data):
        return MALFORMED, 0, data
    return OK, 0, skip(data, size)


@kernel
def read_table(
    address: int,
    size: int,
    row_path: int,
    paths: int,
    width: int,
    table: int,
    rows: int,
    stack: int,
) -> int:
    """Give each struct at `row_path` a row of `table`, with its integers at the `width` `paths`.

    There must be `rows` such structs. A value that is absent leaves its word as it was. `stack` has
    room for MAX_DEPTH levels.
    """
    _, data = _enter(stack, STRUCT, 0, span_at(address, size))
    depth, row = 0, -1
    while depth >= 0:
        status, kind, path, data = _next_in(stack + LEVEL_BYTES * depth, data)
        if status != OK:
            return status
        if kind == STOP:
            depth -= 1
        elif kind == STRUCT or kind == LIST or kind == SET:
            depth += 1
            row += kind == STRUCT and path == row_path
            if depth == MAX_DEPTH or row == rows:
                return MALFORMED
            status, data = _enter(stack + LEVEL_BYTES * depth, kind, path, data)
        else:
            status, value, data = _scalar(kind, data)
            for column in range(width if row >= 0 and I16 <= kind <= I64 else 0):
                if word_at(paths, column) == path:
                    set_word(table, row * width + column, value)
        if status != OK:
            return status
    return OK if row == rows - 1 else MALFORMED
