"""How long the values of each varying field are, from all records or a fair sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from ragbag.batch.columns import column_bytes
from ragbag.batch.ragged import Ragged
from ragbag.dataset.dataset import Dataset
from ragbag.errors import MissingExtraError, SchemaError
from ragbag.schema import Bytes, Field, List, Tensor, Text
from ragbag.schema.dtypes import Int64Array

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
MIN_SAMPLE, MAX_SAMPLE = 100, 200_000
SAMPLE_BYTES = 2**30
"""About how much is read to measure all the fields."""

DECODED_BYTES = 2**27
"""Likewise for fields that must be built to be measured, such as images."""

FETCHED_BYTES, FETCHED_FILES = 2**28, 256
"""Of files that must be fetched or decoded, the sample comes from the first ones, up to these."""

BATCH_BYTES, BATCH_RECORDS = 2**24, 8192

MOST_PASSES = 32
"""Where measuring one field reads whole records, more fields than this share a single pass."""


def measure(ds: Dataset, size: int) -> dict[str, list[dict[str, Any]]]:
    """A summary of each length that varies, by field. `size` is the bytes of all the files."""
    units = {name: _unit(field) for name, field in ds.schema.items() if _varies(field)}
    if not units or not len(ds):
        return {}
    # Each of these is measured in a pass of its own, which does not build its values.
    alone = {name: unit for name, unit in units.items() if unit is not None}
    if len(alone) > MOST_PASSES and ds.source.facts.files[0].list.locators[0].reads_whole_records:
        alone = {}
    sample = _sample(ds, size, len(units) if alone else 1)
    source = ds[list(alone)].source if alone else ds.source
    found: dict[str, list[dict[str, Any]]] = {}
    for name, unit in alone.items():
        try:
            found[name] = [_summary(unit, source.lengths(name, np.sort(sample)))]
        except SchemaError as error:  # such as nulls, which need a default
            found[name] = [{"problem": str(error)}]
    return found | _measure_built(ds.select(sample), [name for name in units if name not in found])


def _sample(ds: Dataset, size: int, passes: int) -> Int64Array:
    """Random records, in random order."""
    records = len(ds)
    if placement := ds.source.facts.placement():
        ends = placement.sizes.cumsum()
        files = len(ends)
        if placement.room is not None:
            holding_records = int(np.argmax(placement.starts > 0))
            fitting = min(int(ends.searchsorted(FETCHED_BYTES)), FETCHED_FILES)
            files = max(holding_records, fitting)
        records = int(placement.starts[files])
        size = int(ends[files - 1]) or size  # a folder of pictures or sounds has no size here
    affordable = SAMPLE_BYTES * records // (size * passes + 1)
    count = min(records, MAX_SAMPLE, max(MIN_SAMPLE, affordable))
    return np.random.default_rng(0).choice(records, count, replace=False)


def _varies(field: Field) -> bool:
    if isinstance(field, Tensor):
        return bool(field.varying_axes)
    return not isinstance(field.storage, Text) or isinstance(field, Text)  # all but JSON


def _unit(field: Field) -> str | None:
    """What `Source.lengths` counts in this field, or None if it cannot measure it."""
    if isinstance(field, Tensor) and len(field.varying_axes) == 1:
        return f"axis {field.varying_axes[0]}"
    return "items" if isinstance(field, List) else "bytes" if type(field) in (Bytes, Text) else None


def _measure_built(shuffled: Dataset, names: list[str]) -> dict[str, list[dict[str, Any]]]:
    """Measure fields by reading their values."""
    parts: dict[str, dict[str, list[Int64Array]]] = {}
    schema, room = shuffled.schema, DECODED_BYTES
    try:
        for batch, _ in shuffled.batches(BATCH_BYTES, BATCH_RECORDS) if names else ():
            for name in names:
                for unit, lengths in _lengths_in(batch[name], _unit(schema[name])).items():
                    parts.setdefault(name, {}).setdefault(unit, []).append(lengths)
            room -= sum(map(column_bytes, batch.values()))
            if room < 0 or not parts:
                break
    except (SchemaError, MissingExtraError) as error:
        return {name: [{"problem": str(error)}] for name in names}
    return {
        name: [_summary(unit, np.concatenate(lengths)) for unit, lengths in by_unit.items()]
        for name, by_unit in parts.items()
    }


def _lengths_in(column: Any, unit: str | None) -> dict[str, Int64Array]:
    if isinstance(column, Ragged):
        return {f"axis {axis}": column.shapes[:, axis] for axis in column.field.varying_axes}
    if unit is None:
        return {}
    values = (value.encode() if isinstance(value, str) else value for value in column)
    return {unit: np.fromiter(map(len, values), np.int64)}


def _summary(unit: str, lengths: Int64Array) -> dict[str, Any]:
    values = np.percentile(lengths, list(PERCENTILES.values()), method="inverted_cdf")
    figures = dict(zip(PERCENTILES, map(int, values), strict=True))
    return {"of": unit, "records": len(lengths), "mean": float(lengths.mean()), **figures}
