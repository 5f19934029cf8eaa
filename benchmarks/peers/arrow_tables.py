"""Mapped Arrow files read by pyarrow, Hugging Face datasets and `np.take`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.harness import CPUS, Timed, drain, on_threads
from benchmarks.workloads import BATCH, Varying, Workload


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


class HuggingFace:
    """A dataset in its Arrow format, which is its fastest, with the result viewed as NumPy."""

    def __init__(self, table: Any) -> None:
        self._dataset = datasets.Dataset(table, fingerprint="benchmark").with_format("arrow")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: Any) -> dict[str, Any]:
        return _numpy_columns(self._dataset[key])


class Taken:
    """pyarrow's `take` on one record batch, with the result viewed as NumPy."""

    def __init__(self, table: Any) -> None:
        (self._batch,) = table.to_batches()

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, key: Any) -> dict[str, Any]:
        return _numpy_columns(self._batch.take(key))


class TakenAsBytes:
    """The same, with each list column viewed as binary, which `take` copies a record at a time."""

    def __init__(self, table: Any) -> None:
        (batch,) = table.to_batches()
        self._names = batch.schema.names
        self._dtypes = [_value_dtype(array) for array in batch.columns]
        self._batch = pa.record_batch(list(map(_as_binary, batch.columns)), self._names)

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, key: Any) -> dict[str, Any]:
        columns = map(_from_binary, self._batch.take(key).columns, self._dtypes)
        return dict(zip(self._names, columns, strict=True))


def _value_dtype(array: Any) -> Any:
    return np.dtype(getattr(array.type, "value_type", array.type).to_pandas_dtype())


def _as_binary(array: Any) -> Any:
    size, values = _value_dtype(array).itemsize, array.buffers()[-1]
    if isinstance(array, pa.FixedSizeListArray):
        binary = pa.binary(size * array.type.list_size)
        return pa.Array.from_buffers(binary, len(array), [None, values])
    if isinstance(array, pa.LargeListArray):
        offsets = pa.py_buffer(array.offsets.to_numpy() * size)
        return pa.Array.from_buffers(pa.large_binary(), len(array), [None, offsets, values])
    return array


def _from_binary(array: Any, dtype: Any) -> Any:
    if isinstance(array, pa.FixedSizeBinaryArray):
        return np.frombuffer(array.buffers()[1], dtype).reshape(len(array), -1)
    if isinstance(array, pa.LargeBinaryArray):
        _, offsets, values = array.buffers()
        lengths = np.diff(np.frombuffer(offsets, np.int64)) // dtype.itemsize
        return Varying(np.frombuffer(values, dtype), lengths)
    return array.to_numpy()


def _numpy_columns(table: Any) -> dict[str, Any]:
    return dict(zip(table.schema.names, map(_numpy, table.columns), strict=True))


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


def epoch(
    dataset: Any,
    threads: int = CPUS,
    deliver: Callable[[Any], object] = id,
    seconds: float | None = None,
) -> Timed:
    """One shuffled epoch, with the drawing of its order; or only its first `seconds` of reading."""

    def read(order: Any) -> Timed:
        starts = range(0, len(order), BATCH)
        batches = (deliver(dataset[order[start : start + BATCH]]) for start in starts)
        return drain(batches, BATCH, len(order), seconds)

    start = time.perf_counter()
    done = on_threads(read, np.random.default_rng().permutation(len(dataset)), threads)
    return done if seconds else Timed(done.work, time.perf_counter() - start)
