"""Reading a window of local records into memory, if it is not there, while the last is in use."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator

import numpy as np

from ragbag.batch.ragged import row_holding
from ragbag.formats.shard import Shard
from ragbag.schema.dtypes import Int64Array
from ragbag.storage.background import Background
from ragbag.storage.pages import is_in_memory, read_soon

NEAR_BYTES = 2**19
"""Hinted records this close together stand for all those between them."""

RUNS_PROBED = 8
PROBE_BYTES = 2**16

THREADS = 4
"""Setting up pages takes CPU time, and one thread cannot keep up with a fast disk."""

_hinting = Background("ragbag-pages", THREADS)


class PageHints:
    def __init__(self, extents: Callable[[Shard, int, int], list[tuple[int, int]]]) -> None:
        """`extents` is a method of the source, which this must not keep alive."""
        self._extents = weakref.WeakMethod(extents)

    def expect(self, indices: Int64Array, starts: Int64Array, shards: list[Shard]) -> None:
        if len(indices):
            _hinting.submit(self._hint, indices, starts, shards)

    def _hint(self, indices: Int64Array, starts: Int64Array, shards: list[Shard]) -> None:
        extents, runs = self._extents(), list(_runs(np.sort(indices), starts, shards))
        if extents is None or all(
            is_in_memory(shard.data, start, min(stop, start + PROBE_BYTES))
            for shard, first, last in runs[:: len(runs) // RUNS_PROBED + 1]
            for start, stop in extents(shard, (first + last) // 2, last)
        ):
            return
        for share in range(THREADS):
            _hinting.submit(self._read, runs[share::THREADS])

    def _read(self, runs: list[tuple[Shard, int, int]]) -> None:
        if extents := self._extents():
            for shard, first, last in runs:
                read_soon(shard.data, extents(shard, first, last))


def _runs(
    indices: Int64Array, starts: Int64Array, shards: list[Shard]
) -> Iterator[tuple[Shard, int, int]]:
    """Each mapped shard's stretches of records, as a first one and a stop."""
    numbers = starts.searchsorted(indices, "right") - 1
    for records in np.split(indices, np.flatnonzero(np.diff(numbers)) + 1):
        number = row_holding(starts, records[0])
        shard = shards[number]
        if len(shard.data):
            near = 1 + NEAR_BYTES * shard.count // len(shard.data)
            for run in np.split(records, np.flatnonzero(np.diff(records) > near) + 1):
                yield shard, int(run[0] - starts[number]), int(run[-1] - starts[number]) + 1
