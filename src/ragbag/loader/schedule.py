"""From steps to records: an order, and its assignment to ranks, put together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ragbag.batch.ragged import runs
from ragbag.loader.assignment import MAX_SHORT_STEPS, Assignment
from ragbag.loader.cursor import Batching
from ragbag.loader.order import Order, Rest
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Source, count_up_to, is_counted

STEPS_AT_ONCE = 1024


class Rows(NamedTuple):
    """How the records of some packed batches make rows."""

    bounds: Int64Array
    """The first record of each row."""
    edges: list[int]
    """The first row of each batch."""


class Steps(NamedTuple):
    """One rank's batches for some steps, in the terms of a `Request`."""

    indices: Int64Array
    bounds: list[int]
    positions: list[int]
    rows: Rows | None = None


def assignment_for(count: int, batching: Batching) -> Assignment:
    return Assignment(
        count, batching.size, batching.ranks, batching.partitions, drop_last=batching.drop_last
    )


def consecutive(starts: list[int], sizes: list[int]) -> Int64Array:
    """`runs`, quickly where batches adjoin or have one size."""
    total = sum(sizes)
    if not starts or starts[-1] + sizes[-1] - starts[0] == total:
        return np.arange(starts[0], starts[0] + total) if starts else np.arange(0)
    if min(sizes) == max(sizes):
        return np.add.outer(starts, np.arange(sizes[0])).ravel()
    return runs(np.array(starts), np.array(sizes))


class Schedule:
    """Batches of a fixed number of records.

    `origin` is added to positions, so that those of a later stage follow those of an earlier one.
    """

    def __init__(self, order: Order, batching: Batching, origin: int = 0) -> None:
        self._order, self._batching, self._origin = order, batching, origin
        self._assignment = assignment_for(order.count, batching)

    @property
    def partition_ranks(self) -> int:
        """How many ranks work through the same stretch of the order."""
        return self._batching.ranks // self._batching.partitions

    @property
    def steps(self) -> int:
        return self._assignment.steps

    @property
    def known_steps(self) -> int | None:
        """`steps`, unless finding that out would mean a wait."""
        return self.steps

    def take(self, rank: int, first: int, stop: int) -> Steps:
        """A rank's batches for those of these steps that the epoch has."""
        starts, sizes = self._assignment.spans(rank, first, stop)
        indices = self._order.records(consecutive(starts, sizes))
        return Steps(indices, [0, *itertools.accumulate(sizes)], self._positions(starts))

    def ends_full(self) -> bool:
        """Whether the last batches of every rank have as many records, or rows, as the others."""
        return self.steps * self._batching.size * self._batching.ranks <= self._order.count

    def taken_by_all(self, steps: int) -> Iterator[Int64Array]:
        """The records that the ranks take in their first `steps`, some at a time."""
        for rank in range(self._batching.ranks):
            for first in range(0, steps, STEPS_AT_ONCE):
                yield self.take(rank, first, min(steps, first + STEPS_AT_ONCE)).indices

    def _positions(self, starts: list[int]) -> list[int]:
        return [self._origin + start for start in starts] if self._origin else starts

    def rest(self, steps: int) -> tuple[Order, int]:
        """What is left after `steps`, and the origin of its positions."""
        rest = Rest(self._order, *self._assignment.left_after(steps))
        reused = rest.count if self._batching.partitions == 1 else 0
        return rest, self._origin + self._order.count - reused


class StoredSchedule(Schedule):
    """Records as they are stored, which can start while files are still being counted."""

    def __init__(self, source: Source, batching: Batching) -> None:
        self._source, self._batching = source, batching
        self._whole: Schedule | None = None
        if batching.size == 1 and batching.ranks > 1:
            self._counted()  # equal steps may be impossible, which must not show only at the end

    def _counted(self) -> Schedule:
        if self._whole is None:
            self._whole = Schedule(Order(len(self._source)), self._batching)
        return self._whole

    @property
    def steps(self) -> int:
        return self._counted().steps

    @property
    def known_steps(self) -> int | None:
        return self.steps if is_counted(self._source) else None

    def take(self, rank: int, first: int, stop: int) -> Steps:
        if not is_counted(self._source):
            size, stride = self._batching.size, self._batching.size * self._batching.ranks
            beyond_short_steps = (stop + MAX_SHORT_STEPS) * stride
            if count_up_to(self._source, beyond_short_steps) == beyond_short_steps:
                starts = list(range(first * stride + rank * size, stop * stride, stride))
                bounds = list(range(0, len(starts) * size + 1, size))
                return Steps(consecutive(starts, [size] * len(starts)), bounds, starts)
        return self._counted().take(rank, first, stop)

    def ends_full(self) -> bool:
        return self._counted().ends_full()

    def rest(self, steps: int) -> tuple[Order, int]:
        return self._counted().rest(steps)
