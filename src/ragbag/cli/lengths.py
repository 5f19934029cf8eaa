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

FETCHED_BYTES = 2**28
BATCH_BYTES, BATCH_RECORDS = 2**24, 8192


def measure(ds: Dataset) -> dict[str, list[dict[str, Any]]]:
    """For each field that varies, a summary of each thing about it that does."""
    units = {name: _unit(field) for name, field in ds.schema.items() if _varies(field)}
    if not units or not len(ds):
        return {}
    sample = _sample(ds, len(units))
    found: dict[str, list[dict[str, Any]]] = {}
    for name, unit in units.items():
        if unit is not None:
            try:
                found[name] = [_summary(unit, ds.source.lengths(name, np.sort(sample)))]
            except SchemaError as error:  # such as nulls, which need a default
                found[name] = [{"problem": str(error)}]
    return found | _measure_axes(ds.select(sample), [name for name in units if name not in found])


def _sample(ds: Dataset, fields: int) -> Int64Array:
    """Random records, in random order. Of files that must be fetched, only the first are used."""
    records, size = len(ds), 0
    if placement := ds.source.facts.placement():
        ends = placement.sizes.cumsum()
        files = len(ends)
        if placement.room is not None:
            holding_records = int(np.argmax(placement.starts > 0))
            files = max(holding_records, int(ends.searchsorted(FETCHED_BYTES)))
        records, size = int(placement.starts[files]), int(ends[files - 1])
    affordable = SAMPLE_BYTES * records // (size * fields + 1)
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


def _measure_axes(shuffled: Dataset, names: list[str]) -> dict[str, list[dict[str, Any]]]:
    parts: dict[str, list[Int64Array]] = {}
    axes, room = {}, DECODED_BYTES
    try:
        for batch, _ in shuffled.batches(BATCH_BYTES, BATCH_RECORDS) if names else ():
            for name in names:
                if isinstance(column := batch[name], Ragged):
                    parts.setdefault(name, []).append(column.shapes)
                    axes[name] = column.field.varying_axes
            room -= sum(map(column_bytes, batch.values()))
            if room < 0 or not parts:
                break
    except (SchemaError, MissingExtraError) as error:
        return {name: [{"problem": str(error)}] for name in names}
    shapes = {name: np.concatenate(arrays) for name, arrays in parts.items()}
    return {n: [_summary(f"axis {axis}", shapes[n][:, axis]) for axis in axes[n]] for n in shapes}


def _summary(unit: str, lengths: Int64Array) -> dict[str, Any]:
    values = np.percentile(lengths, list(PERCENTILES.values()), method="inverted_cdf")
    figures = dict(zip(PERCENTILES, map(int, values), strict=True))
    return {"of": unit, "records": len(lengths), "mean": float(lengths.mean()), **figures}
