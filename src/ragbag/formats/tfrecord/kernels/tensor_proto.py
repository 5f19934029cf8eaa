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
    WIRE_TYPE,
    read_field,
    read_varint,
)
from ragbag.kernels.jit import helper
from ragbag.kernels.memory import load_u8, set_word
from ragbag.limits import MAX_BATCH_BYTES, MAX_RANK
from ragbag.schema.dtypes import DTYPES, DType

DTYPE_TAG, VERSION_TAG, DIM_SIZE_TAG = 1 << 3 | VARINT, 3 << 3 | VARINT, 1 << 3 | VARINT
NOT_PROTO = 0
STRINGS = 7

# TensorFlow's DataType numbers.
_NAMES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64"},
    **{9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16"},
    **{22: "uint32", 23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn"},
    **{26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz", 28: "float8_e5m2fnuz"},
}
PROTO_DTYPES: dict[int, DType] = {code: DTYPES[name] for code, name in _NAMES.items()}
ITEMSIZES = np.array(
    [PROTO_DTYPES[c].itemsize if c in _NAMES else 0 for c in range(max(_NAMES) + 1)]
)
ITEMSIZES[STRINGS] = 1

# `tf.make_tensor_proto` may list values in a field for their type, and not give raw content.
FIRST_TYPED_FIELD, LAST_TYPED_FIELD = 5, 18
STRING_TAG = 8 << 3 | SIZED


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
        elif tag == STRING_TAG:
            values_tag, values, values_end = tag, min(values, field), address
        elif (
            tag == FIELD_4 or FIRST_TYPED_FIELD <= tag >> 3 <= LAST_TYPED_FIELD
        ) and not values_tag:
            if tag & WIRE_TYPE != SIZED:
                return not_proto
            values_tag, values, values_end = tag, start, address
        elif tag != VERSION_TAG:
            return not_proto
    if rank < 0 or not 0 < dtype < len(ITEMSIZES) or not ITEMSIZES[dtype]:
        return not_proto
    if values_tag == FIELD_4 and values_end - values != elements * ITEMSIZES[dtype]:
        return not_proto
    if values_tag and (dtype == STRINGS) != (values_tag == STRING_TAG):
        return not_proto
    return dtype, rank, values_tag, values, values_end
