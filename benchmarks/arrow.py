"""The first shuffled epoch of a newly opened file, in each library's own format. ragbag's time
includes opening the file and computing its checksums; no peer has any. pyarrow and `np.take` map a
file of one chunk anew for each epoch. FFCV and Hugging Face datasets keep their mappings, and FFCV
its compiled pipeline. Each peer runs with one thread and with one for each CPU, and the faster
counts. Varying fields come as values and offsets, except beside FFCV: it gives them in rows of one
length, so ragbag pads them there. Hugging Face datasets is cut off after a quarter of a second.
pyarrow takes arrays as lists and as binary; the faster counts, unless a row says "on lists"."""

from __future__ import annotations

import ctypes
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import ragbag as rb
from benchmarks import jobs, workloads
from benchmarks.harness import (
    BOUND,
    CPUS,
    FFCV,
    THREADS,
    Contender,
    Outside,
    Row,
    Timed,
    fastest,
    geometric_mean,
    prepared,
    race,
    scaled,
    scratch,
    wanted,
    warm,
)
from benchmarks.peers import arrow_tables
from benchmarks.workloads import BATCH, Workload

TITLE = "Arrow"
VERSIONS: dict[str, str] = {}

PYARROW, PYARROW_LISTS = "pyarrow take", "pyarrow take, on lists"
HUGGING_FACE, FILLING = "Hugging Face datasets", "only filling with zeros"
TARGETS = {PYARROW: 1, HUGGING_FACE: 2, "FFCV": 2}
SLOW_PEER_SECONDS = 0.25
FILLED_BYTES = 32 * 2**20
"""For each CPU. Batches that are read ahead do not fit its cache either."""
APPENDED_RECORDS = 100_000
FEW_RECORDS, MANY_RECORDS = 10_000, 10_000_000


def run() -> Iterator[Row]:
    by_peer = defaultdict(list)
    with Outside(FFCV, "benchmarks.peers.ffcv_arrays") as ffcv:
        for name in workloads.NAMES:
            reads = wanted(f"{name}, first shuffled epoch")
            writes = wanted(f"{name}, append extend")
            if not (reads or writes):
                continue
            workload = workloads.make(name)
            with scratch() as folder:
                for row in _reading(workload, ffcv, folder) if reads else ():
                    by_peer[row.peer].append(row)
                    yield row
            if writes:
                yield _appending(workload, ffcv)
                yield _extending(workload)
        if ffcv and by_peer:
            VERSIONS["FFCV"] = ffcv.call("version")
    for peer in TARGETS:
        if rows := by_peer[peer]:
            case = f"Arrow, first shuffled epoch, mean of {len(rows)} workloads"
            yield geometric_mean(case, rows, target=2)
    if wanted(case := "private memory for each record, with no batches in flight"):
        yield Row(case, _memory_growth(), BOUND, 0.5, "bytes", target=1, smaller_is_better=True)


