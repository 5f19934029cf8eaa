"""A dataset as a stream of Arrow batches, which pyarrow, Polars, pandas and DuckDB take."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.blobs import Blobs
from ragbag.batch.columns import Batch, field_of, map_arrays, ungrouped
from ragbag.batch.flat import conform
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import to_numpy
from ragbag.errors import SchemaError, place
from ragbag.formats.arrow.interchange.from_arrow import flat_column
from ragbag.formats.arrow.interchange.to_arrow import (
    public_array,
    public_schema,
    public_type,
    with_float32,
)
from ragbag.formats.arrow.types import arrow_type
from ragbag.schema import Field, Json, List, Schema, Tensor
from ragbag.schema.dtypes import is_ml_dtype
from ragbag.schema.merge import widen
from ragbag.source import Source

SAMPLE_BATCHES = 4
"""The first batches are small. This many are looked at for the types of what a map returns."""


def arrow_reader(source: Source, batches: Iterator[Batch]) -> Any:
    """A `pyarrow.RecordBatchReader` of the source's batches, in which media are still encoded."""
    schema, guessed = dict(source.schema), source.facts.guessed_fields()
    sample = list(itertools.islice(batches, SAMPLE_BATCHES if guessed else 0))
    for name in guessed:
        schema[name] = _settled(schema[name], [batch[name] for batch in sample])
    types = {name: public_type(with_float32(field)) for name, field in schema.items()}
    arrow = public_schema(schema, types, source.facts.metadata())
    converted = _converted(itertools.chain(sample, batches), schema, arrow)
    return pa.RecordBatchReader.from_batches(arrow, converted)


def _settled(field: Field, columns: list[Any]) -> Field:
    """A stream cannot change its types, so those of a map's results must not be too narrow."""
    if isinstance(field, Tensor) and len(field.shape) == 1:
        return field.replace(shape=(None,))  # each batch may be padded to a length of its own
    if not isinstance(field, Json):
        return field
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):
        return _plain_field(pa.infer_type([value for each in columns for value in each])) or field
    return field


def _plain_field(kind: Any) -> Field | None:
    """The field for Python's numbers, strings and lists of them. None for anything else."""
    if pa.types.is_list(kind):
        item = _plain_field(kind.value_type)
        is_number = isinstance(item, Tensor) and not item.shape
        return item and (item.replace(shape=(None,)) if is_number else List(item))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return Tensor(kind.to_pandas_dtype())
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        blobs: Blobs = flat_column(pa.array([], kind))
        return blobs.field
    return None


def _converted(batches: Iterable[Batch], schema: Schema, arrow: Any) -> Iterator[Any]:
    start = 0
    for batch in batches:
        arrays = []
        for name, field in schema.items():
            try:
                arrays.append(_array(field, batch[name]))
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise SchemaError(
                    f"{place(None, start, name)}: from this batch on it is not {field}, as it was "
                    f"at first ({error}). Have the map return one type, or use rb.write, which "
                    "lets axes widen."
                ) from None
        yield pa.record_batch(arrays, arrow)
        start += len(arrays[0])


def _array(field: Field, column: Any) -> Any:
    if isinstance(field, Tensor) and isinstance(column, list | tuple):
        return pa.array(column, public_type(field))
    return public_array(with_float32(field), _flat(field, column))


def _flat(field: Field, column: Any) -> Any:
    """A batch's column as a flat column, with float32 for the floats that Arrow lacks."""
    if isinstance(field, List):
        items, offsets = ungrouped(column)
        return Nested(_flat(field.item, items), offsets)
    if isinstance(field, Json):
        column = [None if value is None else json.dumps(value) for value in column]
    if not isinstance(field, Tensor):
        return flat_column(pa.array(column, arrow_type(field)))
    if isinstance(column, list):
        return flat_column(pa.array(column, public_type(field)), field)
    column = column.apply(to_numpy) if isinstance(column, Ragged) else to_numpy(column)
    if widen(found := field_of(column), field) != field:
        raise TypeError(f"it is {found}")
    column = conform(column, found, field)
    if is_ml_dtype(field.dtype):
        return map_arrays({"": column}, _as_float32)[""]
    return column


def _as_float32(array: Any) -> Any:
    return array.astype(np.float32) if is_ml_dtype(array.dtype) else array
