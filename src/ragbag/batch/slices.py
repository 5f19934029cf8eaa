"""Copying only a stretch of each value's varying axis."""

from __future__ import annotations

import math

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.kernels.memory import address_of
from ragbag.kernels.slices import copy_slices
from ragbag.schema import Tensor
from ragbag.schema.dtypes import Int64Array


def slice_spans(field: Tensor, spans: Int64Array, slices: Int64Array) -> Ragged:
    """Each value's items from a start to a stop, with zeros past its end."""
    axis = field.shape.index(None)
    lines = math.prod(size or 0 for size in field.shape[:axis])
    offsets = offsets_of((slices[:, 1] - slices[:, 0]) * field.fixed_size)
    values = buffers.empty((int(offsets[-1]),), field.dtype)
    if values.size:
        item_bytes = field.fixed_size // lines * field.dtype.itemsize
        tables = address_of(spans), address_of(slices), len(slices)
        copy_slices(*tables, lines, item_bytes, address_of(values))
    return Ragged.unchecked(values, offsets, None, field.shape)


def slice_records(column: Ragged, rows: Int64Array, slices: Int64Array) -> Ragged:
    """The same, for those rows of a column that is in memory."""
    values, starts = np.ascontiguousarray(column.values), column.offsets[rows]
    spans = np.stack([starts, column.offsets[rows + 1] - starts], 1) * values.itemsize
    spans[:, 0] += address_of(values)
    return slice_spans(column.field, spans, slices)
