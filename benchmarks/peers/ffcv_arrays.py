"""FFCV on the five workloads. This runs in FFCV's own interpreter, through `harness.Outside`."""

from __future__ import annotations

import functools
import importlib.metadata
import time
from typing import Any

import numpy as np
from ffcv.fields import BytesField, IntField, NDArrayField
from ffcv.fields.decoders import BytesDecoder, IntDecoder, NDArrayDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.reader import Reader
from ffcv.writer import DatasetWriter

from benchmarks import workloads
from benchmarks.harness import Timed, drain
from benchmarks.workloads import BATCH, Varying

DECODERS = {BytesField: BytesDecoder, IntField: IntDecoder, NDArrayField: NDArrayDecoder}

_workload = functools.lru_cache(1)(workloads.make)


def version() -> str:
    return importlib.metadata.version("ffcv")


class _Tuples:
    """A workload as FFCV takes it. A varying field is bytes, and one more field is the length."""

    def __init__(self, name: str, count: int | None = None) -> None:
        workload = _workload(name)
        self._count = min(len(workload), count or len(workload))
        self._columns, self.fields = [], {}
        for key, column in workload.columns.items():
            if isinstance(column, Varying):
                sizes = np.diff(column.offsets) * column.dtype.itemsize
                self._add(key, BytesField(), Varying(column.values.view(np.uint8), sizes))
                if "length" not in self.fields:
                    self._add("length", IntField(), column.lengths)
            elif column.ndim == 1:
                self._add(key, IntField(), column)
            else:
                bits = (
                    column.view(np.int16) if column.dtype == np.float16 else column
                )  # or it hangs
                self._add(key, NDArrayField(bits.dtype, bits.shape[1:]), bits)

    def _add(self, key: str, field: Any, column: Any) -> None:
        self.fields[key] = field
        self._columns.append(column)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        return tuple(column[row] for column in self._columns)


def write(name: str, path: str, workers: int, count: int | None = None) -> Timed:
    records = _Tuples(name, count)
    start = time.perf_counter()
    writer = DatasetWriter(path, records.fields, num_workers=workers)
    writer.from_indexed_dataset(records, chunksize=1000)
    return Timed(len(records), time.perf_counter() - start)


@functools.cache
def _loader(path: str, workers: int) -> Any:
    """Decoding alone: even `ToTensor` would slow it."""
    handlers = Reader(path).handlers
    pipelines = {name: [DECODERS[type(field)]()] for name, field in handlers.items()}
    order = OrderOption.RANDOM
    return Loader(path, BATCH, workers, order=order, pipelines=pipelines, drop_last=False)


def epoch(path: str, workers: int) -> Timed:
    """The next shuffled epoch. The first includes making the loader and compiling its pipeline."""
    start = time.perf_counter()
    loader = _loader(path, workers)
    count = drain(loader, BATCH, len(loader.indices)).work
    return Timed(count, time.perf_counter() - start)
