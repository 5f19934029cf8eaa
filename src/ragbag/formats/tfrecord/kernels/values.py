"""From one Feature to the column that wants it."""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels import example
from ragbag.formats.tfrecord.kernels import tensor_proto as proto
from ragbag.formats.tfrecord.kernels.example import BYTES, FLOATS, INT64S, NO_KIND, ONE_BYTES
from ragbag.formats.tfrecord.kernels.tensor_proto import NOT_PROTO, STRING_TAG, STRINGS, read_tensor
from ragbag.formats.tfrecord.kernels.wire import (
    FIELD_1,
    FIELD_4,
    MORE_IN_EACH_BYTE,
    SIZED,
    decode_varints,
    last_bytes,
    read_field,
    squeeze,
)
from ragbag.kernels import gather
from ragbag.kernels.gather import NO_SCRATCH, OK, VARIES, column_of, fail, has_scratch, header_at
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    WORD,
    copy_bytes,
    copy_value,
    fill_bytes,
    load_u8,
    load_u16,
    store_i64,
    struct,
    trailing_zeros,
    word_at,
)
from ragbag.limits import MAX_RANK

BINDING, binding_at = struct(
    "key",
    "column",
    "kind",  # that the Feature must have; NO_KIND if it must be empty
    "is_steps",
    "is_usual",  # one value for each record, whose shape follows from its size
    "proto_dtype",  # if bytes values are TensorProtos
    "shape",  # the address of the shape that the record's tag gives, or 0
    "shape_key",  # the feature that holds shapes, or NO_KEY
    "rank",  # of those shapes
)
BINDING_BYTES = BINDING.itemsize
RUN_HEADER_BYTES, STEP_HEADER_BYTES = 4, 6  # two or three headers of a tag and a one-byte size


@inline
def put_usual_feature(
    table: int, column: Any, row: int, binding: Any, start: int, end: int
) -> bool:
    """The short way for one list of one run. If it declines, `put_feature` takes over."""
    if example.is_short_run(start, end, binding.kind):
        start += RUN_HEADER_BYTES
    else:
        list_tag, values, list_end = read_field(start, end)
        tag, start, run_end = read_field(values, end)
        is_one_run = tag == FIELD_1 and list_end == run_end == end
        if list_tag != binding.kind << 3 | SIZED or not is_one_run:
            return False
    size = end - start
    if binding.kind == INT64S:
        if not has_scratch(table, WORD * size):
            return False
        decoded = header_at(table).scratch
        start, size = decoded, WORD * _decode_int64s(start, size, decoded)
        gather.keep_scratch(table, column, max(size, 0))
    return (size > 0 or binding.kind == BYTES) and gather.put(table, column, row, start, size) == OK


@inline
def _is_one_varint(start: int, size: int) -> bool:
    """Whether these bytes are exactly one varint, of a word at most."""
    if not 0 < size <= WORD:
        return False
    return trailing_zeros(~last_bytes(start + size, size) & MORE_IN_EACH_BYTE) == 8 * size - 1


@inline
def _decode_int64s(start: int, size: int, target: int) -> int:
    if _is_one_varint(start, size):
        store_i64(target, squeeze(last_bytes(start + size, size)))
        return 1
    return decode_varints(start, size, target)


@inline
def _copy_short_steps(steps: Any, kind: int, start: int, end: int) -> int:
    """Copy steps to the next free entries, uncounted, if each is one short run or one integer.

    Returns their number, or -1 if a step is anything else or there is no room.
    """
    width, room, count = steps.width, steps.capacity - steps.used, 0
    target = steps.entries + steps.used * width
    if kind == INT64S and width != WORD:
        return -1
    while end - start > STEP_HEADER_BYTES and count < room:
        # A size that is known spares the next step from waiting for this one's to load.
        size = load_u8(start + 1) - RUN_HEADER_BYTES if kind == INT64S else width
        values, feature = start + STEP_HEADER_BYTES, start + STEP_HEADER_BYTES - RUN_HEADER_BYTES
        is_whole = load_u16(start) == FIELD_1 | (RUN_HEADER_BYTES + size) << 8
        if not (
            is_whole and size <= end - values and example.is_short_run(feature, values + size, kind)
        ):
            return -1
        if kind != INT64S:
            copy_value(target, values, width)
        elif _is_one_varint(values, size):
            store_i64(target, squeeze(last_bytes(values + size, size)))
        else:
            return -1
        start, target, count = values + size, target + width, count + 1
    return count if start == end else -1


@helper
def put_steps(
    table: int, walk: Any, column: Any, row: int, binding: Any, start: int, end: int
) -> int:
    steps = column_of(table, column.number + 1)
    is_usual = not walk.shapes and not binding.proto_dtype and steps.kind != gather.LISTS
    if is_usual and steps.kind == gather.DENSE and binding.kind != NO_KIND:
        count = _copy_short_steps(steps, binding.kind, start, end)
        if count >= 0:
            gather.put_list(table, column, row, count)
            return OK
    count = example.count_items(start, end)
    if count < 0:
        return example.MALFORMED
    first = gather.put_list(table, column, row, count)
    if first < 0:
        return gather.NO_ENTRIES
    for entry in range(first, first + count):
        step, start = example.next_item(start, end)
        if is_usual and put_usual_feature(table, steps, entry, binding, step, start):
            continue
        status = put_feature(table, walk, steps, entry, binding, step, start)
        if status != OK:
            return status
    return OK


