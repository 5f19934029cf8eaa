"""What a user's Python value is, as a field and as an array."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.tensors import to_numpy
from ragbag.errors import BadValueError
from ragbag.images.encode import field_of_picture, is_picture
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.schema import Bytes, Field, Json, List, Tensor, Text
from ragbag.schema.dtypes import (
    INT64,
    NOT_NUMBERS,
    Array,
    DType,
    Int64Array,
    as_dtype,
    convert,
    is_integer,
)
from ragbag.schema.fields import UNTYPED, Nothing
from ragbag.writing.kernels.integers import read_int_lists

IS_FREE_THREADED = "t" in sys.abiflags
BYTES_TYPES = (bytes, bytearray, memoryview)
LARGEST_EXACT_FLOAT = 2**53
MANY_INTS = 128
"""NumPy is quicker than a kernel for a list of fewer."""


def is_empty_list(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.shape == (0,) and value.dtype.kind in NOT_NUMBERS
    return isinstance(value, list | tuple) and not value


def has_nulls(value: Any) -> bool:
    """For the columns of pyarrow, Polars and pandas, whose nulls NumPy would turn into NaN."""
    count = getattr(value, "null_count", 0)
    is_nullable = getattr(value, "hasnans", False) and not isinstance(value.dtype, np.dtype)
    return bool(is_nullable or (count() if callable(count) else count))


def field_of_value(value: Any) -> Field:
    """The field that an undeclared value implies."""
    if value is None:
        return Nothing()
    if isinstance(value, BYTES_TYPES):
        return Bytes()
    if isinstance(value, str):
        return Text()
    if isinstance(value, Mapping):
        return Json()
    if is_picture(value):
        return field_of_picture(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in NOT_NUMBERS:
        return field_of_value(value.tolist())
    if is_empty_list(value):
        return UNTYPED
    if isinstance(value, list | tuple):
        item = field_of_value(next(filter(_shows_type, value), value[0]))
        if item == Nothing():
            raise BadValueError("a list of None shows no type. Declare the field in fields=.")
        if isinstance(item, Json):
            return item
        if not isinstance(item, Tensor) or (item.shape and not _has_one_shape(value)):
            return List(item)
    array = as_array(value)
    return Tensor(array.dtype, array.shape)


def _shows_type(value: Any) -> bool:
    return value is not None and not is_empty_list(value)


def _has_one_shape(values: list[Any] | tuple[Any, ...]) -> bool:
    try:
        return len({tuple(np.shape(value)) for value in values}) == 1
    except ValueError:
        return False


def as_array(value: Any) -> Array:
    """The value as a native-endian array of its own dtype."""
    if isinstance(value, np.ma.MaskedArray):
        raise BadValueError("a masked array would lose its mask. Store the mask as its own field.")
    if has_nulls(value):
        raise BadValueError("it has nulls, which an array cannot hold. Fill them first.")
    if type(value) is list and len(value) >= MANY_INTS and type(value[0]) is int:
        integers = python_ints([value], np.array([0, len(value)]))
        if integers is not None:
            return integers
    try:
        if isinstance(value, list | tuple) and value and hasattr(value[0], "dtype"):
            array = np.array([to_numpy(each) for each in value])
        else:
            array = to_numpy(value)
    except BadValueError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(value, list | tuple) and not _has_one_shape(value):
            raise BadValueError(
                "its parts differ in shape, so they do not make one array. "
                "Declare it in fields= as rb.List(rb.Tensor(dtype, shape))."
            ) from None
        raise BadValueError(
            f"convert this {type(value).__name__} to an array first. NumPy says: {error}"
        ) from None
    if array.dtype.kind in "OSUTMm" or array.dtype.names:
        found = "None" if value is None else f"{type(value).__name__} of dtype {array.dtype}"
        raise BadValueError(
            f"expected numbers of at most 64 bits, found {found}. Convert the value, or declare "
            "the field in fields= as rb.Bytes(), rb.Text() or rb.Json()."
        )
    if array.dtype.kind in "fc" and _lost_integers(value, array):
        raise BadValueError("its integers do not fit one dtype. Pass an array of the dtype meant.")
    return array.astype(as_dtype(array.dtype), copy=False)


def _lost_integers(value: Any, array: Array) -> bool:
    """NumPy makes floats of a list that mixes integers with floats, or huge with negative ones."""
    if not isinstance(value, list | tuple) or not (
        array.itemsize >= 8 and (np.abs(array) >= LARGEST_EXACT_FLOAT).any()
    ):
        return False
    given = np.array(value, object).ravel()
    pairs = zip(given, array.ravel().tolist(), strict=True)
    return any(isinstance(a, int | np.integer) and int(a) != b for a, b in pairs)


def as_declared(value: Any, field: Tensor) -> Array:
    """Python floats round to the declared dtype; everything else must convert exactly."""
    if field.dtype == np.uint64 and isinstance(value, list | tuple):
        given = np.array(value, object)
        if all(type(each) is int and 0 <= each < 2**64 for each in given.flat):
            return given.astype(np.uint64)
    array = as_array(value)
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    is_python = type(first) in (bool, int, float, complex)
    return convert(array, field.dtype, rounding=is_python and array.dtype.kind in "fc")


def python_ints(rows: list[list[Any]], offsets: Int64Array) -> Int64Array | None:
    """The items of lists end to end, if all are Python's own ints and fit int64."""
    # The kernel borrows each item, so without the GIL it needs lists that no other thread has.
    rows = [row.copy() for row in rows] if IS_FREE_THREADED else rows.copy()
    overflow = np.zeros(1, INT64)
    values = buffers.empty((int(offsets[-1]),), INT64)
    status = read_int_lists(
        id(rows), address_of(offsets), len(rows), id(int), address_of(values), address_of(overflow)
    )
    return values if status == OK else None


def python_numbers(values: list[Any], dtype: DType, *, declared: bool) -> Array | None:
    """Numbers of one type as an array. None if any needs a closer look, or is an error."""
    kinds = set(map(type, values))
    try:
        takes_ints = dtype.kind in "iu" if declared else dtype == np.int64
        if kinds == {dtype.type} or (kinds == {int} and takes_ints):
            return np.fromiter(values, dtype, len(values))
        if kinds == {float} and (not is_integer(dtype) if declared else dtype == np.float64):
            return convert(np.fromiter(values, np.float64, len(values)), dtype, rounding=True)
    except (OverflowError, BadValueError):
        pass
    return None
