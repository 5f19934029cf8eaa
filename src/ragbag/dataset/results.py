"""Checking what a user's function returns, and making columns of it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.batch.tensors import is_tensor, to_numpy
from ragbag.dataset.deferred import Deferred
from ragbag.errors import SchemaError, place
from ragbag.schema import Shape
from ragbag.schema.dtypes import Array, is_supported


def checked_batch(result: Any, count: int, *, is_batched: bool) -> Batch:
    """The batch that a map function returned for `count` records."""
    if not is_batched and isinstance(result, list):
        found = type(next(each for each in result if not isinstance(each, Mapping))).__name__
        raise SchemaError(f"a map function must return the record as a dict, not {found}.")
    if not isinstance(result, Mapping) or not result:
        found = "an empty one" if isinstance(result, Mapping) else type(result).__name__
        raise SchemaError(f"a map function must return the batch as a dict, not {found}.")
    for name, column in result.items():
        if type(column) is Deferred:
            continue
        is_column = hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0
        if is_column and not isinstance(column, Mapping | str | bytes):
            found = f"{len(column)} records"
        else:
            found = f"a lone {type(column).__name__}"
        if found != f"{count} records":
            raise SchemaError(
                f"{place(field=name)}: the map function was given {count} records and returned "
                f"{found}. It must keep the number of records; to drop some, use ds.filter(). "
                "If it takes one record, pass batched=False."
            )
    return {name: _without_frames(column) for name, column in result.items()}


def _without_frames(column: Any) -> Any:
    """A column of pandas, Polars or pyarrow as an array or list, whose rows go by position."""
    if type(column) is np.ndarray or not hasattr(column, "to_numpy"):
        return column
    array = np.array(column)
    return array.tolist() if array.dtype.kind in "OUT" else array


def has_lists(column: Any) -> bool:
    return type(column) is list and bool(column) and type(column[0]) is list


def as_column(name: str, column: Any) -> Any:
    """A list of arrays is a Ragged. All its axes vary, until a sample shows which are fixed."""
    if not isinstance(column, list | tuple) or not column:
        return column
    if not all(type(value) is np.ndarray or is_tensor(value) for value in column):
        return column
    arrays = list(map(to_numpy, column))
    kinds = {(array.dtype, array.ndim) for array in arrays}
    if not all(is_supported(dtype) for dtype, _ in kinds):
        return column
    if not any(rank for _, rank in kinds):
        return np.array(arrays) if len(kinds) == 1 else column
    try:
        return Ragged.from_arrays(arrays, (None,) * arrays[0].ndim)
    except SchemaError as error:
        raise SchemaError(f"{place(field=name)}: as the map function gave it, {error}") from None


def column_of_values(name: str, values: Any) -> Any:
    """One result for each record, as a column. Numbers, and lists of them, become arrays."""
    if not isinstance(values, list) or not values:
        return values
    if all(type(value) is list for value in values):
        numbers = _as_numbers(list(itertools.chain.from_iterable(values)) or np.zeros(0, np.int64))
        offsets = offsets_of(list(map(len, values)))
        return values if numbers is None else Ragged.unchecked(numbers, offsets, None, (None,))
    numbers = _as_numbers(values)
    return as_column(name, values) if numbers is None else numbers


def _as_numbers(values: Any) -> Array | None:
    """An array of numbers, if it holds them exactly."""
    kinds = set(map(type, values))
    if not all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        return None
    array = np.array(values)
    has_integers = any(issubclass(kind, int | np.integer) for kind in kinds)
    is_exact = array.dtype.kind in "biu" or not has_integers or array.tolist() == values
    return array if is_exact and is_supported(array.dtype) else None


def as_dense(column: Ragged, shape: Shape) -> Array | None:
    """The records as one array, if all of them have that shape."""
    if None in shape or (len(column) and _shared_sizes(column) != shape):
        return None
    dense: Array = column.values.reshape(len(column), *shape)
    return dense


def record_shape_of(sample: Ragged, before: Shape | None) -> Shape:
    """None for each axis that varies in a sample of results, or that did before the function."""
    found = _shared_sizes(sample)
    if before is None or len(before) != len(found):
        return found
    # With as many varying axes as before, the function has only moved them, as a transpose does.
    if found.count(None) >= before.count(None):
        return found
    return tuple(None if old is None else new for old, new in zip(before, found, strict=True))


def with_record_shape(column: Ragged, shape: Shape) -> Ragged:
    """The same records, with the axes of `shape` fixed wherever all of them have its size."""
    found = _shared_sizes(column) if len(column) else shape
    kept = tuple(size if size == met else None for size, met in zip(shape, found, strict=True))
    return Ragged.unchecked(column.values, column.offsets, column.shapes, kept)


def _shared_sizes(column: Ragged) -> Shape:
    axes = [set(sizes) for sizes in to_numpy(column.shapes).T.tolist()]
    return tuple(sizes.pop() if len(sizes) == 1 else None for sizes in axes)
