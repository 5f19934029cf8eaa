"""Undoing what TFDS does to fit a feature into an Example: zlib, bit casts and flattening."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from isal import isal_zlib

from ragbag.batch import buffers
from ragbag.batch.columns import grouped, ungrouped
from ragbag.batch.ragged import Ragged, offsets_of, row_holding
from ragbag.errors import BadValueError
from ragbag.limits import MAX_INFLATED_BYTES
from ragbag.schema import Tensor
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Request

REMEDY = "Check that features.json belongs to these shards."


def as_unsigned(column: Any, request: Request) -> Any:
    """uint64 values are stored as the int64 values that have the same bits."""
    if isinstance(column, Ragged):
        return column.with_values(column.values.view(np.uint64))
    return column.view(np.uint64)


def checked_sizes(column: Ragged, request: Request) -> Ragged:
    """Row lengths or shapes, small enough that their sums cannot overflow."""
    wrong = (column.values < 0) | (column.values > MAX_INFLATED_BYTES)
    if wrong.any():
        first = int(wrong.argmax())
        problem = f"{column.values[first]} cannot be a size. {REMEDY}"
        raise BadValueError(problem, row_holding(column.offsets, first))
    return column


def inflate(field: Tensor, values: list[bytes], request: Request, shapes: Any = None) -> Any:
    """A column of `field`. `shapes` has a row for each value if more than one axis varies."""
    unit, parts = field.fixed_size * field.dtype.itemsize, []
    for row, value in enumerate(values):
        shape = field.shape if shapes is None else tuple(shapes[row].tolist())
        size = None if None in shape else math.prod(shape) * field.dtype.itemsize  # type: ignore[arg-type]
        parts.append(_inflated(value, size, row))
        found = len(parts[-1])
        if not field.fits(shape) or (found % (unit or 1) if size is None else found != size):
            raise BadValueError(f"{found} bytes in shape {shape} do not fit {field}. {REMEDY}", row)
    offsets = offsets_of([len(part) for part in parts])
    data = buffers.empty((int(offsets[-1]),), np.dtype(np.uint8))
    for part, start in zip(parts, offsets.tolist(), strict=False):
        data.data[start : start + len(part)] = part
    if not field.varying_axes:
        return data.view(field.dtype).reshape(len(values), *field.shape)
    offsets //= field.dtype.itemsize
    return Ragged.unchecked(data.view(field.dtype), offsets, shapes, field.shape)


def _inflated(value: bytes, size: int | None, row: int) -> bytes:
    most = MAX_INFLATED_BYTES if size is None else min(size, MAX_INFLATED_BYTES)
    inflater = isal_zlib.decompressobj()
    try:
        data = inflater.decompress(value, most + 1)
    except isal_zlib.error as error:  # type: ignore[misc]
        raise BadValueError(f"it is not zlib data ({error}). {REMEDY}", row) from None
    if len(data) > most or not inflater.eof:
        problem = f"its zlib data is cut short, or holds more than {most} bytes. {REMEDY}"
        raise BadValueError(problem, row)
    return data


def items_and_offsets(column: Any) -> tuple[Any, Int64Array]:
    """A column that has a leading axis or a list for each record, taken apart."""
    if isinstance(column, Ragged):
        shape = column.record_shape[1:]
        offsets = offsets_of(column.lengths)
        return column.values.reshape(offsets[-1], *shape), offsets
    return ungrouped(column)


def regroup(column: Any, row_lengths: list[Ragged]) -> Any:
    """Nest each record's flat list again. `row_lengths` has the outermost level first."""
    items, per_record = items_and_offsets(column)
    for lengths in reversed(row_lengths):
        offsets = offsets_of(lengths.values)
        check_counts(per_record, offsets[lengths.offsets], "its row lengths")
        items, per_record = grouped(items, offsets), lengths.offsets
    return grouped(items, per_record)


def check_counts(found: Array, expected: Array, teller: str) -> None:
    """Both are offsets, with an entry for each record and one more."""
    if (wrong := found != expected).any():
        row = int(wrong.argmax()) - 1
        counts = np.diff(found)[row], np.diff(expected)[row]
        problem = f"it has {counts[0]} values, but {teller} call for {counts[1]}. {REMEDY}"
        raise BadValueError(problem, row)


def nest_strings(shape: tuple[int, ...], column: list[list[Any]], request: Request) -> Any:
    """Cut each flat list into items of `shape`."""
    for row, values in enumerate(column):
        if len(values) % math.prod(shape):
            raise BadValueError(f"{len(values)} strings do not make rows of {shape}. {REMEDY}", row)
        for size in reversed(shape):
            values = [values[start : start + size] for start in range(0, len(values), size)]
        column[row] = values
    return column
