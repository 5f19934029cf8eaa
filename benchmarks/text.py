"""From text files, with an empty cache, to the end of one shuffled epoch. Both libraries give text
as Python strings, numbers as NumPy arrays and chat messages as lists of dicts. Hugging Face
datasets loads in one process and in one for each CPU, and the faster counts. It then reads batches
by index in its Arrow format, which is its fastest, on one thread or on all, whichever is faster."""

from __future__ import annotations

import csv
import functools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa

import ragbag as rb
from benchmarks import jobs
from benchmarks.harness import (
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
from benchmarks.workloads import source_text

TITLE = "JSON Lines and CSV"
VERSIONS = {"datasets": datasets.__version__}

HUGGING_FACE = "Hugging Face datasets"
JSON_TARGET = 3

Record = dict[str, Any]
Text = Callable[[int], str]
"""Gives a text of about so many letters."""


def _document(number: int, text: Text, rng: np.random.Generator) -> Record:
    return {"id": number, "text": text(2500), "url": f"https://example.org/{number}"}


def _sentence(number: int, text: Text, rng: np.random.Generator) -> Record:
    return {"id": number, "text": text(100), "label": number % 5, "score": rng.random()}


def _tokens(number: int, text: Text, rng: np.random.Generator) -> Record:
    return {"input_ids": rng.integers(50_000, size=rng.integers(64, 1024)).tolist()}


def _chat(number: int, text: Text, rng: np.random.Generator) -> Record:
    roles = ["user", "assistant"] * int(rng.integers(1, 4))
    return {"id": number, "messages": [{"role": role, "content": text(600)} for role in roles]}


class Case(NamedTuple):
    name: str
    make: Callable[[int, Text, np.random.Generator], Record]
    records: int
    files: int = 12
    suffix: str = "jsonl"


CASES = [
    Case("documents", _document, 120_000),
    Case("documents, one file", _document, 120_000, files=1),
    Case("documents, gzip", _document, 60_000, suffix="jsonl.gz"),
    Case("sentences", _sentence, 600_000),
    Case("token ids", _tokens, 36_000),
    Case("chats", _chat, 60_000),
    Case("sentences, CSV", _sentence, 600_000, suffix="csv"),
]


def run() -> Iterator[Row]:
    datasets.disable_progress_bars()
    for case in CASES:
        if not wanted(case.name):
            continue
        folder = prepared(f"text/{case.name}", functools.partial(_write, case))
        warm(folder)
        with jobs.empty_cache(), scratch() as cache:
            _check_same(rb.open(folder), _load(folder, case, 1, cache))
        peers = {
            f"{processes}": functools.partial(_their_epoch, folder, case, processes)
            for processes in sorted({1, min(CPUS, case.files)})
        }
        rates = race({"ours": jobs.first_epoch(folder)} | peers, rounds=2)
        target = None if case.suffix == "csv" else JSON_TARGET
        theirs = max(rates[name] for name in peers)
        yield Row(
            f"{case.name}, files to the end of a shuffled epoch",
            rates["ours"],
            HUGGING_FACE,
            theirs,
            target=target,
        )


def _write(case: Case, folder: Path) -> None:
    rng, each = np.random.default_rng(0), scaled(case.records // case.files)
    text = source_text(rng)
    folder.mkdir()
    for number in range(case.files):
        records = [case.make(number * each + n, text, rng) for n in range(each)]
        path = folder / f"part-{number:05}.{case.suffix}"
        if case.suffix == "csv":
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, list(records[0]))
                writer.writeheader()
                writer.writerows(records)
        else:
            with pa.output_stream(path) as file:
                file.write("".join(f"{json.dumps(record)}\n" for record in records).encode())


def _load(folder: Path, case: Case, processes: int, cache: Path) -> Any:
    return datasets.load_dataset(
        "csv" if case.suffix == "csv" else "json",
        data_files=sorted(map(str, folder.iterdir())),
        split="train",
        cache_dir=str(cache),
        num_proc=processes if processes > 1 else None,
    ).with_format("arrow")


def _delivered(table: Any) -> dict[str, Any]:
    def column(array: Any) -> Any:
        if not pa.types.is_list(array.type):
            return array.to_numpy(zero_copy_only=False)
        if pa.types.is_integer(array.type.value_type):
            return array.flatten().to_numpy(), array.value_lengths().to_numpy()
        return array.to_pylist()

    return {name: column(table[name].combine_chunks()) for name in table.column_names}


def _their_epoch(folder: Path, case: Case, processes: int) -> Timed:
    with scratch() as cache:
        start = time.perf_counter()
        dataset = _load(folder, case, processes, cache)
        loading = time.perf_counter() - start
        reading = fastest(arrow_tables.epoch(dataset, threads, _delivered) for threads in THREADS)
        return Timed(len(dataset), loading + reading.seconds)


def _check_same(ours: rb.Dataset, theirs: Any) -> None:
    assert len(ours) == len(theirs)
    last = len(ours) - 1
    for name, value in theirs[last].to_pylist()[0].items():
        own = ours[last][name]
        if isinstance(value, float):  # pandas' CSV parser does not round exactly
            np.testing.assert_allclose(own, value)
        else:
            assert (own.tolist() if isinstance(own, np.ndarray) else own) == value, name
