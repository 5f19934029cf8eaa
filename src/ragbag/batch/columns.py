"""What can be done to any batch: a dict of columns, each an array, Ragged, Nested or list."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, offsets_of, runs, split_ragged
from ragbag.kernels.memory import WORD
from ragbag.schema import Bytes, Field, Json, List, Tensor, Text
from ragbag.schema.dtypes import NOT_NUMBERS, Array, Int64Array

Batch: TypeAlias = dict[str, Any]

SIZED_VALUES = 16
"""Sizing lists and JSON takes longer than reading them, so only this many of a column are."""


def batch_length(batch: Batch) -> int:
    return len(next(iter(batch.values()), ()))


def split_column(column: Any, bounds: Sequence[int]) -> list[Any]:
    """The rows between each pair of neighbouring `bounds`, without copying."""
    if type(column) is Ragged:
        return split_ragged(column, bounds)
    return [column[start:stop] for start, stop in itertools.pairwise(bounds)]


def grouped(items: Any, offsets: Int64Array) -> Any:
    """A column of lists, from all their items."""
    return (
        split_column(items, offsets.tolist()) if isinstance(items, list) else Nested(items, offsets)
    )


def ungrouped(column: Any) -> tuple[Any, Int64Array]:
    """The inverse of `grouped`."""
    if isinstance(column, Nested):
        return column.items, column.offsets
    return list(itertools.chain.from_iterable(column)), offsets_of(list(map(len, column)))


def split_batch(batch: Batch, bounds: Sequence[int]) -> list[Batch]:
    if len(bounds) == 2:
        return [batch]
    parts: list[Batch] = [{} for _ in bounds[1:]]
    for name, column in batch.items():
        for part, rows in zip(parts, split_column(column, bounds), strict=True):
            part[name] = rows
    return parts


def take_rows(column: Any, rows: Int64Array) -> Any:
    if isinstance(column, Nested):
        counts = column.lengths[rows]
        return Nested(
            take_rows(column.items, runs(column.offsets[rows], counts)), offsets_of(counts)
        )
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    if isinstance(column, Ragged):
        return column[rows]
    return [column[row] for row in rows.tolist()]


def join_columns(columns: Sequence[Any]) -> Any:
    """Columns of one field, end to end."""
    first = columns[0]
    if len(columns) == 1:
        return first
    if isinstance(first, np.ndarray):
        return buffers.concatenate(list(columns))
    if isinstance(first, Ragged | Nested):
        offsets = offsets_of(np.concatenate([np.diff(column.offsets) for column in columns]))
        if isinstance(first, Nested):
            return Nested(join_columns([column.items for column in columns]), offsets)
        values = buffers.concatenate([column.values for column in columns])
        shapes = np.concatenate([c.shapes for c in columns]) if first.field.needs_shapes else None
        return Ragged.unchecked(values, offsets, shapes, first.record_shape)
    return list(itertools.chain.from_iterable(columns))


def map_arrays(batch: Batch, function: Callable[[Array], Any]) -> Batch:
    """The batch with each numeric array, inside Ragged and Nested too, passed to `function`."""
    return {name: map_column(column, function) for name, column in batch.items()}


def map_column(column: Any, function: Callable[[Array], Any]) -> Any:
    if isinstance(column, np.ndarray):
        return column if column.dtype.kind in "OSUTMm" else function(column)
    return column.apply(function) if isinstance(column, Ragged | Nested) else column


def column_bytes(column: Any) -> int:
    """About how much memory a column holds."""
    if type(column) is np.ndarray:
        return column.nbytes
    if isinstance(column, Ragged):
        return int(column.values.nbytes + column.offsets.nbytes)
    if isinstance(column, Nested):
        return column_bytes(column.items) + int(column.offsets.nbytes)
    if isinstance(column, list):
        if column and isinstance(column[0], bytes | str):
            with contextlib.suppress(TypeError):  # JSON of mixed types
                return sum(map(len, column))
        sample = column[:: len(column) // SIZED_VALUES + 1]
        return _object_bytes(sample) * len(column) // max(len(sample), 1)
    return int(getattr(column, "nbytes", 0))


def _object_bytes(values: list[Any]) -> int:
    """About what strings, lists and JSON take. Values may nest too deeply for recursion."""
    size, left = 0, values.copy()
    while left:
        value = left.pop()
        size += len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", WORD)
        if isinstance(value, list | dict):
            left += value.values() if isinstance(value, dict) else value
    return size


def field_of(column: Any) -> Field:
    """The field that a column's own form implies."""
    if isinstance(column, Ragged):
        return column.field
    if isinstance(column, Nested):
        return List(field_of(column.items))
    if hasattr(column, "dtype"):
        if getattr(column.dtype, "kind", "") not in NOT_NUMBERS:
            return Tensor(column.dtype, column.shape[1:])
        column = column.tolist()
    if all(isinstance(value, bytes) for value in column):
        return Bytes()
    if all(isinstance(value, str) for value in column):
        return Text()
    if all(isinstance(value, np.ndarray) for value in column):
        return Ragged.from_arrays(column).field if column[0].ndim else Tensor(column[0].dtype)
    if all(isinstance(value, list) for value in column):
        item = field_of([item for value in column for item in value])
        return item if isinstance(item, Json) else List(item)
    return Json()
