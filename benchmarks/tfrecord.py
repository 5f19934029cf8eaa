"""Both sides read the same files, which TensorFlow wrote, check both CRCs of every record, and are
first shown to deliver the same values. ragbag's time includes opening the file, whose index is in
the cache unless the row says otherwise. It shuffles globally, and tf.data within a buffer of 10,000
records. A Ragged row stands beside the faster of tf.data's ragged and padded pipelines. Indexing
includes inferring the schema. ragbag's writes include an fsync, and TensorFlow's do not."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import ragbag as rb
from benchmarks import jobs, workloads
from benchmarks.harness import (
    BOUND,
    Row,
    Timed,
    geometric_mean,
    prepared,
    race,
    scaled,
    wanted,
    warm,
)
from benchmarks.peers import tensorflow_records as peer
from benchmarks.workloads import BATCH, Workload

TITLE = "TFRecord"

RAW_FIELDS = {"protein": ["tokens"]}
APPENDED_RECORDS = 20_000


def run() -> Iterator[Row]:
    shuffled = []
    for name in workloads.NAMES:
        if not any(
            wanted(f"{name}, {job}") for job in ("shuffled", "indexing", "append", "extend")
        ):
            continue
        workload = workloads.make(name, scalars=True)
        for row in (*_reading(workload), *_indexing(workload), *_writing(workload)):
            shuffled += [row] if row.case == f"{name}, shuffled" else []
            yield row
    if len(shuffled) == len(workloads.NAMES):
        yield geometric_mean("TFRecord, shuffled epoch, mean of 5 workloads", shuffled, target=15)
    if wanted(case := "private memory for each record"):
        workload = workloads.make("protein")
        growth = jobs.private_bytes_per_record(_file(workload, tenth=True), _file(workload))
        yield Row(case, growth, BOUND, 24, "bytes", target=1, smaller_is_better=True)


def _kinds(workload: Workload) -> dict[str, str]:
    return peer.kinds_of(workload, RAW_FIELDS.get(workload.name, ()))


def _file(workload: Workload, *, tenth: bool = False) -> Path:
    records = workload.records(len(workload) // 10 if tenth else None)
    name = f"tfrecord/{workload.name}{'-tenth' * tenth}.tfrecord"
    path = prepared(name, lambda path: peer.write(path, records, _kinds(workload)))
    warm(path)
    return path


def _reading(workload: Workload) -> Iterator[Row]:
    if not wanted(case := f"{workload.name}, shuffled"):
        return
    path, size = _file(workload), workload.record_bytes
    ds = rb.open(path, fields=workload.fields)
    jobs.check_epoch(ds, workload)
    pads = (False, True) if workload.is_ragged else (False,)
    parsers = {pad: peer.parser(workload, _kinds(workload), padded=pad) for pad in pads}
    for pad, parse in parsers.items():
        theirs = peer.pipeline([path], parse, size, shuffle=False)
        jobs.check_same(rb.Loader(ds, BATCH, pad=pad), theirs, workload.columns)

    contenders = {"first": jobs.first_epoch(path, fields=workload.fields)}
    for pad, parse in parsers.items():
        contenders[f"ours {pad}"] = jobs.new_epoch(path, {"fields": workload.fields}, pad=pad)
        batches = peer.pipeline([path], parse, size, shuffle=True)
        contenders[f"theirs {pad}"] = peer.epoch(batches, len(workload))
    rates = race(contenders)
    best = max(rates[f"theirs {pad}"] for pad in pads)
    yield Row(case, rates["ours False"], "tf.data", best, target=5, bytes_each=size)
    yield Row(f"{case}, with indexing", rates["first"], "tf.data", best, bytes_each=size)
    if workload.is_ragged:
        ours, theirs = rates["ours True"], rates["theirs True"]
        yield Row(f"{case}, padded", ours, "tf.data", theirs, target=5, bytes_each=size)


def _indexing(workload: Workload) -> Iterator[Row]:
    if not wanted(case := f"{workload.name}, indexing"):
        return
    path = _file(workload)

    def index() -> Timed:
        with jobs.empty_cache():
            start = time.perf_counter()
            assert len(rb.open(path)) == len(workload)
            return Timed(path.stat().st_size / 1e9, time.perf_counter() - start)

    yield Row(case, race({"ours": index})["ours"], BOUND, 1, "GB/s", target=1)


def _writing(workload: Workload) -> Iterator[Row]:
    cases = {job: f"{workload.name}, {job}" for job in ("append", "extend")}
    if not any(map(wanted, cases.values())):
        return
    # Both writers store int64 as a native list here, as that is what ragbag does.
    records, kinds = list(workload.records(scaled(APPENDED_RECORDS))), peer.kinds_of(workload)
    contenders = {
        "theirs": jobs.writing(lambda path: peer.write(path, records, kinds)),
        "append": jobs.appending(records, workload.fields, ".tfrecord"),
        "extend": jobs.writing(workload.write, ".tfrecord"),
        "disk": jobs.plain_write(workload, sync=True),
    }
    rates = race(contenders, rounds=2)
    yield Row(cases["append"], rates["append"], "TensorFlow", rates["theirs"], target=2)
    is_disk_bound = rates["disk"] < 10 * rates["theirs"]
    target = None if is_disk_bound else 10
    yield Row(cases["extend"], rates["extend"], "TensorFlow", rates["theirs"], target=target)
    if is_disk_bound:
        case = f"{cases['extend']}, where the disk allows less than 10x"
        yield Row(case, rates["extend"], "plain write and fsync", rates["disk"], target=1)
