"""How ragbag's fields are stored as Arrow types, and their flat columns as Arrow arrays."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.blobs import Blobs
from ragbag.batch.ragged import Ragged
from ragbag.schema import Field, List, Tensor, Text
from ragbag.schema.dtypes import Array, DType, is_ml_dtype
from ragbag.schema.fields import Nothing
from ragbag.schema.notation import format_field

TYPE_KEY = b"ragbag.type"
METADATA_KEY = b"ragbag.metadata"
COMPRESSION_KEY = b"ragbag.compression"
MAX_FIXED_LIST = 2**16  # some readers allocate for thousands of rows of a fixed-size list at once


def arrow_field(name: str, field: Field, compression: str | None) -> Any:
    metadata = {TYPE_KEY: format_field(field)}
    if compression:
        metadata[COMPRESSION_KEY] = compression
    return pa.field(
        name, pa.large_binary() if compression else arrow_type(field), metadata=metadata
    )


@functools.lru_cache(maxsize=1024)
def arrow_type(field: Field) -> Any:
    if isinstance(field, List):
        return pa.large_list(arrow_type(field.item))
    if isinstance(field, Nothing):
        return pa.null()
    if not isinstance(field, Tensor):
        return pa.large_string() if isinstance(field.storage, Text) else pa.large_binary()
    if field.dtype == bool and not field.shape:
        return pa.bool_()
    stored = stored_dtype(field.dtype)
    element, size = (
        pa.from_numpy_dtype(stored),
        field.fixed_size * field.dtype.itemsize // stored.itemsize,
    )
    if field.needs_shapes:
        shape = pa.list_(pa.int64(), len(field.shape))
        return pa.struct([("data", pa.large_list(element)), ("shape", shape)])
    if field.varying_axes or not 0 < size <= MAX_FIXED_LIST:
        return pa.large_list(element)
    return pa.list_(element, size) if field.shape or size > 1 else element


def stored_dtype(dtype: DType) -> DType:
    """Arrow has no bfloat16, float8 or complex, and packs its bools."""
    if is_ml_dtype(dtype) or dtype.kind == "b":
        return np.dtype(f"uint{8 * dtype.itemsize}")
    return np.dtype(f"float{4 * dtype.itemsize}") if dtype.kind == "c" else dtype


def arrow_array(kind: Any, column: Any) -> Any:
    """An array of type `kind` that shares a flat column's memory."""
    count = len(column)
    if pa.types.is_null(kind):
        return pa.nulls(count)
    if pa.types.is_boolean(kind):
        return _array(kind, count, np.packbits(column, bitorder="little"))
    if isinstance(column, Blobs):
        return _array(kind, count, column.data.offsets, column.data.values, valid=column.valid)
    if pa.types.is_struct(kind):
        parts = arrow_array(kind[0].type, column), arrow_array(kind[1].type, column.shapes)
        return _array(kind, count, children=parts)
    if pa.types.is_primitive(kind):
        return _array(kind, column.nbytes // kind.byte_width, column)
    if hasattr(column, "items"):
        return _array(
            kind, count, column.offsets, children=[arrow_array(kind.value_type, column.items)]
        )
    values = column.values if isinstance(column, Ragged) else column
    items = arrow_array(kind.value_type, values)
    if pa.types.is_fixed_size_list(kind):
        return _array(kind, count, children=[items])
    if isinstance(column, Ragged):
        offsets = column.offsets * (values.itemsize // kind.value_type.byte_width)
    else:
        offsets = np.arange(count + 1) * (len(items) // max(count, 1))
    return _array(kind, count, offsets, children=[items])


def _array(
    kind: Any, count: int, *buffers: Array, children: Any = None, valid: Array | None = None
) -> Any:
    validity = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    shared = [
        pa.py_buffer(np.ascontiguousarray(part).reshape(-1).view(np.uint8)) for part in buffers
    ]
    return pa.Array.from_buffers(kind, count, [validity, *shared], children=children)
