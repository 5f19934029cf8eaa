"""`ragbag bench`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
import typer

import ragbag
from ragbag.batch.columns import Batch, batch_length, column_bytes
from ragbag.batch.ragged import Ragged
from ragbag.cli.opening import AsJson, Opener
from ragbag.cli.output import counted, say, say_json, say_table
from ragbag.cpus import usable_cpus
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError

RANDOM_INDICES = 2**16
MEASURED_EVERY = 16
"""Sizing a batch can take longer than loading it, so only one in this many is sized."""


def bench(
    opener: Opener,
    batch_size: Annotated[int, typer.Option("--batch-size", "-b", min=1)] = 256,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each way.")] = 1.0,
    threads: Annotated[
        int | None, typer.Option(min=0, help="The loader's threads; by default, one for each CPU.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time loading your own data on this machine."""
    start = time.perf_counter()
    ds = opener.open()
    if not len(ds) or not ds.schema:
        raise UsageError("there is nothing to time: the data has no records, or no fields.")
    opened = time.perf_counter() - start
    loaders: dict[str, dict[str, Any]] = {
        "shuffled": {"shuffle": True},
        "in order": {"shuffle": False},
    }
    if any(isinstance(column, Ragged) for column in ds[:1].values()):
        loaders["shuffled, padded"] = {"shuffle": True, "pad": True}

    rates = {}
    for way, options in loaders.items():
        loader = ragbag.Loader(ds, batch_size, threads=threads, **options)
        next(iter(loader))  # loading or compiling the kernels is not timed
        rates[way] = _time(itertools.chain.from_iterable(itertools.repeat(loader)), seconds)
    rates["one at a time, at random"] = _time(_single_records(ds), seconds)

    if as_json:
        say_json(
            {"records": len(ds), "batch_size": batch_size, "open_seconds": opened, "rates": rates}
        )
        return
    say(f"Opened {counted(len(ds), 'record')} in {opened:.3f} s.")
    say(f"Batches of {batch_size:,}, on {counted(usable_cpus(), 'CPU')}:")
    rows = [
        [way, f"{rate['records_per_second']:,.0f}", f"{rate['bytes_per_second'] / 1e6:,.1f}"]
        for way, rate in rates.items()
    ]
    say_table(rows, ["", "records/s", "MB/s"], numbers=(1, 2))


def _single_records(ds: Dataset) -> Iterator[Batch]:
    rng = np.random.default_rng()
    while True:
        for index in rng.integers(len(ds), size=RANDOM_INDICES).tolist():
            yield ds[index : index + 1]


def _time(batches: Iterable[Batch], seconds: float) -> dict[str, Any]:
    """The rate at which endless `batches` come."""
    records = sized_records = size = 0
    start = time.perf_counter()
    for number, batch in enumerate(batches):
        records += (length := batch_length(batch))
        if number % MEASURED_EVERY == 0:
            sized_records += length
            size += sum(map(column_bytes, batch.values()))
        if (elapsed := time.perf_counter() - start) > seconds:
            break
    rate = records / elapsed
    return {"records_per_second": rate, "bytes_per_second": rate * size / sized_records}
