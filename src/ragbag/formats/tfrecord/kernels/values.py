"""From one Feature to the column that wants it."""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels import example, varints
from ragbag.formats.tfrecord.kernels import tensor_proto as proto
from ragbag.formats.tfrecord.kernels.example import (
    BYTES,
    INT64S,
    NO_KIND,
    ONE_BYTES,
    RUN_HEADER_BYTES,
    SHORT_HEADER_BYTES,
)
from ragbag.formats.tfrecord.kernels.tensor_proto import STRING_TAG, STRINGS, TensorProto
from ragbag.formats.tfrecord.kernels.wire import FIELD_1, FIELD_4, MALFORMED, SIZED, next_field
from ragbag.kernels import gather
from ragbag.kernels.gather import NO_SCRATCH, VARIES, column_of, fail, has_scratch, header_at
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
)
from ragbag.kernels.span import Span, size_of, skip, span_at
from ragbag.kernels.status import OK
from ragbag.limits import MAX_RANK

BINDING, binding_at = struct(
    "key",
    "column",
    "kind",  # that the Feature must have; NO_KIND if it must be empty
    "is_steps",
    "is_usual",  # one value for each record, whose shape follows from its size
    "is_scalar",  # one int64 or float, which the walk stores as it passes
    "proto_dtype",  # if bytes values are TensorProtos
    "shape",  # the address of the shape that the record's tag gives, or 0
    "shape_key",  # the feature that holds shapes, or NO_KEY
    "rank",  # of those shapes
)
BINDING_BYTES = BINDING.itemsize
STEP_HEADER_BYTES = SHORT_HEADER_BYTES + RUN_HEADER_BYTES


@inline
def put_usual_feature(table: int, column: Any, row: int, binding: Any, feature: Span) -> bool:
    """The short way for one list of one run. If it declines, `put_feature` takes over."""
    if example.is_short_run(feature, binding.kind):
        run = skip(feature, RUN_HEADER_BYTES)
    else:
        _, list_tag, runs, _ = next_field(feature)
        _, tag, run, _ = next_field(runs)
        if list_tag != binding.kind << 3 | SIZED or tag != FIELD_1 or run.end != feature.end:
            return False
    if binding.kind == INT64S:
        status, run = _decode_integers(table, column, row, run)
        if status != OK:
            return False
    has_value = size_of(run) > 0 or binding.kind == BYTES
    return has_value and gather.put(table, column, row, run.start, size_of(run)) == OK


@inline
def _decode_integers(table: int, column: Any, entry: int, packed: Span) -> tuple[int, Span]:
    """Decode the value that is about to be put as `entry`, where it belongs if that is known."""
    most_bytes, is_in_scratch = WORD * size_of(packed), False
    if column.kind == gather.DENSE and WORD * varints.count_varints(packed) == column.width:
        target = column.entries + entry * column.width
    elif gather.is_copied_early(column, entry, most_bytes):
        target = column.values + column.total
    elif has_scratch(table, most_bytes):
        target, is_in_scratch = header_at(table).scratch, True
    else:
        return NO_SCRATCH, packed
    status, count = varints.decode_varints(packed, target)
    if is_in_scratch and not gather.is_copied_early(column, entry, WORD * count):
        gather.keep_scratch(table, column, WORD * count)
    return status, span_at(target, WORD * count)


