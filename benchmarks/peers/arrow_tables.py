"""Mapped Arrow files read by pyarrow, Hugging Face datasets and `np.take`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.workloads import Varying, Workload


def record_batch(workload: Workload) -> Any:
    arrays = {}
    for name, column in workload.columns.items():
        if isinstance(column, Varying):
            arrays[name] = pa.LargeListArray.from_arrays(column.offsets, column.values)
        elif isinstance(column, list) or column.ndim == 1:
            arrays[name] = pa.array(column)
        else:
            size = math.prod(column.shape[1:])
            arrays[name] = pa.FixedSizeListArray.from_arrays(column.reshape(-1), size)
    return pa.record_batch(arrays)


def write(path: Path, parts: Iterable[Workload]) -> int:
    """`take` is at its fastest on a file of one part."""
    return _write(path, [record_batch(part) for part in parts])


def write_records(path: Path, records: list[dict[str, Any]], schema: Any) -> int:
    return _write(path, [pa.RecordBatch.from_pylist(records, schema)])


def _write(path: Path, batches: list[Any]) -> int:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sum(map(len, batches))


def read(paths: Sequence[Path]) -> Any:
    tables = []
    for path in paths:
        with pa.memory_map(str(path)) as file:
            tables.append(pa.ipc.open_file(file.read_buffer()).read_all())
    return pa.concat_tables(tables)


def hugging_face(table: Any) -> Any:
    return datasets.Dataset(table, fingerprint="benchmark").with_format("numpy")


class Taken:
    """pyarrow's `take` and `slice`, with the result viewed as NumPy."""

    def __init__(self, table: Any) -> None:
        self._batches = table.to_batches()
        self._starts = np.cumsum([0, *map(len, self._batches)])
        self._table = self._batches[0] if len(self._batches) == 1 else table
        self._names = table.column_names

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, key: Any) -> dict[str, Any]:
        if isinstance(key, int):
            return self._record(key)
        columns = self._table.take(key).columns
        return dict(zip(self._names, map(_numpy, columns), strict=True))

    def _record(self, index: int) -> dict[str, Any]:
        part = 0 if len(self._batches) == 1 else int(self._starts.searchsorted(index, "right")) - 1
        row, record = index - int(self._starts[part]), {}
        for name, column in zip(self._names, self._batches[part].columns, strict=True):
            value = column[row]
            # A copy, as ragbag gives: a view of the file would never read the values.
            is_list = isinstance(value, pa.ListScalar)
            record[name] = value.values.to_numpy().copy() if is_list else value.as_py()
        return record


def _numpy(array: Any) -> Any:
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, pa.StringArray):
        return array.to_numpy(zero_copy_only=False)
    if isinstance(array, pa.FixedSizeListArray):
        return array.values.to_numpy().reshape(len(array), -1)
    if isinstance(array, pa.LargeListArray):
        return Varying(array.values.to_numpy(), np.diff(array.offsets.to_numpy()))
    return array.to_numpy()


class Memmap:
    """`np.take` from views of a mapped file. Only for fixed shapes."""

    def __init__(self, table: Any) -> None:
        self._arrays = {name: _numpy(table[name]) for name in table.column_names}
        self._count = len(table)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: Any) -> dict[str, Any]:
        return {name: array.take(key, axis=0) for name, array in self._arrays.items()}


def shuffled(dataset: Any, batch_size: int) -> Iterator[Any]:
    """One epoch of batches."""
    order = np.random.default_rng().permutation(len(dataset))
    return (
        dataset[order[start : start + batch_size]] for start in range(0, len(order), batch_size)
    )
