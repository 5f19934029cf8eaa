"""Columns that pyarrow turns into Python's own values, as the kernels cannot give them."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.columns import Batch
from ragbag.errors import BadValueError
from ragbag.formats.arrow.chains import ArrowShard
from ragbag.reader.backend import Shard
from ragbag.reader.decode import Decoder
from ragbag.schema import Field, Json, Tensor
from ragbag.schema.dtypes import convert
from ragbag.schema.fields import NULL_TEXT
from ragbag.source import Request

BY_PYARROW = Json()
"""This very object stands for the stored or gathered field of such a column."""


def read_objects(
    name: str, field: Field, columns: Batch, request: Request, records: Iterator[tuple[Shard, int]]
) -> Any:
    values: list[Any] = []
    try:
        for shard, record in records:
            assert isinstance(shard, ArrowShard)
            values.append(_value(shard, name, record))
    except (pa.ArrowException, ValueError, OverflowError, KeyError) as error:
        problem = f"pyarrow cannot make Python values of it ({str(error)!r})."
        raise BadValueError(problem, len(values)) from None
    if isinstance(field, Tensor):
        return _floats(values, field)
    if field.default is None or field.default is NULL_TEXT:
        return values
    return [field.default if value is None else value for value in values]


def _value(shard: ArrowShard, name: str, record: int) -> Any:
    number = bisect.bisect_right(shard.batch_starts, record) - 1
    if (name, number) not in shard.arrays:
        shard.arrays[name, number] = _checked_array(shard.contents.batch(number), name)
    array, members = shard.arrays[name, number]
    value = array[record - shard.batch_starts[number]].as_py(maps_as_pydicts="strict")
    return _member(value, members)


def _checked_array(batch: Any, name: str) -> tuple[Any, list[str]]:
    """The column that holds a field, and the names of the struct members that lead to it."""
    top = max((each for each in batch.schema.names if f"{name}/".startswith(f"{each}/")), key=len)
    array = batch.column(top)
    array.validate(full=True)  # pyarrow trusts offsets
    return array, name[len(top) :].split("/")[1:]


def _member(value: Any, names: list[str]) -> Any:
    if not names or value is None:
        return value
    if isinstance(value, list):
        return [_member(item, names) for item in value]
    return _member(value[names[0]], names[1:])


def _floats(integers: list[int | None], field: Tensor) -> Any:
    is_null = np.array([value is None for value in integers], bool)
    floats = convert(np.array([value or 0 for value in integers]), field.dtype)
    floats[is_null] = np.nan if field.default is None else field.default_array()
    return floats


def as_lists(decode: Decoder | None, column: Any, request: Request) -> list[Any]:
    """A gathered column of arrays or lists, as Python's lists and numbers."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return list(map(plain, decode(column, request) if decode else column))