@inline
def _copy_short_steps(column: Any, kind: int, steps: Span) -> tuple[bool, int]:
    """Copy steps to the next free entries, uncounted, if each is one short run or one integer.

    Returns whether they all were and had room, and their number.
    """
    width, room, count = column.width, column.capacity - column.used, 0
    target = column.entries + column.used * width
    if kind == INT64S and width != WORD:
        return False, 0
    while size_of(steps) > STEP_HEADER_BYTES and count < room:
        # A size that is known spares the next step from waiting for this one's to load.
        size = load_u8(steps.start + 1) - RUN_HEADER_BYTES if kind == INT64S else width
        feature = span_at(steps.start + SHORT_HEADER_BYTES, RUN_HEADER_BYTES + size)
        is_whole = load_u16(steps.start) == FIELD_1 | size_of(feature) << 8
        if not (is_whole and feature.end <= steps.end and example.is_short_run(feature, kind)):
            return False, 0
        run = skip(feature, RUN_HEADER_BYTES)
        if kind != INT64S:
            copy_value(target, run.start, width)
        else:
            is_one, value = varints.only_varint(run)
            if not is_one:
                return False, 0
            store_i64(target, value)
        steps, target, count = Span(feature.end, steps.end), target + width, count + 1
    return size_of(steps) == 0, count


@helper
def put_steps(table: int, walk: Any, column: Any, row: int, binding: Any, steps: Span) -> int:
    """Accept a FeatureList as a list, with an item for each step."""
    items = column_of(table, column.number + 1)
    is_usual = not walk.shapes and not binding.proto_dtype and items.kind != gather.LISTS
    if is_usual and items.kind == gather.DENSE and binding.kind != NO_KIND:
        are_copied, count = _copy_short_steps(items, binding.kind, steps)
        if are_copied:
            return gather.put_list(table, column, row, count)[0]
    status, count = example.count_items(steps)
    if status != OK:
        return status
    status, first = gather.put_list(table, column, row, count)
    if status != OK:
        return status
    for entry in range(first, first + count):
        step, steps = example.next_item(steps)
        if is_usual and put_usual_feature(table, items, entry, binding, step):
            continue
        status = put_feature(table, walk, items, entry, binding, step)
        if status != OK:
            return status
    return OK


@helper
def put_feature(table: int, walk: Any, column: Any, entry: int, binding: Any, feature: Span) -> int:
    """Accept a Feature in any encoding. A key that is missing comes as an empty one."""
    status, kind, values = example.read_feature(table, feature)
    if status != OK:
        return status
    is_one_value = kind == ONE_BYTES
    kind = BYTES if is_one_value else kind
    if kind != binding.kind and kind != NO_KIND:
        return fail(table, example.WRONG_KIND, column.number, kind, binding.kind)
    count = size_of(values)  # for numbers, all that matters is whether there are any
    if kind == BYTES:
        status, count = (OK, 1) if is_one_value else example.count_items(values)
    if status != OK or example.is_cut(values, kind):
        return MALFORMED

    if column.kind == gather.LISTS and not (binding.proto_dtype == STRINGS and count == 1):
        status, first = gather.put_list(table, column, entry, count)
        if status != OK:
            return status
        column, entry = column_of(table, column.number + 1), first
    elif count == 0:
        has_shape = walk.shapes != 0 and (
            walk.shapes_end == VARIES or walk.shapes < walk.shapes_end
        )
        is_empty_array = kind != NO_KIND and column.width == VARIES and column.rank > 0
        if has_shape or (is_empty_array and not column.shapes):
            return _put_array(table, walk, column, entry, binding, span_at(values.end, 0))
        return gather.put_missing(table, column, entry)
    elif kind != BYTES:
        if kind == INT64S:
            status, values = _decode_integers(table, column, entry, values)
        return _put_array(table, walk, column, entry, binding, values) if status == OK else status
    elif count > 1:
        return fail(table, example.NOT_ONE_VALUE, column.number, count, 1)

    for item in range(count):
        value, values = (values, values) if is_one_value else example.next_item(values)
        status = put_bytes(table, walk, column, entry + item, binding, value)
        if status != OK:
            return status
    return OK


@helper
def _put_array(table: int, walk: Any, column: Any, entry: int, binding: Any, value: Span) -> int:
    """Accept raw bytes, with the next of the walk's shapes if it has any."""
    shape = walk.shapes
    if not shape:
        return gather.put(table, column, entry, value.start, size_of(value))
    if walk.shapes_end != VARIES:
        walk.shapes += WORD * binding.rank
        if walk.shapes > walk.shapes_end:
            return fail(table, example.NO_SHAPE, column.number, 0, binding.rank)
    return gather.put_shaped(table, column, entry, value.start, size_of(value), shape, binding.rank)


