"""Finding the length of every record, to make batches by size."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from ragbag.cpus import usable_cpus
from ragbag.dataset.mapped import has_lengths
from ragbag.errors import SchemaError, place
from ragbag.loader.pool import PoolWork, ThreadPool
from ragbag.loader.sizes import MAX_SIZE
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.merge import unknown_field
from ragbag.source import Request, Source, lengths_in
from ragbag.workers import WorkerPool

CHUNK_RECORDS = 2**16
MAPPED_RECORDS = 64
"""How many records a map is given at once while it is measured."""
SAMPLE_RECORDS, SAMPLE_DRAWS, QUICK_DRAWS = 256, 8, 2
NEIGHBOURS = 16
"""How many sampled records on either side of a length count as having about that length."""

Measure = Callable[[Int64Array], Int64Array]


def read_lengths(source: Source, name: str, version: int, workers: int) -> Array:
    """Each record's length or, under a random map, one that it very seldom passes.

    `version` is that of the state in which the epoch began.
    """
    field = source.schema.get(name)
    if field is None:
        raise unknown_field(name, source.schema)
    if not has_lengths(field):
        raise SchemaError(
            f"{place(field=name)}: rb.Budget and rb.Pack need a field with one varying axis, not "
            f"{field}. Declare that axis as None in fields=, or give batch_size a number."
        )
    if version > 1 and source.facts.has_map and source.facts.is_random and len(source):
        return _upper_bounds(source, name, workers)
    return _for_every_record(source, functools.partial(source.lengths, name), workers)


@dataclasses.dataclass
class _Chunk(PoolWork):
    """Measures some records, and puts their lengths among those of all."""

    measure: Measure
    start: int
    lengths: Array
    progress: Progress

    def __post_init__(self) -> None:
        super().__init__()

    def work(self) -> None:
        stop = min(len(self.lengths), self.start + CHUNK_RECORDS)
        found = self.measure(np.arange(self.start, stop))
        self.lengths[self.start : stop] = np.minimum(found, MAX_SIZE + 1)
        self.progress.advance(len(found))


def _for_every_record(source: Source, measure: Measure, workers: int) -> Array:
    count = len(source)
    lengths, starts = np.empty(count, np.uint32), range(0, count, CHUNK_RECORDS)
    processes, threads = WorkerPool(measure, min(workers, len(starts))), usable_cpus()
    if workers and source.facts.has_map and len(starts) > 1:
        measure, threads = processes.call, processes.capacity
    with (
        Progress("reading lengths", count, "records") as progress,
        processes,
        ThreadPool(threads) as pool,
    ):
        chunks = [_Chunk(measure, start, lengths, progress) for start in starts]
        for chunk in chunks:
            pool.submit(chunk)
        for chunk in chunks:
            chunk.wait()
            if chunk.error is not None:
                raise chunk.error
    return lengths


def _upper_bounds(source: Source, name: str, workers: int) -> Array:
    """Measure every record once, and add as much as a sample shows that other draws can."""
    reported, sample = None, _evenly(len(source))
    if (_longest_drawn(source, name, sample, QUICK_DRAWS) <= source.lengths(name, sample)).all():
        # The source then reports the stored lengths, or lengths that chance has no say in.
        reported = _for_every_record(source, functools.partial(source.lengths, name), workers)
        sample = _by_length(reported)
        seeds = range(1, QUICK_DRAWS + 1)
        if all((_drawn(source, name, seed, sample) == reported[sample]).all() for seed in seeds):
            return reported

    measured = _for_every_record(source, functools.partial(_drawn, source, name, 0), workers)
    sample = _by_length(measured)
    longest = _longest_drawn(source, name, sample, SAMPLE_DRAWS)
    bounds = _with_margin(measured, measured[sample].astype(np.int64), longest)
    if reported is None or (measured > reported).any() or (longest > reported[sample]).any():
        return bounds
    return np.minimum(bounds, reported, out=bounds)


def _evenly(count: int) -> Int64Array:
    """A sample of the numbers below `count`, with both ends. If they are few, some repeat."""
    return np.linspace(0, count - 1, SAMPLE_RECORDS).round().astype(np.int64)


def _by_length(lengths: Array) -> Int64Array:
    """A sample of records from the shortest to the longest."""
    places = _evenly(len(lengths))
    return np.argsort(lengths, kind="stable")[places]


def _drawn(source: Source, name: str, seed: int, indices: Int64Array) -> Int64Array:
    """The lengths in one draw, which is the same on every rank and in every run."""
    lengths = []
    for start in range(0, len(indices), MAPPED_RECORDS):
        some = indices[start : start + MAPPED_RECORDS].copy()
        request = Request(some, (0, len(some)), seed, positions=(int(some[0]) + start,))
        lengths.append(lengths_in(source.read(request)[0], name))
    return np.concatenate(lengths)


def _longest_drawn(source: Source, name: str, indices: Int64Array, draws: int) -> Int64Array:
    found = [_drawn(source, name, seed, indices) for seed in range(1, draws + 1)]
    longest: Int64Array = np.max(found, axis=0)
    return longest


def _with_margin(measured: Array, sampled: Int64Array, longest: Int64Array) -> Array:
    """`measured`, raised by what records of `sampled` lengths, which rise, grew to in other draws.

    A record is taken to gain no more than longer ones do, to grow by no larger a factor than
    shorter ones do, and never to pass the longest that was seen. So a crop gets no margin at all.
    """
    gains = np.maximum.accumulate(np.maximum(longest - sampled, 0))
    factors = np.maximum.accumulate((longest / np.maximum(sampled, 1))[::-1])[::-1].clip(1)
    most = min(max(int(measured.max()), int(longest.max())), MAX_SIZE + 1)
    bounds = np.empty_like(measured)
    for start in range(0, len(measured), CHUNK_RECORDS):
        lengths = measured[start : start + CHUNK_RECORDS].astype(np.int64)
        above = np.minimum(sampled.searchsorted(lengths, "right") + NEIGHBOURS, len(sampled)) - 1
        below = np.maximum(sampled.searchsorted(lengths) - NEIGHBOURS, 0)
        scaled = np.ceil(np.maximum(lengths, 1) * factors[below])
        bounds[start : start + CHUNK_RECORDS] = np.minimum(lengths + gains[above], scaled).clip(
            max=most
        )
    return bounds
