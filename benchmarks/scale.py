"""Data past memory and past the cache.

The S3 server is SeaweedFS on loopback, and shares the CPUs with its clients. Each streamed epoch
is shuffled, starts from an empty cache, and includes opening. ragbag's cache is a fifth the size
of the data. LitData is taken at its best: 64 MB chunks, no cache limit, and 0 or 2 workers.
Cold reads start with none of the file in memory. For both readers a thread stands in for a memory
cap, by evicting the file's oldest pages once over half of them are resident.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import ragbag as rb
from benchmarks import s3_server
from benchmarks.harness import BOUND, Outside, Row, Timed, prepared, race, scaled, scratch, wanted
from ragbag.storage.cache_folder import own_folder_in
from ragbag.storage.locks import taking_turns
from ragbag.storage.mapping import map_descriptor
from ragbag.storage.page_advice import libc
from ragbag.storage.remote import file as remote_file

TITLE = "Scale"
LITDATA = "RAGBAG_BENCH_LITDATA"
VERSIONS: dict[str, str] = {}
WIDTH, BATCH, SHARDS = 4096, 256, 60


def run() -> Iterator[Row]:
    if wanted("S3 epoch cache bytes") and s3_server.is_installed():
        yield from _streaming()
    if wanted("cold windowed epoch arrow tfrecord") and hasattr(os, "posix_fadvise"):
        yield from _cold()
    if wanted("open write 2,000 shards workers"):
        yield from _folders()


def _fill(path: object, count: int, **options: Any) -> None:
    rng = np.random.default_rng(0)
    with rb.Writer(path, **options) as writer:
        for first in range(0, count, 4096):
            labels = np.arange(first, min(first + 4096, count))
            writer.extend({"x": rng.random((len(labels), WIDTH // 4), np.float32), "label": labels})


def _epoch(ds: rb.Dataset) -> int:
    return sum(len(batch["label"]) for batch in rb.Loader(ds, BATCH, shuffle="window"))


@contextlib.contextmanager
def _every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _streaming() -> Iterator[Row]:
    import s3fs

    count = scaled(200_000)
    shard_bytes, limit = count * WIDTH // SHARDS, count * WIDTH // 5
    ours, theirs = f"s3://{s3_server.BUCKET}/ours/", f"s3://{s3_server.BUCKET}/theirs"
    with (
        scratch() as folder,
        s3_server.s3_server(folder) as options,
        Outside(LITDATA, "benchmarks.peers.litdata_stream") as litdata,
    ):
        cache, s3 = folder / "cache", s3fs.S3FileSystem(**options)
        _fill(ours, count, shard_size=shard_bytes, storage_options=options)
        if litdata:
            VERSIONS["LitData"] = litdata.call("version")
            chunks = prepared("litdata", lambda path: litdata.call("write", path, count, WIDTH))
            s3.put(f"{chunks}/*", f"{theirs}/", batch_size=4)
        os.sync()

        def stream() -> Timed:
            shutil.rmtree(cache, ignore_errors=True)
            with mock.patch.dict(
                os.environ, RAGBAG_CACHE=str(cache), RAGBAG_CACHE_LIMIT=str(limit)
            ):
                start = time.perf_counter()
                done = _epoch(rb.open(ours, storage_options=options))
                return Timed(done, time.perf_counter() - start)

        def download() -> Timed:
            start = time.perf_counter()
            s3.get(ours, f"{folder}/copy/", recursive=True, batch_size=8)
            seconds = time.perf_counter() - start
            shutil.rmtree(folder / "copy")
            return Timed(count, seconds)

        rates = race({"ragbag": stream, "download": download})
        case = "S3 epoch, 5x the cache"
        yield Row(case, rates["ragbag"], "plain download", rates["download"], target=0.8)
        arguments = theirs, options, folder / "their-cache", BATCH
        peers = race({str(n): litdata.contender("epoch", *arguments, n) for n in (0, 2)}, rounds=1)
        best = max(peers.values()) if litdata else None
        yield Row(case, rates["ragbag"], "LitData", best, target=2)

        sizes = []
        spy = mock.patch.object(remote_file, "download", side_effect=remote_file.download)
        with spy as downloads, _every(0.005, lambda: sizes.append(_bytes_in(cache))):
            stream()
        fetched = sum(call.args[0].info.size for call in downloads.call_args_list) / s3.du(ours)
        bound = {"peer": BOUND, "unit": "x", "target": 1, "smaller_is_better": True}
        yield Row("S3 epoch, bytes fetched / size", fetched, theirs=1.1, **bound)
        yield Row("S3 epoch, peak cache / limit", max(sizes) / limit, theirs=1, **bound)


def _bytes_in(folder: Path) -> int:
    try:
        with taking_turns(own := own_folder_in(folder)):  # or an entry and its claim both count
            return sum(entry.stat().st_size for entry in os.scandir(own))
    except FileNotFoundError:
        return 0


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _memory_cap(path: Path, data: Any) -> Callable[[], None]:
    """Each call evicts the pages that came in first, until half the file is left at most."""

    def enforce() -> None:
        flags = ctypes.create_string_buffer(len(data) // mmap.PAGESIZE + 1)
        libc.mincore(data.ctypes.data, len(data), flags)
        pages = np.frombuffer(flags, np.uint8) & 1
        now = time.monotonic()
        since[(pages == 1) & (since == 0)] = now
        oldest = np.flatnonzero(pages)
        if (excess := len(oldest) - len(pages) // 2) > 0:
            chosen = np.sort(oldest[np.argpartition(since[oldest], excess - 1)[:excess]])
            since[chosen] = 0
            with path.open("rb") as file:
                for run in np.split(chosen, np.flatnonzero(np.diff(chosen) > 1) + 1):
                    start, size = int(run[0]) * mmap.PAGESIZE, len(run) * mmap.PAGESIZE
                    libc.madvise(data.ctypes.data + start, size, mmap.MADV_DONTNEED)
                    os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)

    since = np.zeros(len(data) // mmap.PAGESIZE + 1)
    return enforce


def _cold() -> Iterator[Row]:
    count = scaled(500_000)
    for suffix in ("arrow", "tfrecord"):
        path = prepared(f"cold.{suffix}", lambda path: _fill(path, count))
        rb.open(path)[0]

        def sequential(path: Path = path) -> Timed:
            _evict(path)
            start, buffer = time.perf_counter(), bytearray(2**20)
            with (
                path.open("rb", 0) as file,
                _every(0.1, _memory_cap(path, map_descriptor(file.fileno()))),
            ):
                while file.readinto(buffer):
                    pass
                return Timed(count, time.perf_counter() - start)

        def windowed(path: Path = path) -> Timed:
            _evict(path)
            start, ds = time.perf_counter(), rb.open(path)
            with _every(0.1, _memory_cap(path, ds.source.shards.get(0).data)):
                return Timed(_epoch(ds), time.perf_counter() - start)

        rates = race({"ragbag": windowed, "disk": sequential})
        case = f"cold windowed epoch, {suffix}"
        yield Row(case, rates["ragbag"], "sequential read", rates["disk"], target=0.7)


class _Slow:
    """Records that take a millisecond or so of pure Python each."""

    def __len__(self) -> int:
        return scaled(2000)

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"sum": sum(each * each for each in range(index, index + 20_000))}


def _folders() -> Iterator[Row]:
    count = scaled(2000)
    path = prepared("2000-shards", lambda path: _fill(path, 4 * count, shard_size=4 * WIDTH))
    seconds = 1 / race({"open": lambda: len(rb.open(path)) and 1})["open"]
    yield Row(f"open {count:,} shards", seconds, BOUND, 1, "s", target=1, smaller_is_better=True)
    with scratch() as folder:
        writers = {
            str(n): lambda n=n: rb.write(folder, _Slow(), overwrite=True, workers=n) for n in (0, 2)
        }
        rates = race(writers, rounds=2)
    yield Row("write a Python-heavy source, 2 workers", rates["2"], "no workers", rates["0"])