def _reading(workload: Workload, ffcv: Outside, folder: Path) -> Iterator[Row]:
    name, size = workload.name, workload.record_bytes
    # Both are written afresh, as a file that has been read back from disk is slower to map.
    path, their_file = folder / "ours.arrow", folder / "theirs.arrow"
    workload.write(path)
    arrow_tables.write(their_file, [workload])
    os.sync()
    table = arrow_tables.read([their_file])
    hugging_face = arrow_tables.HuggingFace(table)
    peers = {
        PYARROW: functools.partial(_newly_mapped, arrow_tables.TakenAsBytes, their_file),
        PYARROW_LISTS: functools.partial(_newly_mapped, arrow_tables.Taken, their_file),
        HUGGING_FACE: lambda: fastest(
            arrow_tables.epoch(hugging_face, n, seconds=SLOW_PEER_SECONDS) for n in THREADS
        ),
    }
    if not workload.is_ragged:
        peers["np.take"] = functools.partial(_newly_mapped, arrow_tables.Memmap, their_file)
    if ffcv:
        beton = prepared(f"ffcv/{name}.beton", lambda to: ffcv.call("write", name, to, CPUS))
        warm(beton)
        peers["FFCV"] = lambda: fastest(Timed(*ffcv.call("epoch", beton, n)) for n in THREADS)

    _check(path, workload, [arrow_tables.TakenAsBytes(table), hugging_face])
    file_size = path.stat().st_size / len(workload)
    ours = {"ours": jobs.new_epoch(path)}
    if workload.is_ragged:
        ours["padded"] = jobs.new_epoch(path, pad=True)
        peers[FILLING] = _filling(path)
    rates = race(ours | peers, rounds=5)
    rates[PYARROW] = max(rates[PYARROW], rates[PYARROW_LISTS])

    for peer in peers:
        is_padded = peer in ("FFCV", FILLING) and workload.is_ragged
        case = f"{name}, first shuffled epoch{', padded' * is_padded}"
        rate = rates["padded" if is_padded else "ours"]
        yield Row(case, rate, peer, rates[peer], target=TARGETS.get(peer), bytes_each=size)
    case, bound = f"{name}, file size against the values plus 5%", 1.05 * size
    yield Row(case, file_size, BOUND, bound, "bytes/record", target=1, smaller_is_better=True)


def _filling(path: Path) -> Contender:
    """The limit for padding: all CPUs write as many bytes, and read none."""
    ds = rb.open(path)
    batches = rb.Loader(ds, BATCH, shuffle=True, pad=True)
    size = sum(column.nbytes for batch in batches for column in batch.values())
    targets = [np.ones(FILLED_BYTES, np.uint8) for _ in range(CPUS)]

    def fill(target: Any) -> None:
        for _ in range(round(size / FILLED_BYTES / CPUS)):
            ctypes.memset(target.ctypes.data, 0, FILLED_BYTES)

    def run() -> int:
        with ThreadPoolExecutor(CPUS) as pool:
            list(pool.map(fill, targets))
        return len(ds)

    return run


def _check(path: Path, workload: Workload, readers: list[Any]) -> None:
    ds = rb.open(path)
    jobs.check_epoch(ds, workload)
    some = np.random.default_rng(0).integers(len(ds), size=BATCH)
    for reader in readers:
        jobs.check_same([ds[some]], [reader[some]], workload.columns)


def _newly_mapped(reader: Callable[[Any], Any], path: Path) -> Timed:
    return fastest(arrow_tables.epoch(reader(arrow_tables.read([path])), n) for n in THREADS)


def _appending(workload: Workload, ffcv: Outside) -> Row:
    records = list(workload.records(scaled(APPENDED_RECORDS)))
    ours = race({"ours": jobs.appending(records, workload.fields, ".arrow")}, rounds=2)["ours"]
    theirs = []
    for workers in THREADS if ffcv else ():
        with scratch() as folder:
            done = Timed(*ffcv.call("write", workload.name, folder / "x", workers, len(records)))
        theirs.append(done.work / done.seconds)
    return Row(f"{workload.name}, append", ours, "FFCV", max(theirs, default=None), target=3)


def _extending(workload: Workload) -> Row:
    rates = race(
        {"ours": jobs.writing(workload.write, ".arrow"), "disk": jobs.plain_write(workload)}, 2
    )
    case = f"{workload.name}, extend"
    return Row(case, rates["ours"], "plain file write", rates["disk"], target=0.5)


def _memory_growth() -> float:
    def write(path: Path, count: int) -> Path:
        rng = np.random.default_rng(0)
        lengths = rng.integers(8, size=count)
        tokens = workloads.Varying(rng.integers(100, size=lengths.sum(), dtype="i4"), lengths)
        Workload("many", {"id": np.arange(count), "tokens": tokens}).write(path)
        return path

    with scratch() as folder:
        few = write(folder / "few.arrow", scaled(FEW_RECORDS))
        many = write(folder / "many.arrow", scaled(MANY_RECORDS))
        return jobs.private_bytes_per_record(few, many, loader=False)
