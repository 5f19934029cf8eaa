"""Reading TensorProto messages, as `tf.io.serialize_tensor` writes them.

TensorProto {1: dtype, 2: shape {2: repeated dim {1: size}}, 3: version, 4: raw content}
"""

from __future__ import annotations

import numpy as np

from ragbag.formats.tfrecord.kernels.wire import (
    FIELD_2,
    FIELD_4,
    SIZED,
    VARINT,
    read_field,
    read_varint,
)
from ragbag.kernels.jit import helper
from ragbag.kernels.memory import load_u8, set_word
from ragbag.limits import MAX_BATCH_BYTES, MAX_RANK, MAX_TFRECORD_BYTES
from ragbag.schema.dtypes import ITEMSIZES

DTYPE_TAG, VERSION_TAG, DIM_SIZE_TAG = 1 << 3 | VARINT, 3 << 3 | VARINT, 1 << 3 | VARINT
NOT_PROTO = 0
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


@helper
def read_tensor(address: int, end: int, shape: int) -> tuple[int, int, int, int, int]:
    """The dtype number (NOT_PROTO if this is no tensor), rank, and the values' tag and range.

    The sizes go to `shape`. The tag is FIELD_4 for raw content, and 0 if there are no values.
    """
    not_proto = NOT_PROTO, 0, 0, 0, 0
    if address == end or load_u8(address) != DTYPE_TAG:
        return not_proto
    dtype = values_tag = 0
    rank, elements, values, values_end = -1, 1, end, end
    while address < end:
        field = address
        tag, start, address = read_field(address, end)
        if tag == DTYPE_TAG:
            dtype = read_varint(start, address)[0]
        elif tag == FIELD_2 and rank < 0:
            rank = 0
            while start < address:
                tag, dim, start = read_field(start, address)
                if tag != FIELD_2 or rank == MAX_RANK:
                    return not_proto
                size = 0
                if dim < start:
                    size, after = read_varint(dim + 1, start)
                    if load_u8(dim) != DIM_SIZE_TAG or after != start:
                        return not_proto
                if not 0 <= size <= MAX_BATCH_BYTES // max(elements, 1):
                    return not_proto
                set_word(shape, rank, size)
                rank, elements = rank + 1, elements * size
        elif tag == STRING_TAG and (not values_tag or values_tag == tag):
            values_tag, values, values_end = tag, min(values, field), address
        elif tag > VERSION_TAG and not values_tag:
            values_tag, values, values_end = tag, start, address
        elif tag != VERSION_TAG:
            return not_proto
    if rank < 0 or not 0 < dtype < len(_ITEMSIZES) or not _ITEMSIZES[dtype]:
        return not_proto
    size = elements * _ITEMSIZES[dtype]
    if values_tag == FIELD_4:
        is_sound = values_end - values == size and dtype != STRINGS
    else:  # one listed value can stand for any number, so this is where a bomb is refused
        is_sound = values_tag in (0, _LISTED_TAGS[dtype]) and size <= MAX_TFRECORD_BYTES
    return (dtype, rank, values_tag, values, values_end) if is_sound else not_proto
