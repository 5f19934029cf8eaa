"""DALI, SPDL and wids on tar shards. This runs in their interpreter, through `harness.Outside`."""

from __future__ import annotations

import functools
import mmap
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import spdl.io
import wids
from nvidia.dali import fn, pipeline_def

from benchmarks.harness import Timed, drain, prepared


def _shards(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).iterdir()))


def _dali_records(folder: str, suffix: str) -> Any:
    def index(shard: str) -> str:
        tool = Path(sys.executable).with_name("wds2idx")
        name = f"{Path(folder).name}-dali/{Path(shard).stem}.idx"
        return str(
            prepared(
                name,
                lambda to: subprocess.run([tool, shard, to], check=True, stdout=subprocess.DEVNULL),
            )
        )

    shards = _shards(folder)
    indexes = list(map(index, shards))
    return fn.readers.webdataset(
        paths=shards, index_paths=indexes, ext=[suffix, "cls"], random_shuffle=True
    )


def _dali_epoch(graph: Any, count: int, batch: int, threads: int) -> Timed:
    """The first batch fills the shuffle buffer, and is not timed."""
    pipeline = pipeline_def(graph)(batch_size=batch, num_threads=threads, device_id=None)
    pipeline.build()
    pipeline.run()
    return drain((pipeline.run() for _ in range(0, count, batch)), batch, count)


def dali_bytes(folder: str, suffix: str, count: int, batch: int, threads: int) -> Timed:
    return _dali_epoch(lambda: tuple(_dali_records(folder, suffix)), count, batch, threads)


def dali_crops(folder: str, count: int, batch: int, side: int, threads: int) -> Timed:
    def graph() -> Any:
        jpegs, labels = _dali_records(folder, "jpg")
        crops = fn.decoders.image_random_crop(jpegs, device="cpu", use_fast_idct=True)
        width = fn.random.uniform(values=[-side, side])  # a negative width flips
        return fn.resize(crops, resize_x=width, resize_y=side, antialias=False), labels

    return _dali_epoch(graph, count, batch, threads)


def spdl_bytes(folder: str, threads: int) -> Timed:
    """The better of one thread and several, over mapped files."""

    def read(mapped: mmap.mmap) -> int:
        members = spdl.io.iter_tarfile(memoryview(mapped))
        return sum(name.endswith(".cls") for name, view in members if bytes(view))

    def epoch(count: int) -> Timed:
        with ThreadPoolExecutor(count) as pool:
            start = time.perf_counter()
            return Timed(sum(pool.map(read, _mapped(folder))), time.perf_counter() - start)

    return min(map(epoch, (1, threads)), key=lambda timed: timed.seconds)


@functools.cache
def _mapped(folder: str) -> list[mmap.mmap]:
    def map_file(shard: str) -> mmap.mmap:
        with Path(shard).open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    return list(map(map_file, _shards(folder)))


@functools.cache
def _wids_dataset(folder: str) -> Any:
    shards = [
        {"url": shard, "nsamples": wids.wids.compute_num_samples(shard)}
        for shard in _shards(folder)
    ]
    return wids.ShardListDataset(shards, localname=str, transformations=[], lru_size=16)


def wids_bytes(folder: str, batch: int) -> Timed:
    dataset = _wids_dataset(folder)
    order = random.sample(range(len(dataset)), len(dataset))
    batches = (
        [dataset[index][".jpg"].getvalue() for index in order[start : start + batch]]
        for start in range(0, len(order), batch)
    )
    return drain(batches, batch, len(order))
