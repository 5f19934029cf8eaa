"""Between ragbag's batches and Ray's blocks, which are Arrow tables with Ray's own tensor types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import (
    ArrowPythonObjectArray,
    ArrowTensorArray,
    ArrowVariableShapedTensorArray,
)

from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged
from ragbag.schema import Bytes, Field, Json, List, Schema, Tensor, Text
from ragbag.schema.dtypes import is_ml_dtype


def to_block(batch: Batch, schema: Schema) -> Any:
    """Each column's type follows from its field, so that all blocks of a dataset agree."""
    return pa.table({name: _to_array(batch[name], field) for name, field in schema.items()})


def _to_array(column: Any, field: Field) -> Any:
    if isinstance(field, Bytes | Text):
        return pa.array(column, pa.large_string() if isinstance(field, Text) else pa.large_binary())
    field = field.delivered
    if isinstance(field, Tensor) and field.fixed_size and _is_in_arrow(field):
        if field.varying_axes:
            return ArrowVariableShapedTensorArray.from_numpy(list(column))
        return ArrowTensorArray.from_numpy(column) if field.shape else pa.array(column)
    return ArrowPythonObjectArray.from_objects(list(column))


def _is_in_arrow(field: Tensor) -> bool:
    return field.dtype.kind != "c" and not is_ml_dtype(field.dtype)


def from_block(block: Any) -> Batch:
    """A batch for `Writer.extend`."""
    columns: Any = BlockAccessor.for_block(block).to_numpy()
    batch: Batch = dict(columns)
    if isinstance(block, pa.Table):
        # As NumPy, a missing integer would become a NaN among floats.
        for name in filter(lambda name: block[name].null_count, batch):
            batch[name] = block[name].to_pylist()
    return batch


def as_batch(batch: Mapping[str, Any], schema: Schema) -> Batch:
    """A NumPy batch from Ray as a Loader would give it, with Ragged for the varying fields.

    Args:
        batch: a dict of NumPy arrays, as Ray's `iter_batches` gives.
        schema: the fields of the dataset that was read. Other columns stay as they are.

    Examples:
        >>> _ = rb.write("a.arrow", [{"tokens": [1, 2]}, {"tokens": [3]}])
        >>> ds = rb.open("a.arrow")
        >>> batch = rb.ray.as_batch(rb.ray.read(ds).take_batch(2), ds.schema)
        >>> sorted(batch["tokens"].lengths.tolist())
        [1, 2]
    """
    return {name: _as_column(column, schema.get(name)) for name, column in batch.items()}


def _as_column(column: Any, field: Field | None) -> Any:
    field = field and field.delivered
    if isinstance(field, Tensor):
        if field.varying_axes:
            return Ragged.from_arrays(column, field.shape)
        return np.stack(column) if column.dtype == object else column
    return list(column) if isinstance(field, Bytes | Text | Json | List) else column
