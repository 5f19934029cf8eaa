"""Work that is only a head start: nobody waits for it, and whoever needs its result redoes it."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ragbag.storage.threads import is_exiting, start_thread


class Background:
    """Threads that exist only while there is work, and that do not hold up the program's exit."""

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._most = name, threads
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._running = threading.Lock(), 0
        self._queue: collections.deque[tuple[weakref.WeakMethod[Any], tuple[Any, ...]]]
        self._queue = collections.deque()

    def submit(self, method: Callable[..., object], *arguments: Any, first: bool = False) -> None:
        """The call is dropped if the method's object is gone by its turn."""
        with self._lock:
            add = self._queue.appendleft if first else self._queue.append
            add((weakref.WeakMethod(method), arguments))
            if self._running < self._most and not is_exiting():
                start_thread(self._work, self._name)
                self._running += 1

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue or is_exiting():
                    self._running -= 1
                    return
                reference, arguments = self._queue.popleft()
            if method := reference():
                with contextlib.suppress(Exception):
                    method(*arguments)
            del method
