"""Parquet files in row groups of 1,000 records, or 100 pictures, from opening with an empty cache.
Every reader gives NumPy arrays, Python strings or bytes, and chats as lists of dicts. Polars reads
in order. pyarrow reads shuffled row groups on as many threads as ragbag, and shuffles within each.
Hugging Face datasets reads batches by index from its finished cache, in its Arrow format, which is
its fastest, on one thread or on as many as ragbag, whichever is faster."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq

import ragbag as rb
from benchmarks import jobs
from benchmarks.harness import (
    BOUND,
    CPUS,
    THREADS,
    Row,
    Timed,
    fastest,
    prepared,
    race,
    scaled,
    scratch,
    wanted,
    warm,
)
from benchmarks.peers import arrow_tables
from benchmarks.workloads import BATCH, source_text

TITLE = "Parquet"
VERSIONS = {"polars": polars.__version__, "pyarrow": pa.__version__}

FILES = 24
RECORDS = {"text": 120_000, "tokens": 120_000, "pictures": 3_600, "chats": 60_000}
LATER_TARGETS = {"text": 2, "tokens": 2, "pictures": 1}
FIRST_BATCH_SECONDS = 0.1


def run() -> Iterator[Row]:
    datasets.disable_progress_bars()
    for kind in filter(wanted, RECORDS):
        warm(folder := prepared(f"parquet/{kind}", functools.partial(_write, kind)))
        if kind != "chats":
            yield from _first_epoch(kind, folder)
        with jobs.empty_cache(), scratch() as cache:
            yield _later_epochs(kind, folder, cache)


def _first_epoch(kind: str, folder: Path) -> Iterator[Row]:
    rates = race(
        {
            "batch": functools.partial(_first_batch, folder, "window"),
            "global batch": functools.partial(_first_batch, folder, True),
            "ours": jobs.first_epoch(folder),
            "Polars": functools.partial(_polars_epoch, folder),
            "pyarrow": functools.partial(_pyarrow_epoch, folder),
        }
    )
    for name, shuffle in (("batch", '"window"'), ("global batch", "True")):
        case, seconds = f"{kind}, first batch, shuffle={shuffle}", 1 / rates[name]
        yield Row(case, seconds, BOUND, FIRST_BATCH_SECONDS, "s", 1, smaller_is_better=True)
    case = f"{kind}, first shuffled epoch"
    yield Row(case, rates["ours"], "Polars, in order", rates["Polars"], target=0.8)
    yield Row(case, rates["ours"], "pyarrow, shuffled row groups", rates["pyarrow"], target=1)


def _first_batch(folder: Path, shuffle: Any) -> Timed:
    with jobs.empty_cache():
        start = time.perf_counter()
        batches = iter(rb.Loader(rb.open(folder), BATCH, shuffle=shuffle))
        next(batches)
        seconds = time.perf_counter() - start
        collections.deque(batches, 0)  # or decoding would go on while the next reader is timed
        return Timed(1, seconds)


def _later_epochs(kind: str, folder: Path, cache: Path) -> Row:
    files = sorted(map(str, folder.iterdir()))
    theirs = datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=str(cache))
    fields = {"id": None, "messages": rb.Json()} if kind == "chats" else None
    theirs, ours = theirs.with_format("arrow"), rb.open(folder, fields)
    assert ours["id"].tolist() == theirs[:]["id"].to_pylist()

    def their_epoch() -> Timed:
        return fastest(arrow_tables.epoch(theirs, threads, _deliver) for threads in THREADS)

    rates = race({"ours": jobs.epoch(ours, shuffle=True), "theirs": their_epoch})
    case, target = f"{kind}, later epochs", LATER_TARGETS.get(kind)
    return Row(case, rates["ours"], "Hugging Face datasets", rates["theirs"], target=target)


def _deliver(table: Any) -> int:
    for column in table.columns:
        if pa.types.is_list(column.type) and pa.types.is_struct(column.type.value_type):
            column.combine_chunks().to_pylist()
        elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
            array.flatten().to_numpy(), array.value_lengths().to_numpy()
        else:
            column.to_numpy(zero_copy_only=False)
    return len(table)


def _polars_epoch(folder: Path) -> int:
    count = 0
    for frame in polars.scan_parquet(folder / "*.parquet").collect_batches(chunk_size=8 * BATCH):
        for batch in frame.iter_slices(BATCH):
            for column in batch:
                if column.dtype == polars.List:
                    column.explode().to_numpy(), column.list.len().to_numpy()
                else:
                    column.to_numpy() if column.dtype.is_numeric() else column.to_list()
            count += len(batch)
    return count


def _pyarrow_epoch(folder: Path) -> int:
    footers, rng = (
        {path: pq.read_metadata(path) for path in folder.iterdir()},
        np.random.default_rng(),
    )
    groups = [(path, n) for path, footer in footers.items() for n in range(footer.num_row_groups)]

    def read(number: int) -> int:
        path, group = groups[number]
        with pq.ParquetFile(path, memory_map=True, metadata=footers[path]) as file:
            table = file.read_row_group(group, use_threads=False)
        table = table.take(np.random.default_rng().permutation(len(table)))
        return sum(map(_deliver, table.to_batches(BATCH)))

    with ThreadPoolExecutor(CPUS) as pool:
        return sum(pool.map(read, rng.permutation(len(groups)).tolist()))


def _write(kind: str, folder: Path) -> None:
    rng, each = np.random.default_rng(0), scaled(RECORDS[kind] // FILES)
    text = source_text(rng)
    folder.mkdir()
    for number in range(FILES):
        columns: dict[str, Any] = {"id": number * each + np.arange(each)}
        if kind == "text":
            columns["text"], columns["score"] = [text(2500) for _ in range(each)], rng.random(each)
            columns["url"] = [f"https://example.org/{n}" for n in columns["id"]]
        elif kind == "tokens":
            sizes = rng.integers(100, 1600, each)
            tokens = (rng.zipf(1.2, sizes.sum()) % 50_000).astype(np.int32)
            columns["tokens"] = pa.ListArray.from_arrays([0, *np.cumsum(sizes)], tokens)
        elif kind == "chats":
            chats = (["user", "assistant"] * rng.integers(1, 4).item() for _ in range(each))
            columns["messages"] = [[{"role": r, "content": text(600)} for r in c] for c in chats]
        else:
            columns["image"] = [rng.bytes(rng.integers(60_000, 160_000)) for _ in range(each)]
        rows, codec = (100, "snappy") if kind == "pictures" else (1000, "zstd")
        pq.write_table(pa.table(columns), folder / f"{number:05}.parquet", rows, compression=codec)
