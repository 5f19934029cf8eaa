"""Flat columns, as they are written: arrays, Ragged, Blobs, and Nested of those."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.blobs import Blobs
from ragbag.batch.columns import Batch, batch_length, column_bytes, join_columns
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.schema import Field, List, Tensor
from ragbag.schema.fields import UNTYPED


def empty_lists(field: Field, count: int) -> Any:
    """A column of `count` empty values."""
    offsets = np.zeros(count + 1, np.int64)
    if isinstance(field, List):
        return Nested(empty_lists(field.item, 0), offsets)
    if not isinstance(field, Tensor):
        return Blobs.of(field, b"", offsets)
    sizes = [size or 0 for size in field.shape]
    if not field.varying_axes:
        return np.empty((count, *sizes), field.dtype)
    return Ragged.unchecked(
        np.empty(0, field.dtype), offsets, np.tile(sizes, (count, 1)), field.shape
    )


def conform(column: Any, narrow: Field, wide: Field) -> Any:
    """A column of the `narrow` field in the form that the `wide` one has. Values are shared."""
    if narrow == UNTYPED:
        return empty_lists(wide, len(column))
    if isinstance(column, Blobs):
        return Blobs(wide, column.data, column.valid)
    if isinstance(narrow, List) and isinstance(wide, List):
        return Nested(conform(column.items, narrow.item, wide.item), column.offsets)
    if not isinstance(wide, Tensor) or not wide.varying_axes:
        return column
    if isinstance(column, Ragged):
        shapes = column.shapes if wide.needs_shapes else None
        return Ragged.unchecked(column.values, column.offsets, shapes, wide.shape)
    offsets = np.arange(len(column) + 1) * (column.size // max(len(column), 1))
    shapes = np.tile(column.shape[1:], (len(column), 1)) if wide.needs_shapes else None
    return Ragged.unchecked(column.reshape(-1), offsets, shapes, wide.shape)


def copy_flat(column: Any) -> Any:
    if isinstance(column, Nested):
        return Nested(copy_flat(column.items), buffers.copy(column.offsets))
    if isinstance(column, Blobs):
        valid = None if column.valid is None else column.valid.copy()
        return Blobs(column.field, copy_flat(column.data), valid)
    return column.apply(buffers.copy) if isinstance(column, Ragged) else buffers.copy(column)


def join_flat(columns: Sequence[Any]) -> Any:
    """Columns of one field, end to end."""
    last = columns[-1]
    if len(columns) == 1:
        return last
    if isinstance(last, Nested):
        offsets = offsets_of(np.concatenate([column.lengths for column in columns]))
        return Nested(join_flat([column.items for column in columns]), offsets)
    if not isinstance(last, Blobs):
        return join_columns(columns)
    valid = None
    if any(column.valid is not None for column in columns):
        valid = np.concatenate(
            [np.ones(len(each), bool) if each.valid is None else each.valid for each in columns]
        )
    return Blobs(last.field, join_columns([column.data for column in columns]), valid)


def split_by_bytes(batch: Batch, size: int) -> Iterator[Batch]:
    """Runs of rows of about `size` bytes each, and at least one row, from flat columns."""
    count = batch_length(batch)
    if sum(map(column_bytes, batch.values())) <= size:
        yield batch
        return
    per_row = sum(c.nbytes for c in batch.values() if isinstance(c, np.ndarray)) // count
    varying = [column for column in batch.values() if not isinstance(column, np.ndarray)]

    def bytes_before(row: int) -> int:
        return per_row * row + sum(_bytes_before(column, row) for column in varying)

    start = 0
    while start < count:
        stop = bisect.bisect_left(
            range(count), bytes_before(start) + size, start + 1, key=bytes_before
        )
        yield {name: column[start:stop] for name, column in batch.items()}
        start = stop


def _bytes_before(column: Any, row: int) -> int:
    if isinstance(column, np.ndarray):
        return int(column[:row].nbytes)
    if isinstance(column, Blobs):
        return _bytes_before(column.data, row)
    inner = column.items if isinstance(column, Nested) else column.values
    return int(column.offsets.itemsize) * row + _bytes_before(inner, column.offsets[row])
