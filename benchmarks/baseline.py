"""This checkout beside another, which `RAGBAG_BENCH_BASELINE` names, to show what a change costs.
Each runs in a process of its own, on the same files, which the other checkout wrote. Every epoch is
shuffled and opens its file anew."""

from __future__ import annotations

import collections
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ragbag as rb
from benchmarks import genomics, jobs, photographs, workloads
from benchmarks.harness import DATA, ROOT, Outside, Row, Timed, prepared, race, scaled, wanted, warm

TITLE = "Beside another checkout"

BASELINE = "RAGBAG_BENCH_BASELINE"
LEAST_RATIO, PICTURES = 0.95, 2048
TOKEN_OPTIONS = {
    "padded": {"pad": True},
    "to torch": {"to": "torch"},
    "one rank of 4": {"rank": 1, "world_size": 4},
    "window shuffle": {"shuffle": "window"},
    "token budget": {"batch_size": rb.Budget("tokens", 8192), "pad": True},
    "packing": {"batch_size": rb.Pack("tokens", 2048, 4), "pad": True},
}


def run() -> Iterator[Row]:
    if not os.environ.get(BASELINE):
        return
    with _checkout(ROOT, "ours") as ours, _checkout(Path(os.environ[BASELINE]), "other") as other:
        assert ours.call("location") != other.call("location"), "both run the same ragbag"
        for case, name, function, *arguments in _cases():
            if not wanted(case):
                continue
            warm(path := prepared(f"baseline/{name}", functools.partial(other.call, "write")))
            sides = {"ours": ours, "other": other}
            runs = {key: side.contender(function, path, *arguments) for key, side in sides.items()}
            rates = race(runs, rounds=8)
            unit = "bases/s" if function == "haplotypes" else "records/s"
            yield Row(case, rates["ours"], "the other checkout", rates["other"], unit, LEAST_RATIO)


def _checkout(root: Path, name: str) -> Outside:
    environment = {"PYTHONPATH": str(root.resolve() / "src"), "PYTHON": sys.executable}
    return Outside("PYTHON", __name__, RAGBAG_CACHE=str(DATA / f"cache-{name}"), **environment)


def _cases() -> Iterator[tuple[str, ...]]:
    """The case, the file that it reads, and the function that times it with its arguments."""
    for suffix in ("arrow", "tfrecord"):
        for name in workloads.NAMES:
            yield f"Loader, {name}, {suffix}", f"{name}.{suffix}", "epoch", ""
    for option in TOKEN_OPTIONS:
        yield f"Loader, tokens, arrow, {option}", "tokens.arrow", "epoch", option
    yield "Loader, genotypes, arrow, padded", "genotypes.arrow", "epoch", "padded"
    yield "Loader, JPEG, random crop", "pictures.arrow", "pictures"
    for encoding in ("onehot", "bytes"):
        yield f"Loader, haplotypes as {encoding}", "cohort", "haplotypes", encoding


# The functions below run in each checkout's own process.


def location() -> str:
    return rb.__file__


def write(name: str) -> None:
    path = Path(name)
    if path.stem == "cohort":
        genomics.build(genomics.cohort(2_000_000, 200), path)
    elif path.stem == "pictures":
        photographs.save(path.with_suffix(""), 64)
        jpegs = [jpeg for jpeg, _ in photographs.load(path.with_suffix(""))]
        rb.write(path, ({"image": jpegs[n % len(jpegs)]} for n in range(scaled(PICTURES))))
    else:
        workloads.make(path.stem, scalars=path.suffix == ".tfrecord").write(path)


def epoch(path: str, option: str) -> Any:
    options = {"batch_size": workloads.BATCH, "shuffle": True} | TOKEN_OPTIONS.get(option, {})
    start = time.perf_counter()
    ds = rb.open(path)
    collections.deque(rb.Loader(ds, **options), 0)
    return Timed(len(ds) / options.get("world_size", 1), time.perf_counter() - start)


def pictures(path: str) -> Any:
    fields = {"image": rb.Image(photographs.SIDE, crop="random", flip=True)}
    return jobs.new_epoch(Path(path), {"fields": fields}, photographs.BATCH)()


def haplotypes(store: str, encoding: str) -> Any:
    return genomics.read(genomics.cohort(2_000_000, 200), Path(store), 16384, encoding)
