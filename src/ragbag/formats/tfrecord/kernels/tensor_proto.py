"""Reading TensorProto messages, as `tf.io.serialize_tensor` writes them.

TensorProto {1: dtype, 2: shape {2: repeated dim {1: size}}, 3: version, 4: raw content}
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ragbag.formats.tfrecord.kernels.example import NOT_A_TENSOR
from ragbag.formats.tfrecord.kernels.wire import (
    FIELD_2,
    FIELD_4,
    NO_TAG,
    SIZED,
    VARINT,
    next_field,
    read_varint,
)
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import load_u8, set_word
from ragbag.kernels.span import Span, size_of, skip
from ragbag.kernels.status import OK
from ragbag.limits import MAX_BATCH_BYTES, MAX_RANK, MAX_TFRECORD_BYTES
from ragbag.schema.dtypes import ITEMSIZES

DTYPE_TAG, VERSION_TAG, DIM_SIZE_TAG = 1 << 3 | VARINT, 3 << 3 | VARINT, 1 << 3 | VARINT
STRINGS = 7

# `tf.make_tensor_proto` may list values in a field for their type, and not give raw content.
FLOATS, DOUBLES, INTS, STRING_FIELD, COMPLEX64S, INT64S, BOOLS, COMPLEX128S, HALVES = range(5, 14)
UINT32S, UINT64S, FLOAT8S = range(16, 19)
STRING_TAG = STRING_FIELD << 3 | SIZED

# TensorFlow's DataType numbers, each with its dtype and that field.
_TYPES = {
    1: ("float32", FLOATS),
    2: ("float64", DOUBLES),
    3: ("int32", INTS),
    4: ("uint8", INTS),
    5: ("int16", INTS),
    6: ("int8", INTS),
    8: ("complex64", COMPLEX64S),
    9: ("int64", INT64S),
    10: ("bool", BOOLS),
    14: ("bfloat16", HALVES),
    17: ("uint16", INTS),
    18: ("complex128", COMPLEX128S),
    19: ("float16", HALVES),
    22: ("uint32", UINT32S),
    23: ("uint64", UINT64S),
    24: ("float8_e5m2", FLOAT8S),
    25: ("float8_e4m3fn", FLOAT8S),
    26: ("float8_e4m3fnuz", FLOAT8S),
    27: ("float8_e4m3b11fnuz", FLOAT8S),
    28: ("float8_e5m2fnuz", FLOAT8S),
}
PROTO_DTYPES = {code: name for code, (name, _) in _TYPES.items()}

_ITEMSIZES, _LISTED_TAGS = np.zeros((2, max(_TYPES) + 1), np.int64)
_ITEMSIZES[list(_TYPES)] = [ITEMSIZES[name] for name in PROTO_DTYPES.values()]
_LISTED_TAGS[list(_TYPES)] = [field << 3 | SIZED for _, field in _TYPES.values()]
_ITEMSIZES[STRINGS], _LISTED_TAGS[STRINGS] = 1, STRING_TAG


class TensorProto(NamedTuple):
    dtype: int
    rank: int
    elements: int
    values_tag: int
    """FIELD_4 for raw content, and NO_TAG if there are no values."""
    values: Span
    """For strings, this spans their whole fields."""


@inline
def may_be_tensor(message: Span) -> bool:
    return size_of(message) > 0 and load_u8(message.start) == DTYPE_TAG


@helper
def read_tensor(message: Span, shape: int) -> tuple[int, TensorProto]:
    """The tensor, or NOT_A_TENSOR. Its sizes go to `shape`, which needs MAX_RANK words."""
    dtype, rank, elements, has_shape = 0, 0, 1, False
    values_tag, values = NO_TAG, Span(message.end, message.end)
    is_sound = may_be_tensor(message)
    while is_sound and size_of(message) > 0:
        _, tag, body, rest = next_field(message)
        if tag == DTYPE_TAG:
            _, dtype, _ = read_varint(body)
        elif tag == FIELD_2 and not has_shape:
            status, rank, elements = _read_shape(body, shape)
            is_sound = has_shape = status == OK
        elif tag == STRING_TAG and (values_tag == NO_TAG or values_tag == tag):
            values_tag, values = tag, Span(min(values.start, message.start), body.end)
        elif tag > VERSION_TAG and values_tag == NO_TAG:
            values_tag, values = tag, body
        else:
            is_sound = tag == VERSION_TAG
        message = rest
    tensor = TensorProto(dtype, rank, elements, values_tag, values)
    return OK if is_sound and has_shape and _values_fit(tensor) else NOT_A_TENSOR, tensor


@inline
def _read_shape(dims: Span, shape: int) -> tuple[int, int, int]:
    """The rank and the number of elements."""
    rank, elements = 0, 1
    while size_of(dims) > 0:
        _, tag, dim, dims = next_field(dims)
        is_sound, size = tag == FIELD_2 and rank < MAX_RANK, 0
        if size_of(dim) > 0:  # a size of 0 is left out
            status, size, rest = read_varint(skip(dim, 1))
            is_size = status == OK and size_of(rest) == 0 and load_u8(dim.start) == DIM_SIZE_TAG
            is_sound = is_sound and is_size
        if not is_sound or not 0 <= size <= MAX_BATCH_BYTES // max(elements, 1):
            return NOT_A_TENSOR, 0, 0
        set_word(shape, rank, size)
        rank, elements = rank + 1, elements * size
    return OK, rank, elements


@inline
def _values_fit(tensor: TensorProto) -> bool:
    dtype, tag = tensor.dtype, tensor.values_tag
    if not 0 < dtype < len(_ITEMSIZES) or not _ITEMSIZES[dtype]:
        return False
    size: int = tensor.elements * _ITEMSIZES[dtype]
    if tag == FIELD_4:
        return size_of(tensor.values) == size and dtype != STRINGS
    # One listed value can stand for any number, so this is where a bomb is refused.
    return (tag == NO_TAG or tag == _LISTED_TAGS[dtype]) and size <= MAX_TFRECORD_BYTES
