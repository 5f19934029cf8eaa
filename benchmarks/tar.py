"""Shuffled epochs of WebDataset shards, in batches of 256 texts of 3 kB or 64 photographs as JPEG,
each with a class. All have a thread or a worker for each CPU, or none if that is faster. The first
epoch runs from `rb.open` with an empty cache, so it includes the indexing. Values are delivered as
bytes unless a row says decoded. webdataset shuffles in a buffer of 500 and DALI in one of 1,024,
with its index built beforehand; SPDL reads in order, and DALI makes no Python objects. Decoded
pictures get a random crop to 224 x 224 and a flip, which DALI makes with its fast DCT and no
antialiasing."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import webdataset
from torch.utils.data import DataLoader

import ragbag as rb
from benchmarks import jobs, photographs
from benchmarks.harness import (
    CPUS,
    MEDIA,
    Contender,
    Outside,
    Row,
    Timed,
    drain,
    prepared,
    race,
    scaled,
    wanted,
    warm,
)

TITLE = "WebDataset tar"

SHARDS, TEXTS, TEXT_BYTES, TEXT_BATCH = 8, 100_000, 3000, 256
JPEGS, DISTINCT_JPEGS = 4096, 256
SECONDS_FOR_WEBDATASET = 2


def run() -> Iterator[Row]:
    with Outside(MEDIA, "benchmarks.peers.tar_readers") as peers:
        if wanted(case := "tar of 3 kB texts"):
            yield from _texts(case, peers)
        if wanted(case := "tar of JPEGs"):
            yield from _jpegs(case, peers)


def _texts(case: str, peers: Outside) -> Iterator[Row]:
    count, rng = scaled(TEXTS), np.random.default_rng(0)
    sizes = rng.integers(TEXT_BYTES // 2, TEXT_BYTES * 3 // 2, 1024)
    texts = [rng.integers(ord("a"), ord("z"), size, np.uint8).tobytes() for size in sizes]
    folder = prepared("texts-tar", functools.partial(_write, "txt", texts, count))
    warm(folder)
    fields = {"__key__": None, "txt": rb.Bytes(), "cls": None}
    rates = race(
        {
            "first": jobs.first_epoch(folder, fields=fields),
            "later": _epochs(folder, fields, TEXT_BATCH),
            "no workers": functools.partial(_webdataset_epoch, folder, count, 0),
            "workers": functools.partial(_webdataset_epoch, folder, count, CPUS),
            "DALI": peers.contender("dali_bytes", folder, "txt", count, TEXT_BATCH, CPUS),
            "SPDL": peers.contender("spdl_bytes", folder, CPUS),
        }
    )
    best = max(rates["no workers"], rates["workers"])
    yield Row(
        f"{case}, first shuffled epoch",
        rates["first"],
        "webdataset",
        best,
        target=20,
        headline=True,
    )
    for peer in ("DALI", "SPDL"):
        yield Row(f"{case}, later epochs", rates["later"], peer, rates[peer], target=2)


def _jpegs(case: str, peers: Outside) -> Iterator[Row]:
    count, batch, side = scaled(JPEGS), photographs.BATCH, photographs.SIDE
    save = functools.partial(photographs.save, count=min(count, DISTINCT_JPEGS))
    jpegs = [jpeg for jpeg, _ in photographs.load(prepared("photographs", save))]
    folder = prepared("photographs-tar", functools.partial(_write, "jpg", jpegs, count))
    warm(folder)
    cropped = rb.Image(side, crop="random", flip=True)
    rates = race(
        {
            "bytes": _epochs(folder, {"__key__": None, "jpg": rb.Bytes(), "cls": None}, batch),
            "wids": peers.contender("wids_bytes", folder, batch),
            "decoded": _epochs(folder, {"jpg": cropped, "cls": None}, batch),
            "DALI": peers.contender("dali_crops", folder, count, batch, side, CPUS),
        }
    )
    yield Row(f"{case}, as bytes", rates["bytes"], "wids", rates["wids"], target=1)
    yield Row(f"{case}, decoded", rates["decoded"], "DALI", rates["DALI"], target=2)


def _write(suffix: str, values: Sequence[bytes], count: int, folder: Path) -> None:
    folder.mkdir()
    for shard, numbers in enumerate(np.array_split(np.arange(count), SHARDS)):
        with webdataset.TarWriter(str(folder / f"shard-{shard:06}.tar")) as tar:
            for n in numbers.tolist():
                tar.write({"__key__": f"{n:09}", suffix: values[n % len(values)], "cls": n % 1000})


def _epochs(folder: Path, fields: dict[str, object], batch: int) -> Contender:
    ds = rb.open(folder, fields)
    return functools.partial(drain, rb.Loader(ds, batch, shuffle=True), batch, len(ds))


def _webdataset_epoch(folder: Path, count: int, workers: int) -> Timed:
    shards = sorted(map(str, folder.iterdir()))
    records = webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(500)
    batches = DataLoader(
        records.to_tuple("txt", "cls").batched(TEXT_BATCH), None, num_workers=workers
    )
    return drain(batches, TEXT_BATCH, count, SECONDS_FOR_WEBDATASET, skip=4)
