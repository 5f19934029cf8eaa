"""Shuffled epochs from each library's own file. ragbag has its default settings and checks its
checksums; no peer has any. Varying fields come as Ragged unless a row says padded. FFCV runs with
one worker and with one for each CPU, and the faster counts; it gives varying fields as bytes with
uncleared tails, and its first epoch includes compiling its pipeline, which it does in every
process. pyarrow, Hugging Face datasets and `np.take` read a mapped file of one chunk, on one
thread."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ragbag as rb
from benchmarks import jobs, workloads
from benchmarks.harness import (
    BOUND,
    CPUS,
    FFCV,
    Contender,
    Outside,
    Row,
    Timed,
    drain,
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

HUGGING_FACE = "Hugging Face datasets"
TARGETS = {"FFCV": 2, "pyarrow take": 1, HUGGING_FACE: 10, "np.take": 1}
MEAN_TARGETS = {"FFCV": 4, "pyarrow take": 2, HUGGING_FACE: 10}
FFCV_WORKERS = sorted({1, CPUS})
SLOW_PEER_SECONDS = 0.5
APPENDED_RECORDS = 100_000
FEW_RECORDS, MANY_RECORDS = 10_000, 10_000_000


def run() -> Iterator[Row]:
    by_peer = defaultdict(list)
    with Outside(FFCV, "benchmarks.peers.ffcv_arrays") as ffcv:
        for name in workloads.NAMES:
            reads, appends, extends = (
                wanted(f"{name}, {job}") for job in ("shuffled", "append", "extend")
            )
            if not (reads or appends or extends):
                continue
            workload = workloads.make(name)
            for row in _reading(workload, ffcv) if reads else ():
                by_peer[row.peer] += [row] if row.case == f"{name}, shuffled" else []
                yield row
            if appends:
                yield _appending(workload, ffcv)
            if extends:
                yield _extending(workload)
        if ffcv and by_peer:
            VERSIONS["FFCV"] = ffcv.call("version")
    for peer, target in MEAN_TARGETS.items():
        if len(by_peer[peer]) == len(workloads.NAMES):
            yield geometric_mean("shuffled, geometric mean", by_peer[peer], target)
    if wanted("many records: opening, private memory"):
        yield from _many_records()


def _reading(workload: Workload, ffcv: Outside) -> Iterator[Row]:
    name, size = workload.name, workload.record_bytes
    their_file = prepared(f"pyarrow/{name}.arrow", lambda to: arrow_tables.write(to, [workload]))
    warm(their_file)
    table = arrow_tables.read([their_file])
    readers = {"pyarrow take": arrow_tables.Taken(table)}
    readers[HUGGING_FACE] = arrow_tables.hugging_face(table)
    if not workload.is_ragged:
        readers["np.take"] = arrow_tables.Memmap(table)
    peers = {peer: _shuffling(reader) for peer, reader in readers.items()}
    ffcv_epochs = {}
    if ffcv:
        beton = prepared(f"ffcv/{name}.beton", lambda to: ffcv.call("write", name, to, CPUS))
        warm(beton)
        ffcv_epochs = {f"FFCV {n}": ffcv.contender("epoch", beton, n) for n in FFCV_WORKERS}

    with scratch() as folder:
        path = folder / f"{name}.arrow"
        workload.write(path)
        os.sync()
        ds, file_size = rb.open(path), path.stat().st_size / len(workload)
        jobs.check_epoch(ds, workload)
        some = np.random.default_rng(0).integers(len(ds), size=BATCH)
        jobs.check_same([ds[some]], [readers["pyarrow take"][some]], workload.columns)
        first = race(ffcv_epochs, rounds=1) | race({"ours": jobs.first_epoch(path)})
        ours = {"ours": jobs.epoch(ds, shuffle=True)}
        if workload.is_ragged:
            ours["padded"] = jobs.epoch(ds, shuffle=True, pad=True)
        rates = race(ours | ffcv_epochs | peers)

    for found in (first, rates):
        found["FFCV"] = max((found[key] for key in ffcv_epochs), default=None)
    case = f"{name}, shuffled"
    for peer in ("FFCV", *peers):
        yield Row(case, rates["ours"], peer, rates[peer], target=TARGETS[peer], bytes_each=size)
    if workload.is_ragged:
        yield Row(f"{case}, padded", rates["padded"], "FFCV", rates["FFCV"], bytes_each=size)
    yield Row(f"{case}, first epoch", first["ours"], "FFCV", first["FFCV"], bytes_each=size)
    case, bound = f"{name}, file size against the values plus 5%", 1.05 * size
    yield Row(case, file_size, BOUND, bound, "bytes/record", target=1, smaller_is_better=True)


def _shuffling(reader: object) -> Contender:
    """The shuffle itself is not timed."""
    return lambda: drain(
        arrow_tables.shuffled(reader, BATCH), BATCH, len(reader), SLOW_PEER_SECONDS
    )


def _appending(workload: Workload, ffcv: Outside) -> Row:
    records = list(workload.records(scaled(APPENDED_RECORDS)))
    ours = race({"ours": jobs.appending(records, workload.fields, ".arrow")}, rounds=2)["ours"]
    theirs = []
    for workers in FFCV_WORKERS if ffcv else ():
        with scratch() as folder:
            done = Timed(*ffcv.call("write", workload.name, folder / "x", workers, len(records)))
        theirs.append(done.work / done.seconds)
    return Row(f"{workload.name}, append", ours, "FFCV", max(theirs, default=None), target=3)


def _extending(workload: Workload) -> Row:
    rates = race(
        {"ours": jobs.writing(workload.write, ".arrow"), "disk": jobs.plain_write(workload)}
    )
    case = f"{workload.name}, extend"
    return Row(case, rates["ours"], "plain file write", rates["disk"], target=0.5)


def _many_records() -> Iterator[Row]:
    def write(path: Path, count: int) -> Path:
        rng = np.random.default_rng(0)
        lengths = rng.integers(8, size=count)
        tokens = workloads.Varying(rng.integers(100, size=lengths.sum(), dtype="i4"), lengths)
        Workload("many", {"id": np.arange(count), "tokens": tokens}).write(path)
        return path

    def opening(path: Path) -> Contender:
        return lambda: len(rb.open(path)) and 1

    with scratch() as folder:
        few = write(folder / "few.arrow", scaled(FEW_RECORDS))
        many = write(folder / "many.arrow", scaled(MANY_RECORDS))
        opens = race({"few": opening(few), "many": opening(many)}, rounds=10)
        growth = jobs.private_bytes_per_record(few, many, loader=False)

    case, peer = f"opening {scaled(MANY_RECORDS):,} records", f"ragbag, {scaled(FEW_RECORDS):,}"
    times = {name: 1000 / rate for name, rate in opens.items()}
    yield Row(case, times["many"], peer, times["few"], "ms", target=0.5, smaller_is_better=True)
    case = "private memory for each record, with no batches in flight"
    yield Row(case, growth, BOUND, 0.5, "bytes", target=1, smaller_is_better=True)
