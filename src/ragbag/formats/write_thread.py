"""Overlapping one stage of writing with the next."""

from __future__ import annotations

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

WORTH_A_THREAD_BYTES = 2**18
ONE_AT_A_TIME_BYTES = 64 * 2**20
MAX_PENDING = 3


class WriteThread:
    """Makes calls in order on a second thread. A call's error surfaces in a later `submit`."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "ragbag-write")
        self._pending: collections.deque[Future[None]] = collections.deque()

    def submit(self, size: int, function: Callable[..., None], *arguments: Any) -> None:
        """`size` is the bytes that the call works on. A small call is made here, if none waits."""
        is_busy = bool(self._pending) and not self._pending[-1].done()
        if size < WORTH_A_THREAD_BYTES and not is_busy:
            self._wait(0)
            function(*arguments)
        else:
            self._wait(MAX_PENDING if size < ONE_AT_A_TIME_BYTES else 0)
            self._pending.append(self._thread.submit(function, *arguments))

    def _wait(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            self._pending.popleft().result()

    def finish(self) -> None:
        self._wait(0)
        self.abandon()

    def abandon(self) -> None:
        """Drop what has not begun, and wait for what has: it may be using a descriptor."""
        self._thread.shutdown(cancel_futures=True)
