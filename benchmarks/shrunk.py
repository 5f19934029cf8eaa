"""Photographs that are stored shrunk to a longer side of 256, raw or as JPEG of quality 90, read
in shuffled batches of 64 random crops of 224 x 224 with a flip. Each library writes its own file
from the same JPEGs, with as many workers as there are cores. ragbag opens its file anew for each
epoch, and FFCV is timed after its first. The last row is a training step of pure Python that takes
about 30 ms, fed with 32 full-size JPEGs by ragbag's threads or by a DataLoader's worker process."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ragbag as rb
from benchmarks import jobs, photographs
from benchmarks.harness import (
    CPUS,
    FFCV,
    Outside,
    Row,
    Timed,
    prepared,
    race,
    scaled,
    scratch,
    wanted,
    warm,
)
from benchmarks.photographs import BATCH, SIDE

TITLE = "Shrunk pictures"

RECORDS, DISTINCT, MAX_SIDE = 4096, 256, 256
STEPS, STEP_BATCH, STEP_SECONDS, UNTIMED_STEPS = 48, 32, 0.03, 8
FIELDS = {"image": rb.Image(SIDE, crop="random", flip=True), "label": None}


def run() -> Iterator[Row]:
    count = scaled(RECORDS)
    folder = prepared("photographs", lambda path: photographs.save(path, min(count, DISTINCT)))
    with Outside(FFCV, "benchmarks.peers.ffcv_shrunk") as ffcv:
        for format in ("raw", "jpeg"):
            if wanted(case := f"Pictures stored shrunk, {format}"):
                yield from _shrunk(case, format, folder, count, ffcv)
    if wanted(case := "JPEG beside a step of pure Python"):
        yield _beside_python(case, folder)


def _write(folder: Path, path: Path, count: int, field: rb.Image) -> int:
    files = sorted(folder.iterdir())
    columns = {"image": [files[n % len(files)] for n in range(count)], "label": np.arange(count)}
    return rb.write(path, columns, {"image": field}, workers=CPUS)


def _shrunk(case: str, format: str, folder: Path, count: int, ffcv: Outside) -> Iterator[Row]:
    field = rb.Image(max_side=MAX_SIDE, format=format)
    with scratch() as place:
        _write(folder, place / "first.arrow", 1, field)  # this loads the kernels
        arrow, beton = place / "shrunk.arrow", place / "shrunk.beton"
        writers = {
            "ragbag": functools.partial(_write, folder, arrow, count, field),
            "FFCV": ffcv.contender("write", folder, beton, count, format, MAX_SIDE, CPUS),
        }
        rates = race(writers, rounds=1)
        yield Row(f"{case}, writing", rates["ragbag"], "FFCV", rates["FFCV"])
        warm(place)
        readers = {
            "ragbag": jobs.new_epoch(arrow, {"fields": FIELDS}, BATCH),
            "FFCV": ffcv.contender("epoch", beton, "random", CPUS),
        }
        rates = race(readers, rounds=4)
        yield Row(f"{case}, random crop", rates["ragbag"], "FFCV", rates["FFCV"], target=3)


def _beside_python(case: str, folder: Path) -> Row:
    from torch.utils.data import DataLoader

    count = STEP_BATCH * (UNTIMED_STEPS + scaled(STEPS))
    path = prepared("steps.arrow", lambda to: _write(folder, to, count, rb.Image()))
    ds = rb.open(path, FIELDS)
    order = np.random.default_rng(0).permutation(count).reshape(-1, STEP_BATCH)
    loaders = {
        "threads": rb.Loader(ds, STEP_BATCH, shuffle=True, to="torch"),
        "process": DataLoader(ds, batch_size=None, sampler=list(order), num_workers=1),
    }
    pace = race({"adding": functools.partial(_add_up, 10**5)}, rounds=20)["adding"]
    terms = round(pace * STEP_SECONDS)
    loops = {name: functools.partial(_train, each, terms) for name, each in loaders.items()}
    rates = race(loops, rounds=2)
    ours, theirs = (1000 / rates[name] for name in loaders)
    peer = "DataLoader, 1 worker"
    return Row(case, ours, peer, theirs, "ms a step", target=0.91, smaller_is_better=True)


def _add_up(terms: int) -> int:
    total = 0
    for number in range(terms):
        total += number & 7
    return terms


def _train(batches: Iterable[Any], terms: int) -> Timed:
    ends = []
    for _ in batches:
        _add_up(terms)
        ends.append(time.perf_counter())
    return Timed(len(ends) - UNTIMED_STEPS, ends[-1] - ends[UNTIMED_STEPS - 1])
