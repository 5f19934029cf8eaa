"""Asking for the pages of scattered records before they are read, while those come from disk.

Left alone, the system answers each page fault by reading hundreds of kilobytes around it, and the
thread waits for one fault at a time. Asking first reads only the records, and all of them at once.
"""

from __future__ import annotations

import collections
import functools
import resource
from collections.abc import Callable
from time import monotonic, thread_time

import numpy as np

from ragbag.memory import usable_memory
from ragbag.reader.page_hints import NEAR_BYTES
from ragbag.schema.dtypes import Int64Array

PROBED_RECORDS = 64
"""If asking for this many in a row reads nothing from disk, the files count as in memory."""

PAUSE_FACTOR, MAX_PAUSE_SECONDS = 200, 1.0
"""Asking then pauses for this many times as long as it took, so warm reads do not feel it."""

PAUSE_GROWTH = 4
"""Each pause in a row is longer, or a dataset that is one of many in a mix would ask every time."""

DENSE = 6
"""To read one record in this many, it is quicker to let the system read all that lie between."""

BYTES_FOR_EACH_REQUEST = 2**17
"""An epoch will use every byte. So if the files fit in memory, it stops asking after one record for
this many of their bytes, which has taken a small share of the time to read them whole."""

WINDOWS_KEPT = 3

# Only Linux counts for each thread. Elsewhere, another thread's reads just cause needless asking.
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class ColdReads:
    """Threads share this with no lock. A race only means asking once more or once less."""

    def __init__(self) -> None:
        self.is_in_epoch = True
        """Whether the latest read was a step of a pass over the data, and not a look-up."""

        self._records = self._bytes = 0
        self._warm_records = self._cold_records = 0
        self._seconds_wasted = self._pause = self._paused_until = 0.0
        self._last_index = -2 * DENSE
        self._windows: collections.deque[Int64Array] = collections.deque(maxlen=WINDOWS_KEPT)

    def add(self, records: int, size: int) -> None:
        """Take one more part of the dataset into account."""
        self._records += records
        self._bytes += size

    def expect(self, indices: Int64Array) -> None:
        """Note a sample of a window, which will be read whole."""
        self._windows.append(indices)

    def may_be_cold(self) -> bool:
        return monotonic() >= self._paused_until

    def before_reading(self, indices: Int64Array, ask: Callable[[int, int], None]) -> None:
        """`ask(first, stop)` asks for the pages of the records at those positions in `indices`."""
        started = thread_time()
        if not len(indices) or self._is_best_read_whole() or not self._is_scattered(indices):
            self._gained_nothing(1, started)
            return
        # `mincore` cannot tell instead: it claims that files which the user may not write are warm.
        probed, blocks = min(len(indices), PROBED_RECORDS), _blocks_read()
        ask(0, probed)
        if _blocks_read() == blocks:
            self._gained_nothing(probed, started)
            return
        self._warm_records, self._seconds_wasted, self._pause = 0, 0.0, 0.0
        self._cold_records += len(indices)
        ask(probed, len(indices))

    def _gained_nothing(self, records: int, started: float) -> None:
        self._warm_records += records
        self._seconds_wasted += thread_time() - started
        if self._warm_records >= PROBED_RECORDS:
            pause = max(PAUSE_FACTOR * self._seconds_wasted, PAUSE_GROWTH * self._pause)
            self._pause = min(pause, MAX_PAUSE_SECONDS)
            self._paused_until = monotonic() + self._pause
            self._warm_records, self._seconds_wasted = 0, 0.0

    def _is_scattered(self, indices: Int64Array) -> bool:
        previous, self._last_index = self._last_index, int(indices[-1])
        if len(indices) == 1:
            spread = abs(self._last_index - previous)
        else:
            spread = int(indices.max() - indices.min())
        return spread > DENSE * len(indices) and not self._is_expected(indices)

    def _is_expected(self, indices: Int64Array) -> bool:
        if not self._windows:
            return False
        near = 1 + NEAR_BYTES * self._records // max(self._bytes, 1)
        expected = np.concatenate(tuple(self._windows))
        some = indices[[0, len(indices) // 2, -1]]
        return all((abs(expected - index) <= near).any() for index in some)

    def _is_best_read_whole(self) -> bool:
        """Whether the rest is likely to be wanted too, and it can all stay in memory."""
        is_much = DENSE * self._cold_records > self._records or (
            self.is_in_epoch and BYTES_FOR_EACH_REQUEST * self._cold_records > self._bytes
        )
        return is_much and self._fits_in_memory

    @functools.cached_property
    def _fits_in_memory(self) -> bool:
        return self._bytes <= usable_memory() // 2


def _blocks_read() -> int:
    return resource.getrusage(_THIS_THREAD).ru_inblock
