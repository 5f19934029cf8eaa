"""Batching by size reads the `tokens` workload from one TFRecord file, beside tf.data's
`bucket_by_sequence_length` with 32 buckets. The cost of ranks, mixing and resume is measured
against the plain shuffled rate on the same file. Mixing quality is the mean number of classes in a
batch of 256, from 100 classes stored one after another; the files of those rows are only modelled,
as the order depends on nothing but their sizes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import ragbag as rb
from benchmarks import workloads
from benchmarks.harness import BOUND, CPUS, Row, Timed, prepared, race, scaled, wanted, warm
from benchmarks.peers import tensorflow_records as peer
from benchmarks.workloads import BATCH, Varying, Workload
from ragbag.batch.columns import split_batch
from ragbag.source import Placement, Request, Source

TITLE = "Training"

TOKENS, ROW, BUCKETS = 8192, 2048, 32
BUDGET, PACK = rb.Budget("tokens", TOKENS), rb.Pack("tokens", ROW, TOKENS // ROW)
LEAST_SHARE_OF_PLAIN = 0.85
CLASSES, SORTED_RECORDS, SORTED_BYTES, SHARDS = 100, 10**7, 64 * 2**30, 1000


def run() -> Iterator[Row]:
    workload = workloads.make("tokens")
    path = prepared("training-tokens.tfrecord", workload.write)
    warm(path)
    yield from _by_size(workload, path)
    yield from _overheads(rb.open(path))
    yield from _resuming()
    yield from _mixing_quality()


def _counting(batches: Iterable[Any], count: int) -> Any:
    return lambda: sum(1 for _ in batches) and count


def _bucketed(path: Path) -> Any:
    """Parsed in batches and then taken apart, which beats parsing one record at a time."""
    feature = {"tokens": tf.io.RaggedFeature(tf.int64)}
    parsed = peer.pipeline(
        [path], lambda batch: tf.io.parse_example(batch, feature)["tokens"], ROW, shuffle=True
    )
    tops = np.unique(np.geomspace(16, ROW, BUCKETS).round().astype(int))
    records = parsed.unbatch().map(tf.identity)  # the map makes each ragged row a plain tensor
    batches = records.bucket_by_sequence_length(
        lambda tokens: tf.shape(tokens)[0], (tops[:-1] + 1).tolist(), (TOKENS // tops).tolist()
    )
    return batches.prefetch(CPUS * peer.PREFETCH_BATCHES)


def _by_size(workload: Workload, path: Path) -> Iterator[Row]:
    ds, count = rb.open(path), len(workload)
    loaders = {
        name: rb.Loader(ds, size, shuffle=True, pad=True)
        for name, size in (("token budget", BUDGET), ("packing", PACK))
        if wanted(name)
    }
    if not loaders:
        return
    bucketed, real = _bucketed(path), workload.columns["tokens"].values
    total = bucketed.reduce(np.int64(0), lambda so_far, batch: so_far + tf.reduce_sum(batch))
    assert total == real.sum()
    rates = race({name: _counting(loader, count) for name, loader in loaders.items()}, rounds=5)
    # Counted inside TensorFlow, which spares it the cost of handing each batch to Python.
    rates |= race({"tf": lambda: int(bucketed.reduce(0, lambda n, _: n + 1)) and count}, rounds=2)
    for name, loader in loaders.items():
        yield Row(name, rates[name], "tf.data", rates["tf"], target=5, headline=name != "packing")
        sums, cells = np.sum([(b["tokens"].sum(), b["tokens"].size) for b in loader], axis=0)
        assert sums == real.sum()
        waste, most = 100 * (1 - len(real) / cells), 2 if name == "packing" else 5
        yield Row(f"{name}, padding", waste, BOUND, most, "%", target=1, smaller_is_better=True)


def _overheads(ds: rb.Dataset) -> Iterator[Row]:
    count, half = len(ds), len(ds) // 2

    def loader(data: rb.Dataset = ds, **options: Any) -> rb.Loader:
        return rb.Loader(data, BATCH, **{"shuffle": True} | options)

    plain, saving = loader(), loader()
    next(iter(saving))
    state = saving.state_dict()
    shard = loader(rank=1, world_size=4)

    def resume() -> int:
        resumed = loader()
        resumed.load_state_dict(state)
        return _counting(resumed, count - BATCH)()

    parts = [ds.select(range(half)), ds.select(range(half, count))]
    contenders = {
        "one rank of 4": lambda: sum(_counting(shard, count / 4)() for _ in range(4)),
        "mixing": _counting(loader(rb.mix(parts, [0.5, 0.5], size=count)), count),
        "resumed": resume,
        "window shuffle": _counting(loader(shuffle="window"), count),
    }
    contenders = {name: each for name, each in contenders.items() if wanted(name)}
    if contenders:
        rates = race({"plain": _counting(plain, count), **contenders}, rounds=7)
        for name in contenders:
            yield Row(name, rates[name], "plain", rates["plain"], target=LEAST_SHARE_OF_PLAIN)


def _resuming() -> Iterator[Row]:
    count = scaled(10**7)

    def write(path: Path) -> None:
        lengths = workloads.lognormal_lengths(np.random.default_rng(0), count, 1, 64, median=8)
        Workload("short", {"tokens": Varying(np.ones(lengths.sum(), "u1"), lengths)}).write(path)

    for name, size in (("batches of 256", BATCH), ("budget", BUDGET), ("packing", PACK)):
        if not wanted(case := f"open and resume at 90% of {count:,} records, {name}"):
            continue
        path = prepared("training-short.arrow", write)
        loader = rb.Loader(rb.open(path), size, shuffle=True)
        for _ in itertools.islice(loader, len(loader) * 9 // 10):
            pass

        def resume(path: Path = path, size: Any = size, state: Any = loader.state_dict()) -> Timed:  # noqa: B008
            start = time.perf_counter()
            resumed = rb.Loader(rb.open(path), size, shuffle=True)
            resumed.load_state_dict(state)
            next(iter(resumed))
            return Timed(1, time.perf_counter() - start)

        seconds = 1 / race({case: resume}, rounds=2)[case]
        yield Row(case, seconds, BOUND, 1, "s", target=1, smaller_is_better=True)


class _SortedClasses(Source):
    """Labels alone, which claim to lie in files of a given size."""

    schema = {"label": rb.Tensor("int64")}  # noqa: RUF012

    def __init__(self, room: int | None) -> None:
        self._room = room

    def __len__(self) -> int:
        return SORTED_RECORDS

    def read(self, request: Request) -> list[dict[str, Any]]:
        return split_batch({"label": request.indices * CLASSES // len(self)}, request.bounds)

    def fingerprint(self) -> str:
        return "sorted classes"

    def placement(self) -> Placement:
        starts = np.arange(SHARDS + 1) * len(self) // SHARDS
        return Placement(starts, np.full(SHARDS, SORTED_BYTES // SHARDS), self._room)


def _mixing_quality() -> Iterator[Row]:
    def classes(room: int | None, shuffle: Any) -> float:
        loader = rb.Loader(rb.Dataset(_SortedClasses(room)), BATCH, shuffle=shuffle)
        return float(np.mean([len(set(b["label"])) for b in itertools.islice(loader, 0, None, 50)]))

    for name, room in (("local files", None), ("1,000 remote files", SORTED_BYTES // 5)):
        if wanted(case := f"window shuffle of 64 GiB sorted by class, {name}"):
            ours, best = classes(room, "window"), classes(None, True)
            yield Row(case, ours, "global shuffle", best, "classes")
