"""`WorkerPool`: calling one function in several processes."""

from __future__ import annotations

import collections
import contextlib
import itertools
import multiprocessing
import os
import queue
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Self, TypeVar

from ragbag.errors import Error
from ragbag.workers.channel import Channel
from ragbag.workers.child import Identity
from ragbag.workers.process import CHANNELS, WorkerProcess

MAX_WORKERS = 1024

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_pool_numbers = itertools.count()


class WorkerPool(Generic[Argument, Result]):
    """Processes that run `function`, which may be a lambda or a closure.

    They start at the first call, and end with `close` or with this process. They are forked,
    unless the program has chosen another start method in multiprocessing. Arguments and results
    are pickled, and an exception in the function is raised again in the caller.
    """

    def __init__(self, function: Callable[[Argument], Result], count: int) -> None:
        self._function, self._count, self._owner = function, count, os.getpid()
        self.capacity = count * CHANNELS
        """The calls that can be under way at once. That many keep every worker busy."""

        self._workers: list[WorkerProcess] = []
        self._idle: queue.SimpleQueue[tuple[WorkerProcess, Channel]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._stop = weakref.finalize(self, _stop, self._workers, self._owner)

    def call(self, argument: Argument) -> Result:
        """`function(argument)`, from a worker. Any number of threads may call this at once."""
        if os.getpid() != self._owner:  # this is a forked copy, and the workers are the parent's
            return self._function(argument)
        return self._receive(*self._send(argument))

    def map(self, arguments: Iterable[Argument]) -> Iterator[Result]:
        """The result for each argument, in order. At most `capacity` are made ahead.

        The pool is closed afterwards, as calls may still be under way if this ends early.
        """
        pending: collections.deque[tuple[WorkerProcess, Channel]] = collections.deque()
        try:
            for argument in arguments:
                is_full = len(pending) == self.capacity
                ready = [self._receive(*pending.popleft())] if is_full else []
                pending.append(self._send(argument))  # before the caller takes time over a result
                yield from ready
            while pending:
                yield self._receive(*pending.popleft())
        finally:
            self.close()
            for call in pending:
                self._release(*call)

    def _start(self) -> None:
        with self._lock:
            if not self._stop.alive:
                raise Error("the workers have been stopped.")
            if self._workers:
                return
            identities = [*itertools.product([next(_pool_numbers)], range(self._count))]
            try:
                if _should_fork() or not self._spawn(identities):
                    for who in identities:
                        self._workers.append(WorkerProcess(self._function, who))
            except BaseException:
                self._stop()
                raise
            for turn, worker in itertools.product(range(CHANNELS), self._workers):
                self._idle.put((worker, worker.channels[turn]))

    def _spawn(self, identities: list[Identity]) -> bool:
        """Whether the function could be sent to new interpreters. If not, none is left running."""
        import cloudpickle

        try:
            pickled = cloudpickle.dumps(self._function)
            for who in identities:
                self._workers.append(worker := WorkerProcess(None, who))
                worker.channels[0].send(pickled)
            for worker in self._workers:
                worker.answer(worker.channels[0])
        except Exception as error:
            channels = [channel for worker in self._workers for channel in worker.channels]
            _stop(self._workers, self._owner)
            for channel in channels:
                channel.close()
            message = f"workers are forked, as their work cannot be sent to spawned ones: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return bool(self._workers)

    def _send(self, argument: Argument) -> tuple[WorkerProcess, Channel]:
        self._start()
        worker, channel = self._idle.get()
        try:
            with contextlib.suppress(ConnectionError):  # receiving says that the worker died
                channel.send(argument)
        except BaseException:
            self._release(worker, channel)
            raise
        return worker, channel

    def _receive(self, worker: WorkerProcess, channel: Channel) -> Result:
        try:
            result: Result = worker.answer(channel)
        finally:
            self._release(worker, channel)
        return result

    def _release(self, worker: WorkerProcess, channel: Channel) -> None:
        """Only whoever holds a channel may close it, as descriptors are soon used again."""
        if not self._stop.alive:
            channel.close()
        self._idle.put((worker, channel))

    def close(self) -> None:
        """End the workers at once. Calls that are under way raise an error."""
        if os.getpid() != self._owner:
            return
        with self._lock, contextlib.suppress(queue.Empty):
            self._stop()
            for _ in range(self._idle.qsize()):
                self._release(*self._idle.get_nowait())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _should_fork() -> bool:
    """multiprocessing does not let a daemon, such as a worker of any pool, fork."""
    is_wanted = multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    return is_wanted and not multiprocessing.current_process().daemon


def _stop(workers: list[WorkerProcess], owner: int) -> None:
    if os.getpid() == owner:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.wait()
        workers.clear()
