"""How mixes and splits grow. Each dataset in a mix is a file of its own with 500 records of one
int64, which leaves nothing to hide the cost for each dataset. Mixes are read shuffled, in batches
of 256. The split's memory is the most that NumPy held at once, with the parts' indices."""

from __future__ import annotations

import itertools
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import ragbag as rb
from benchmarks.harness import BOUND, Row, prepared, race, scaled, wanted
from benchmarks.workloads import BATCH

TITLE = "Mixing and splitting"

FEW, MANY, RECORDS_IN_FILE = 100, 1000, 500
SPLIT_BYTES_FOR_EACH_RECORD = 10


def run() -> Iterator[Row]:
    yield from _many_datasets()
    yield from _large_split()


def _epoch(loader: rb.Loader) -> int:
    return sum(len(batch["id"]) for batch in loader)


def _many_datasets() -> Iterator[Row]:
    if not wanted(case := f"mix of {MANY:,} datasets"):
        return

    def write(path: Path) -> None:
        rb.write(path, {"id": np.arange(RECORDS_IN_FILE)})

    files = [rb.open(prepared(f"mixing-{number}.arrow", write)) for number in range(MANY)]
    mixes = {
        count: rb.mix(files[:count], np.ones(count), size=scaled(2 * 10**6))
        for count in (FEW, MANY)
    }
    loaders = {count: rb.Loader(mixed, BATCH, shuffle=True) for count, mixed in mixes.items()}
    rates = race({str(count): partial(_epoch, loader) for count, loader in loaders.items()}, 5)
    yield Row(case, rates[str(MANY)], f"mix of {FEW}", rates[str(FEW)], target=0.25)


def _large_split() -> Iterator[Row]:
    count = scaled(10**8)
    if not wanted(case := f"split of {count:,} records"):
        return
    dataset = rb.open(
        prepared("mixing-bytes.arrow", lambda path: rb.write(path, {"id": np.zeros(count, "u1")}))
    )
    tracemalloc.start()
    began = time.perf_counter()
    parts = dataset.split([0.9, 0.1])
    seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    most = SPLIT_BYTES_FOR_EACH_RECORD
    yield Row(f"{case}, time", seconds, unit="s", smaller_is_better=True)
    yield Row(
        f"{case}, memory", peak / count, BOUND, most, "bytes a record", 1, smaller_is_better=True
    )

    def loader(weights: list[int]) -> rb.Loader:
        return rb.Loader(rb.mix(parts, weights, size=count), BATCH, shuffle=True)

    before = loader([9, 1])
    for _ in itertools.islice(before, len(before) // 10):
        pass
    began = time.perf_counter()
    loader([1, 1]).load_state_dict(before.state_dict())
    case = f"new weights a tenth into a mix of {count:,} records"
    yield Row(case, time.perf_counter() - began, unit="s", smaller_is_better=True)