@helper
def put_feature(
    table: int, walk: Any, column: Any, entry: int, binding: Any, start: int, end: int
) -> int:
    kind, start, end = example.read_feature(table, start, end)
    if kind < 0:
        return -kind
    is_one_value = kind == ONE_BYTES
    kind = BYTES if is_one_value else kind
    if kind != binding.kind and kind != NO_KIND:
        return fail(table, example.WRONG_KIND, column.number, kind, binding.kind)
    count = end - start  # for numbers, all that matters is whether there are any
    if kind == BYTES:
        count = 1 if is_one_value else example.count_items(start, end)
    if count < 0 or (kind == FLOATS and count % 4):
        return example.MALFORMED

    if column.kind == gather.LISTS and not (binding.proto_dtype == STRINGS and count == 1):
        first = gather.put_list(table, column, entry, count)
        if first < 0:
            return gather.NO_ENTRIES
        column, entry = column_of(table, column.number + 1), first
    elif count == 0:
        has_shape = walk.shapes != 0 and (
            walk.shapes_end == VARIES or walk.shapes < walk.shapes_end
        )
        is_empty_array = kind != NO_KIND and column.width == VARIES and column.rank > 0
        if has_shape or (is_empty_array and not column.shapes):
            return _put_array(table, walk, column, entry, binding, end, 0)
        return gather.put_missing(table, column, entry)
    elif kind == FLOATS:
        return _put_array(table, walk, column, entry, binding, start, end - start)
    elif kind == INT64S:
        if not has_scratch(table, WORD * (end - start)):
            return NO_SCRATCH
        decoded = header_at(table).scratch
        size = WORD * decode_varints(start, end - start, decoded)
        if size < 0:
            return example.MALFORMED
        gather.keep_scratch(table, column, size)
        return _put_array(table, walk, column, entry, binding, decoded, size)
    elif count > 1:
        return fail(table, example.NOT_ONE_VALUE, column.number, count, 1)

    value_end = start
    for item in range(count):
        value, value_end = (start, end) if is_one_value else example.next_item(value_end, end)
        status = put_bytes(table, walk, column, entry + item, binding, value, value_end)
        if status != OK:
            return status
    return OK


@helper
def _put_array(
    table: int, walk: Any, column: Any, entry: int, binding: Any, start: int, size: int
) -> int:
    shape = walk.shapes
    if not shape:
        return gather.put(table, column, entry, start, size)
    if walk.shapes_end != VARIES:
        walk.shapes += WORD * binding.rank
        if walk.shapes > walk.shapes_end:
            return fail(table, example.NO_SHAPE, column.number, 0, binding.rank)
    return gather.put_shaped(table, column, entry, start, size, shape, binding.rank)


@helper
def put_bytes(
    table: int, walk: Any, column: Any, entry: int, binding: Any, start: int, end: int
) -> int:
    """Accept one bytes value: as it is, as raw numbers, or as a serialized tensor."""
    if not binding.proto_dtype:
        return _put_array(table, walk, column, entry, binding, start, end - start)
    if start == end:
        return gather.put_missing(table, column, entry)
    header = header_at(table)
    if not has_scratch(table, WORD * MAX_RANK):
        return NO_SCRATCH
    shape = header.scratch
    dtype, rank, tag, start, end = read_tensor(start, end, shape)
    header.scratch += WORD * rank
    if dtype != binding.proto_dtype:
        status = example.NOT_A_TENSOR if dtype == NOT_PROTO else example.WRONG_DTYPE
        return fail(table, status, column.number, dtype, binding.proto_dtype)
    elements = 1
    for axis in range(rank):
        elements *= word_at(shape, axis)
    if dtype == STRINGS:
        return _put_strings(table, column, entry, start, end, elements)
    if tag != FIELD_4:
        size = elements * column.itemsize
        if not has_scratch(table, size + WORD * (end - start)):
            return NO_SCRATCH
        if not _expand_values(header.scratch, size, column.itemsize, tag >> 3, start, end):
            return fail(table, example.NOT_A_TENSOR, column.number, 0, 0)
        start, end = header.scratch, header.scratch + size
        gather.keep_scratch(table, column, size)
    return gather.put_shaped(table, column, entry, start, end - start, shape, rank)


@inline
def _expand_values(target: int, size: int, itemsize: int, field: int, start: int, end: int) -> bool:
    """Make raw content of listed values. The last one repeats, and none at all means zeros."""
    given = end - start
    if field in (proto.FLOATS, proto.DOUBLES, proto.COMPLEX64S, proto.COMPLEX128S, proto.FLOAT8S):
        copy_bytes(target, start, given)
    else:
        count = decode_varints(start, given, target + size)
        given = count * itemsize
        for value in range(count if given <= size else 0):
            copy_bytes(target + value * itemsize, target + size + value * WORD, itemsize)
    if not 0 <= given <= size or given % itemsize:
        return False
    if given == 0:
        fill_bytes(target, 0, size)
        return True
    for offset in range(given, size, itemsize):
        copy_bytes(target + offset, target + given - itemsize, itemsize)
    return True


@inline
def _put_strings(table: int, column: Any, entry: int, start: int, end: int, count: int) -> int:
    """Accept a tensor of strings as a flat list, or a lone string as itself."""
    if count > end - start:
        return fail(table, example.NOT_A_TENSOR, column.number, 0, 0)
    if column.kind == gather.LISTS:
        entry = gather.put_list(table, column, entry, count)
        if entry < 0:
            return gather.NO_ENTRIES
        column = column_of(table, column.number + 1)
    elif count != 1:
        return fail(table, example.NOT_ONE_VALUE, column.number, count, 1)
    for item in range(count):
        tag, value, start = read_field(start, end)
        if tag != STRING_TAG:
            return fail(table, example.NOT_A_TENSOR, column.number, 0, 0)
        gather.note_span(column, entry + item, value, start - value)
    return OK if start == end else fail(table, example.NOT_A_TENSOR, column.number, 0, 0)