@helper
def put_bytes(table: int, walk: Any, column: Any, entry: int, binding: Any, value: Span) -> int:
    """Accept one bytes value: as it is, as raw numbers, or as a serialized tensor."""
    if not binding.proto_dtype:
        return _put_array(table, walk, column, entry, binding, value)
    if size_of(value) == 0:
        return gather.put_missing(table, column, entry)
    header = header_at(table)
    if not has_scratch(table, WORD * MAX_RANK):
        return NO_SCRATCH
    shape = header.scratch
    status, tensor = proto.read_tensor(value, shape)
    if status != OK:
        return fail(table, status, column.number, 0, 0)
    if tensor.dtype != binding.proto_dtype:
        return fail(table, example.WRONG_DTYPE, column.number, tensor.dtype, binding.proto_dtype)
    header.scratch += WORD * tensor.rank
    if tensor.dtype == STRINGS:
        return _put_strings(table, column, entry, tensor.values, tensor.elements)
    raw = tensor.values
    if tensor.values_tag != FIELD_4:
        raw = span_at(header.scratch, tensor.elements * column.itemsize)
        if not has_scratch(table, size_of(raw) + WORD * size_of(tensor.values)):
            return NO_SCRATCH
        if _expand_values(tensor, column.itemsize, raw) != OK:
            return fail(table, example.NOT_A_TENSOR, column.number, 0, 0)
        gather.keep_scratch(table, column, size_of(raw))
    return gather.put_shaped(table, column, entry, raw.start, size_of(raw), shape, tensor.rank)


@inline
def _expand_values(tensor: TensorProto, itemsize: int, raw: Span) -> int:
    """Fill `raw` from listed values. The last one repeats, and none at all means zeros.

    A word for each listed byte must be free after `raw`.
    """
    listed, field = tensor.values, tensor.values_tag >> 3
    status, given = OK, size_of(listed)
    if field in (proto.FLOATS, proto.DOUBLES, proto.COMPLEX64S, proto.COMPLEX128S, proto.FLOAT8S):
        copy_bytes(raw.start, listed.start, given)
    else:
        status, count = varints.decode_varints(listed, raw.end)
        given = count * itemsize
        for value in range(count if given <= size_of(raw) else 0):
            copy_bytes(raw.start + value * itemsize, raw.end + value * WORD, itemsize)
    if status != OK or given > size_of(raw) or given % itemsize:
        return example.NOT_A_TENSOR
    if given == 0:
        fill_bytes(raw.start, 0, size_of(raw))
        return OK
    for target in range(raw.start + given, raw.end, itemsize):
        copy_bytes(target, raw.start + given - itemsize, itemsize)
    return OK


@inline
def _put_strings(table: int, column: Any, entry: int, strings: Span, count: int) -> int:
    """Accept a tensor of strings as a flat list, or a lone string as itself."""
    if count > size_of(strings):
        return fail(table, example.NOT_A_TENSOR, column.number, 0, 0)
    if column.kind == gather.LISTS:
        status, entry = gather.put_list(table, column, entry, count)
        if status != OK:
            return status
        column = column_of(table, column.number + 1)
    elif count != 1:
        return fail(table, example.NOT_ONE_VALUE, column.number, count, 1)
    for item in range(count):
        _, tag, string, strings = next_field(strings)
        if tag != STRING_TAG:
            return fail(table, example.NOT_A_TENSOR, column.number, 0, 0)
        gather.note_span(column, entry + item, string.start, size_of(string))
    return OK if size_of(strings) == 0 else fail(table, example.NOT_A_TENSOR, column.number, 0, 0)
