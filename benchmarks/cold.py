"""First epochs and cold files. In a first epoch the file is in memory, and both sides open it anew
and have as many threads; only ragbag checks checksums. A cold file has had its pages dropped with
`posix_fadvise`. Scattered reads take a thousandth of its records, which have 2 kB each."""

from __future__ import annotations

import dataclasses
import gc
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

import ragbag as rb
from benchmarks.harness import (
    BOUND,
    CPUS,
    Row,
    Timed,
    geometric_mean,
    race,
    scaled,
    scratch,
    wanted,
    warm,
)
from benchmarks.jobs import flat

TITLE = "First epochs and cold files"

BATCH = 256
FIRST_EPOCHS = {96: (2_000_000, BATCH), 768: (500_000, BATCH), 150_528: (4_000, 64)}
"""For each size of record, the records in the file and in a batch."""

COLD_RECORD_BYTES, COLD_RECORDS = 2052, 1_000_000
SCATTERED_RECORDS = 1024
WRITE_BYTES = 2**26
IO_COUNTS = Path("/proc/self/io")


def run() -> Iterator[Row]:
    rows = [_first_epoch(size) for size in FIRST_EPOCHS if wanted(f"first epoch, {size} bytes")]
    yield from rows
    if len(rows) == len(FIRST_EPOCHS):
        mean = geometric_mean("Arrow, first shuffled epoch, mean of 3 record sizes", rows, 2)
        yield dataclasses.replace(mean, headline=False)
    if wanted("cold") and IO_COUNTS.exists():
        for is_ragged in (True, False):
            with scratch() as folder:
                path = _write(folder, COLD_RECORD_BYTES, scaled(COLD_RECORDS), is_ragged=is_ragged)
                yield _scattered(path, "varying sizes" if is_ragged else "one size")
                yield from () if is_ragged else _whole_epochs(path)


def _write(folder: Path, size: int, count: int, *, is_ragged: bool = False) -> Path:
    shape = min(count, WRITE_BYTES // size), size
    values = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with rb.Writer(path := folder / "ours.arrow") as writer:
        for start in range(0, count, len(values)):
            part = values[: count - start]
            writer.extend({"x": _cut_anew(part) if is_ragged else part})
    os.sync()
    return path


def _cut_anew(values: np.ndarray) -> rb.Ragged:
    """As many records of the same mean size, which differ by up to a half."""
    count, size = values.shape
    moves = np.random.default_rng(0).integers(-size // 4, size // 4, count + 1)
    moves[[0, -1]] = 0
    return rb.Ragged(values.ravel(), np.arange(count + 1) * size + moves)


def _epoch(path: Path, batch: int, shuffle: bool | str) -> int:
    return sum(len(each["x"]) for each in rb.Loader(rb.open(path), batch, shuffle=shuffle))


def _first_epoch(size: int) -> Row:
    count, batch = scaled(FIRST_EPOCHS[size][0]), FIRST_EPOCHS[size][1]
    with scratch() as folder:
        ours, theirs = _write(folder, size, count), folder / "theirs.arrow"
        values = pa.py_buffer(rb.open(ours)[:]["x"])
        # pyarrow takes from one chunk of fixed-size binary faster than from any other layout.
        table = pa.table({"x": pa.Array.from_buffers(pa.binary(size), count, [None, values])})
        with pa.ipc.new_file(theirs, table.schema) as writer:
            writer.write_table(table)
        os.sync()
        warm(ours, theirs)
        contenders = {
            "ours": lambda: _epoch(ours, batch, True),
            "theirs": lambda: _taken(theirs, size, batch),
        }
        rates = race(contenders, rounds=5)
    case = f"first epoch, {size} bytes"
    return Row(case, rates["ours"], "pyarrow take", rates["theirs"], target=1, bytes_each=size)


def _taken(path: Path, size: int, batch: int) -> int:
    column = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0).column(0)
    order = np.random.default_rng(0).permutation(len(column))

    def take(share: np.ndarray) -> int:
        taken = (column.take(share[at : at + batch]) for at in range(0, len(share), batch))
        return sum(len(np.frombuffer(t.buffers()[1], np.uint8).reshape(-1, size)) for t in taken)

    with ThreadPoolExecutor(CPUS) as pool:
        return sum(pool.map(take, np.array_split(order, CPUS)))


def _scattered(path: Path, sizes: str) -> Row:
    count = len(rb.open(path))
    rb.open(path)[[0, count - 1]]  # loads the kernels, which would count as reads
    indices = np.random.default_rng(0).integers(count, size=scaled(SCATTERED_RECORDS))
    drop_pages(path)
    before = bytes_from_disk()
    used = flat(rb.open(path)[indices]["x"]).nbytes
    ratio = (bytes_from_disk() - before) / used
    case = f"cold, scattered records of {sizes}, bytes read for each used"
    return Row(case, ratio, BOUND, 6, "bytes", target=1, smaller_is_better=True)


def _whole_epochs(path: Path) -> Iterator[Row]:
    count = len(rb.open(path))

    def when_cold(job: Callable[[], int]) -> Callable[[], Timed]:
        def timed() -> Timed:
            drop_pages(path)
            start = time.perf_counter()
            return Timed(job(), time.perf_counter() - start)

        return timed

    jobs = {
        "in order": lambda: _epoch(path, BATCH, False),
        "in windows": lambda: _epoch(path, BATCH, "window"),
        "shuffled": lambda: _epoch(path, BATCH, True),
        "plain": lambda: warm(path) or count,
    }
    rates = race({name: when_cold(job) for name, job in jobs.items()}, rounds=2)
    for order in ("in order", "in windows", "shuffled"):
        yield Row(f"cold, whole epoch {order}", rates[order], "plain file read", rates["plain"])


def drop_pages(path: Path) -> None:
    gc.collect()  # pages stay for as long as a dataset has them mapped
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_disk() -> int:
    return int(dict(line.split(": ") for line in IO_COUNTS.read_text().splitlines())["read_bytes"])
