"""Contenders and checks that several suites need."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import ragbag as rb
from benchmarks.harness import Contender, Timed, drain, fresh_process, scratch
from benchmarks.workloads import BATCH, Varying, Workload

CHECKED_BATCHES = 20
PLAIN_WRITE_BYTES = 4 * 2**20

_PRIVATE_MEMORY = """
import re, sys, numpy as np, ragbag as rb
ds, rng, peak = rb.open(sys.argv[1]), np.random.default_rng(0), 0
steps = len(ds) // 256
alone = (ds[rng.integers(len(ds), size=256)] for _ in range(steps))
for step, batch in enumerate(rb.Loader(ds, 256, shuffle=True) if sys.argv[2] == "True" else alone):
    if step % (steps // 10 + 1) == 0:
        peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
print(peak * 1024)
"""


def epoch(ds: rb.Dataset, **options: Any) -> Contender:
    """Each run is the next whole epoch of one loader."""
    loader = rb.Loader(ds, BATCH, **options)
    return lambda: drain(loader, BATCH, len(ds))


def new_epoch(path: Path, open_options: Any = None, size: int = BATCH, **options: Any) -> Contender:
    """Each run opens the data anew and shuffles through it once, so no checksum is remembered."""

    def run() -> Timed:
        start = time.perf_counter()
        ds = rb.open(path, **(open_options or {}))
        drain(rb.Loader(ds, size, shuffle=True, **options), size, len(ds))
        return Timed(len(ds), time.perf_counter() - start)

    return run


def first_epoch(path: Path, **open_options: Any) -> Contender:
    """Each run opens the data with an empty cache, and shuffles through it once."""

    def run() -> Any:
        with empty_cache():
            return new_epoch(path, open_options)()

    return run


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    with scratch() as folder, mock.patch.dict(os.environ, RAGBAG_CACHE=str(folder)):
        yield


def writing(write: Callable[[Path], int], suffix: str = "") -> Contender:
    """Each run has `write(path)` make a new file and count its records. Deleting is not timed."""

    def run() -> Timed:
        with scratch() as folder:
            start = time.perf_counter()
            return Timed(write(folder / f"written{suffix}"), time.perf_counter() - start)

    return run


def appending(records: list[dict[str, Any]], fields: dict[str, Any], suffix: str) -> Contender:
    def write(path: Path) -> int:
        with rb.Writer(path, fields=fields) as writer:
            for record in records:
                writer.append(record)
        return len(records)

    return writing(write, suffix)


def plain_write(workload: Workload, *, sync: bool = False) -> Contender:
    """The values alone, straight from their arrays into a file; to the disk only with `sync`."""

    def write(path: Path) -> int:
        with path.open("wb", buffering=0) as file:
            for column in workload.columns.values():
                data = flat(column).view(np.uint8)
                for start in range(0, len(data), PLAIN_WRITE_BYTES):
                    file.write(data[start : start + PLAIN_WRITE_BYTES])
            if sync:
                os.fsync(file.fileno())
        return len(workload)

    return writing(write)


def private_bytes_per_record(small: Path, large: Path, *, loader: bool = True) -> float:
    """How a process's private memory in a shuffled epoch grows from one file to a larger one.

    Without a `loader` no batches are in flight, whose bytes vary by more than a store's do.
    """
    counts = [len(rb.open(path)) for path in (small, large)]
    fresh_process(_PRIVATE_MEMORY, small, loader)  # compiling kernels would count otherwise
    with empty_cache():
        peaks = [int(fresh_process(_PRIVATE_MEMORY, path, loader)[1]) for path in (small, large)]
    return max(0, peaks[1] - peaks[0]) / (counts[1] - counts[0])


def flat(column: Any) -> Any:
    """The values of any library's dense or ragged column, as one flat NumPy array."""
    if isinstance(column, Varying | rb.Ragged):
        column = column.values
    return np.asarray(getattr(column, "flat_values", column)).reshape(-1)


def check_same(ours: Iterable[Any], theirs: Iterable[Any], names: Iterable[str]) -> None:
    """Fail unless two readers' first batches hold the same values."""
    pairs = list(itertools.islice(zip(ours, theirs, strict=True), CHECKED_BATCHES))
    assert pairs, "there were no batches to compare"
    for name, (our_batch, their_batch) in itertools.product(names, pairs):
        np.testing.assert_array_equal(
            flat(our_batch[name]), flat(their_batch[name]), f"in {name!r}", strict=True
        )


def check_epoch(ds: rb.Dataset, workload: Workload) -> None:
    """Fail unless a shuffled epoch's values add up to those that were written."""

    def total(column: Any) -> int:
        values = flat(column)
        return int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))

    missing = {name: total(column) for name, column in workload.columns.items()}
    for batch in rb.Loader(ds, BATCH, shuffle=True):
        for name in missing:
            missing[name] -= total(batch[name])
    assert not any(value % 2**64 for value in missing.values()), f"{workload.name} is misread"
