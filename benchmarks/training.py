"""Batching by size reads the `tokens` workload from one TFRecord file, beside tf.data's
`bucket_by_sequence_length` with 32 buckets, and beside its plain padded batches of 256.
The cost of ranks, mixing and resume is measured
against the plain shuffled rate on the same file. Mixing quality is the mean number of classes in a
batch of 256, from 100 classes stored one after another; the files of those rows are only modelled,
as the order depends on nothing but their sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import ragbag as rb
from benchmarks import workloads
from benchmarks.harness import BOUND, CPUS, Row, prepared, race, scaled, wanted, warm
from benchmarks.peers import tensorflow_records as peer
from benchmarks.workloads import BATCH, Varying, Workload
from ragbag.source import Facts, Origin, Placement, Request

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
    yield from _overheads(path)
    yield from _resuming()
    yield from _mixing_quality()


def _counting(batches: Iterable[Any], count: int) -> Any:
    return lambda: sum(1 for _ in batches) and count


def _tf_data(path: Path, record_bytes: float, token_bytes: float) -> dict[str, Any]:
    """Buckets go by serialized size, so that parsing is by the batch: the fastest way found."""
    feature = {"tokens": tf.io.RaggedFeature(tf.int64)}

    def parse(batch: Any) -> Any:
        return tf.io.parse_example(batch, feature)["tokens"].to_tensor()

    tops = np.unique(np.geomspace(16, ROW, BUCKETS).round().astype(int))
    records = tf.data.TFRecordDataset(str(path), buffer_size=8 * 2**20)
    buckets = records.shuffle(peer.SHUFFLE_RECORDS).bucket_by_sequence_length(
        tf.strings.length,
        (tops[:-1] * token_bytes).astype(int).tolist(),
        (TOKENS // tops).tolist(),
        no_padding=True,
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    bucketed = buckets.map(parse, CPUS, deterministic=False).prefetch(peer.PREFETCH_BATCHES)
    return {
        "tf.data, buckets": bucketed.with_options(options),
        "tf.data, no buckets": peer.pipeline([path], parse, record_bytes, shuffle=True),
    }


def _by_size(workload: Workload, path: Path) -> Iterator[Row]:
    ds, count = rb.open(path), len(workload)
    loaders = {
        name: rb.Loader(ds, size, shuffle=True, pad=True)
        for name, size in (("token budget", BUDGET), ("packing", PACK))
        if wanted(name)
    }
    if not loaders:
        return
    real = workload.columns["tokens"].values
    theirs = _tf_data(path, workload.record_bytes, path.stat().st_size / len(real))

    def add_up(batches: Any) -> int:
        """Inside TensorFlow, which spares it the cost of handing each batch to Python."""
        assert batches.reduce(np.int64(0), lambda total, x: total + tf.reduce_sum(x)) == expected
        return count

    expected = real.sum()
    rates = race({name: _counting(loader, count) for name, loader in loaders.items()}, rounds=5)
    rates |= race({name: partial(add_up, batches) for name, batches in theirs.items()}, rounds=2)
    for name, loader in loaders.items():
        for other, target in zip(theirs, (5, None), strict=True):
            yield Row(name, rates[name], other, rates[other], target=target)
        sums, cells = np.sum([(b["tokens"].sum(), b["tokens"].size) for b in loader], axis=0)
        assert sums == expected
        waste, most = 100 * (1 - len(real) / cells), 2 if name == "packing" else 5
        yield Row(f"{name}, padding", waste, BOUND, most, "%", target=1, smaller_is_better=True)


def _overheads(path: Path) -> Iterator[Row]:
    ds = rb.open(path)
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

    # Two views of one open dataset would be read together, and so would cost less than two files.
    parts = [ds.select(range(half)), rb.open(path).select(range(half, count))]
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
            yield Row(
                name,
                rates[name],
                "ragbag, plain shuffle",
                rates["plain"],
                target=LEAST_SHARE_OF_PLAIN,
            )


def _resuming() -> Iterator[Row]:
    count = scaled(10**7)

    def write(path: Path) -> None:
        lengths = workloads.lognormal_lengths(np.random.default_rng(0), count, 1, 64, median=8)
        Workload("short", {"tokens": Varying(np.ones(lengths.sum(), "u1"), lengths)}).write(path)

    def resume(path: Path, size: Any, state: dict[str, Any]) -> int:
        resumed = rb.Loader(rb.open(path), size, shuffle=True)
        resumed.load_state_dict(state)
        next(iter(resumed))
        return 1

    for name, size in (("batches of 256", BATCH), ("budget", BUDGET), ("packing", PACK)):
        if not wanted(case := f"open and resume at 90% of {count:,} records, {name}"):
            continue
        path = prepared("training-short.arrow", write)
        loader = rb.Loader(rb.open(path), size, shuffle=True)
        for _ in itertools.islice(loader, len(loader) * 9 // 10):
            pass

        seconds = 1 / race({case: partial(resume, path, size, loader.state_dict())}, rounds=2)[case]
        yield Row(case, seconds, BOUND, 1, "s", target=1, smaller_is_better=True)


class _SortedClasses(Origin):
    """Labels alone, which claim to lie in files of a given size."""

    schema = {"label": rb.Tensor("int64")}  # noqa: RUF012

    def __init__(self, room: int | None) -> None:
        self._room = room

    def __len__(self) -> int:
        return SORTED_RECORDS

    def read(self, request: Request) -> list[dict[str, Any]]:
        return request.split_and_pad({"label": request.indices * CLASSES // len(self)})

    @property
    def facts(self) -> Facts:
        return Facts(lambda: "sorted classes", self.placement)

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
