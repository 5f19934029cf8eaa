"""Reading a window of local records into memory, if it is not there, while the last is in use."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ragbag.reader.backend import Shard
from ragbag.schema.dtypes import Int64Array
from ragbag.storage.background import Background
from ragbag.storage.page_advice import is_in_memory, read_soon

NEAR_BYTES = 2**19
"""Hinted records this close together stand for all those between them."""

MAX_RECORD_BYTES = 2**28
"""Larger records are read in windows, and may not fit in memory."""

RUNS_PROBED = 8
PROBE_BYTES = 2**16

THREADS = 4
"""Setting up pages takes CPU time, and one thread cannot keep up with a fast disk."""

_hinting = Background("ragbag-pages", THREADS)


Run = tuple[Shard, int, int]
"""A stretch of a shard's records, as a first one and a stop."""


class PageHints:
    """Hints that are still waiting are dropped along with this object."""

    def expect(self, indices: Int64Array, starts: Int64Array, shards: dict[int, Shard]) -> None:
        _hinting.submit(self._hint, indices, starts, shards)

    def _hint(self, indices: Int64Array, starts: Int64Array, shards: dict[int, Shard]) -> None:
        runs = list(_runs(np.sort(indices), starts, shards))
        if not all(
            is_in_memory(shard.data, start, min(stop, start + PROBE_BYTES))
            for shard, first, last in runs[:: len(runs) // RUNS_PROBED + 1]
            for start, stop in shard.extents((first + last) // 2, last)
        ):
            for share in range(THREADS):
                _hinting.submit(self._read, runs[share::THREADS])

    def _read(self, runs: list[Run]) -> None:
        for shard, first, last in runs:
            extents = shard.extents(first, last)
            if sum(stop - start for start, stop in extents) <= MAX_RECORD_BYTES * (last - first):
                read_soon(shard.data, extents)


def _runs(indices: Int64Array, starts: Int64Array, shards: dict[int, Shard]) -> Iterator[Run]:
    numbers = starts.searchsorted(indices, "right") - 1
    cuts = np.flatnonzero(np.diff(numbers)) + 1
    for number, records in zip(numbers[[0, *cuts]].tolist(), np.split(indices, cuts), strict=True):
        shard, (first, stop) = shards.get(number), starts[number : number + 2].tolist()
        if shard is not None and len(shard.data):
            near = 1 + NEAR_BYTES * (stop - first) // len(shard.data)
            for run in np.split(records - first, np.flatnonzero(np.diff(records) > near) + 1):
                yield shard, int(run[0]), int(run[-1]) + 1
