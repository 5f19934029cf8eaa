"""Shuffled reading of a folder of very many small Arrow files, beside a folder of 2,000 of them.
Each file holds 50 records of 8 int64 values. The rate is taken over two seconds of a Loader."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ragbag as rb
from benchmarks.harness import Row, Timed, drain, prepared, race, scaled
from benchmarks.workloads import BATCH

TITLE = "Many shards"

FEW, MANY, RECORDS_IN_SHARD = 2000, 200_000, 50
SECONDS, SKIPPED_BATCHES = 2, 8
MOST_TIMES_SLOWER = 5


def run() -> Iterator[Row]:
    few, many = scaled(FEW), scaled(MANY)
    datasets, opening = {}, {}
    for count in (few, many):
        folder = prepared(f"shards-{count}", functools.partial(_write, count))
        start = time.perf_counter()
        datasets[count] = rb.open(folder)
        assert len(datasets[count]) == count * RECORDS_IN_SHARD
        opening[count] = time.perf_counter() - start
    rates = race({str(count): functools.partial(_read, ds) for count, ds in datasets.items()})
    case, peer = f"{many:,} shards, shuffled", f"ragbag, {few:,} shards"
    yield Row(case, rates[str(many)], peer, rates[str(few)], target=1 / MOST_TIMES_SLOWER)
    yield Row(f"{many:,} shards, opening", opening[many], unit="s", smaller_is_better=True)


def _write(count: int, folder: Path) -> None:
    """Copies of one file, which are far quicker to make than files that each wait for the disk."""
    folder.mkdir()
    first = folder / "part-000000.arrow"
    rb.write(first, {"x": np.arange(RECORDS_IN_SHARD * 8).reshape(-1, 8)})
    content = first.read_bytes()
    for number in range(1, count):
        (folder / f"part-{number:06}.arrow").write_bytes(content)


def _read(ds: rb.Dataset) -> Timed:
    epochs = itertools.chain.from_iterable(itertools.repeat(rb.Loader(ds, BATCH, shuffle=True)))
    return drain(epochs, BATCH, 2**62, SECONDS, SKIPPED_BATCHES)
