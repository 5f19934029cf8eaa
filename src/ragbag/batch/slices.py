"""Copying only a stretch of each value's varying axis."""

from __future__ import annotations

import math

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.kernels import slices as kernels
from ragbag.kernels.memory import address_of
from ragbag.kernels.output import should_stream
from ragbag.schema import Tensor
from ragbag.schema.dtypes import INT64, DType, Int64Array

_TO_INT64 = {np.dtype(np.uint16): kernels.FROM_UINT16, np.dtype(np.int32): kernels.FROM_INT32}


def slice_spans(field: Tensor, spans: Int64Array, slices: Int64Array, wanted: DType) -> Ragged:
    """Each value's items from a start to a stop, with zeros past its end.

    They have the `wanted` dtype if the copy can give that, and otherwise the field's.
    """
    growth = _TO_INT64.get(field.dtype) if wanted == INT64 else None
    axis = field.shape.index(None)
    lines = math.prod(size or 0 for size in field.shape[:axis])
    offsets = offsets_of((slices[:, 1] - slices[:, 0]) * field.fixed_size)
    values = buffers.empty((int(offsets[-1]),), INT64 if growth else field.dtype)
    if values.size:
        item_bytes = field.fixed_size // lines * field.dtype.itemsize
        tables = address_of(spans), address_of(slices), len(slices)
        output = address_of(values), should_stream(values.nbytes)
        kernels.copy_slices(*tables, lines, item_bytes, growth or kernels.AS_STORED, *output)
    return Ragged.unchecked(values, offsets, None, field.shape)


def slice_records(column: Ragged, rows: Int64Array, slices: Int64Array) -> Ragged:
    """The same, for those rows of a column that is in memory."""
    values, starts = np.ascontiguousarray(column.values), column.offsets[rows]
    spans = np.stack([starts, column.offsets[rows + 1] - starts], 1) * values.itemsize
    spans[:, 0] += address_of(values)
    return slice_spans(column.field, spans, slices, values.dtype)
