"""Telling the source what will be read next, so that it can fetch it meanwhile."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ragbag.loader.windows import Windows
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Source, expect


class Hints:
    """Announces each window once: when reading reaches it, or the one before it."""

    def __init__(self, source: Source, windows: Callable[[], Windows | None]) -> None:
        self._source, self._windows = source, windows
        self._announced: set[int] = set()
        self._lock = threading.Lock()

    def about_to_read(self, indices: Int64Array) -> int | None:
        """Returns the records in the window reached, if it is one of several."""
        windows = self._windows()
        if windows is None:
            return None
        is_alone = len(windows.pools) == 2
        reached = 0 if is_alone else windows.window_of(indices[-1])
        for window in range(reached, reached + 1 + windows.has_next(reached)):
            if window not in self._announced:
                with self._lock:
                    if window not in self._announced:
                        expect(self._source, windows.sample(window))
                        self._announced.add(window)
        return None if is_alone else windows.size(reached)
