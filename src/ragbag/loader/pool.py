"""A pool of threads that a fork, Ctrl-C or the end of the program may come upon at any time."""

from __future__ import annotations

import atexit
import functools
import os
import queue
import threading
import time

from ragbag.storage.threads import (
    POLL_SECONDS,
    Interrupted,
    interrupt,
    is_exiting,
    join_all,
    start_thread,
)
from ragbag.turns import on_behalf

STOP_SECONDS = 0.5
"""How long to wait for a thread that is inside a slow read. It ends by itself afterwards."""
FORK_SECONDS = 5.0


class PoolWork:
    """Work for a thread of the pool. A subclass says what it is."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.is_cancelled = False
        self.done = threading.Lock()
        self.done.acquire()

    def work(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        try:
            self.work()
        except BaseException as error:
            self.error = error

    def wait(self) -> None:
        # A Ctrl-C that comes just before the wait, or reaches another thread, does not end it.
        while not self.done.acquire(timeout=POLL_SECONDS):
            pass


class ThreadPool:
    """Threads that start as jobs arrive, and last until the `with` block ends."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._jobs: queue.SimpleQueue[PoolWork | None] = queue.SimpleQueue()
        self._is_stopping = self._uses_one_thread = False
        # Unlike an Event, this may be used by a finalizer that has interrupted a wait for it.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.busy_locks: dict[threading.Thread, threading.Lock] = {}

    def use_one_thread(self, is_one: bool) -> None:
        """Have all threads but the first rest after their next job, or go back to work."""
        was_one, self._uses_one_thread = self._uses_one_thread, is_one
        for _ in range(self._size if was_one and not is_one else 0):
            self._wakeups.put(None)

    def submit(self, job: PoolWork) -> None:
        if is_exiting():  # an exit handler may use a loader, but can start no thread
            job.run()
            job.done.release()
            return
        self._jobs.put(job)
        if len(self.busy_locks) < self._size:
            busy = threading.Lock()
            _pools.add(self)
            work = on_behalf(functools.partial(self._work, busy, is_first=not self.busy_locks))
            self.busy_locks[start_thread(work, "ragbag")] = busy

    def _work(self, busy: threading.Lock, *, is_first: bool) -> None:
        try:
            while (job := self._jobs.get()) is not None:
                with busy:
                    if self._is_stopping or job.is_cancelled:
                        job.error = Interrupted()
                    else:
                        job.run()
                job.done.release()
                del job
                while self._uses_one_thread and not (is_first or self._is_stopping):
                    self._wakeups.get()
        finally:
            self._jobs.put(None)

    @property
    def is_lost(self) -> bool:
        """Whether this is a forked child, which has none of the pool's threads."""
        return bool(self.busy_locks) and self not in _pools and not self._is_stopping

    def forget_threads(self) -> None:
        """In a forked child, drop the parent's jobs so that the pool can be used again."""
        self._jobs, self._wakeups, self.busy_locks = queue.SimpleQueue(), queue.SimpleQueue(), {}

    def stop(self) -> None:
        """Start no more jobs. Each thread ends when its own does."""
        self._is_stopping = True
        self.use_one_thread(False)
        self._jobs.put(None)
        _pools.discard(self)

    def __enter__(self) -> ThreadPool:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        was_stopped = self._is_stopping
        self.stop()
        if kind is KeyboardInterrupt:
            interrupt(thread for thread, busy in self.busy_locks.items() if busy.locked())
        elif not was_stopped:
            join_all(self.busy_locks, STOP_SECONDS)


_pools: set[ThreadPool] = set()
_paused: list[threading.Lock] = []


@atexit.register
def _stop_pools() -> None:
    """This runs before `storage.threads` waits for the threads, as it is registered later."""
    for pool in _pools.copy():
        pool.stop()


def _pause_pools() -> None:
    """Fork between jobs, or the child could inherit a lock that a reading thread holds."""
    deadline = time.monotonic() + FORK_SECONDS
    for pool in _pools.copy():
        locks = pool.busy_locks.copy()
        if threading.current_thread() not in locks:
            for busy in locks.values():
                if busy.acquire(timeout=max(0.0, deadline - time.monotonic())):
                    _paused.append(busy)


def _resume_pools() -> None:
    while _paused:
        _paused.pop().release()


def _forget_pools() -> None:
    _paused.clear()
    _pools.clear()


os.register_at_fork(
    before=_pause_pools, after_in_parent=_resume_pools, after_in_child=_forget_pools
)
