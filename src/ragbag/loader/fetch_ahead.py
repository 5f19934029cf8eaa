"""Telling the source what will be read next, so that it can fetch it meanwhile."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ragbag.loader.window_shuffle import (
    WINDOW_BYTES,
    WindowShuffled,
    capacity_for,
    placement_of,
    window_bytes,
)
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Source, is_counted

Announcement = tuple[int, Int64Array]
"""The number of a window, and records that show all its files."""


def windows_to_fetch(source: Source, *, is_as_stored: bool) -> WindowShuffled | None:
    """For an order with no windows of its own, which reads as stored or reads everywhere."""
    placement = placement_of(source)
    if is_as_stored:
        # A file at the end of one of these waits longer for its first read: leave slack.
        size = window_bytes(placement, capacity_for(placement) // 2)
    elif placement.room is not None:  # one window of all that must be fetched
        size = 2 * int(placement.sizes.sum()) + WINDOW_BYTES
    else:
        return None
    return WindowShuffled(placement, size, placement.starts[[0, -1]], None)


class FetchAhead:
    """Announces each window once: when reading reaches it, or the one before it."""

    def __init__(self, source: Source, windows: Callable[[], WindowShuffled | None]) -> None:
        self._source, self._windows = source, windows
        self._is_counted = False
        self._announced: set[int] = set()
        self._lock = threading.Lock()
        self.latest: tuple[Announcement, ...] = ()
        """The last two for files that pass through the cache, which worker processes repeat."""

    def about_to_read(self, indices: Int64Array) -> int | None:
        """Returns the records in the window reached, if it is one of several."""
        # No read should wait for the files to be counted.
        self._is_counted = self._is_counted or is_counted(self._source)
        windows = self._windows() if self._is_counted else None
        if windows is None:
            return None
        is_alone = len(windows.pools) == 2
        reached = 0 if is_alone else windows.window_of(indices[-1])
        for window in range(reached, reached + 1 + windows.has_next(reached)):
            if window not in self._announced:
                with self._lock:
                    if window not in self._announced:
                        self._announce(window, windows.sample(window))
        return None if is_alone else windows.size(reached)

    def _announce(self, window: int, sample: Int64Array) -> None:
        self._source.expect(sample)
        if placement_of(self._source).room is not None:
            self.latest = (*self.latest[-1:], (window, sample))
        self._announced.add(window)
