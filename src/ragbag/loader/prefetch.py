"""Threads that read steps ahead of the consumer. They change speed, and never results."""

from __future__ import annotations

import atexit
import collections
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator

from ragbag.batch.columns import Batch

# Waking a thread costs as much as reading a small batch, so a task is many batches.
TASK_BYTES = 8 * 2**20
MIN_TASK_SECONDS, MAX_TASK_SECONDS = 0.001, 0.01
MAX_TASK_STEPS = 512
MAX_GROWTH = 8
TASKS_FOR_EACH_THREAD = 2  # one running and one ready, so that no thread waits for the consumer
MAX_BYTES_AHEAD = 512 * 2**20
MAX_POSSIBLE_BYTES = 128 * 2**20
STOP_SECONDS = 0.5
"""How long to wait for a thread that is inside a slow read. It ends by itself afterwards."""
EXIT_SECONDS = 5.0


class Task:
    """Some consecutive steps. Reading fills in the rest."""

    def __init__(self, first: int, stop: int) -> None:
        self.first, self.stop = first, stop
        self.batches: list[Batch] = []
        """Fewer than were asked for if the epoch ends here, or if `error` follows them."""
        self.sizes: list[int] = []
        self.nbytes = 0
        self.possible_bytes = 0
        """What as many records might take elsewhere in the data."""
        self.makes_objects = False
        """Strings and lists are made under the GIL, and best freed while still in the cache."""

        self.seconds = 0.0
        self.most_ahead = sys.maxsize
        """A limit on the steps that later tasks hold in all."""
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()


Read = Callable[[Task], None]


def read_ahead(read: Read, first: int, steps: int | None, threads: int) -> Generator[Task]:
    """Finished tasks, in order, from step `first` up to `steps` or to the first short task."""
    # One batch comes first: it is wanted at once, and it shows what a step costs. Even it is read
    # in a thread, so that no map sees the consumer's thread-local settings, such as autocast.
    task = Task(first, first + 1)
    pending: collections.deque[Task] = collections.deque()
    crew = _Crew(read, threads)
    try:
        crew.give(task)
        task.done.acquire()
        while task.error is None and len(task.batches) == task.stop - task.first:
            size, depth = _next_size(task, threads)
            start = (pending[-1] if pending else task).stop
            while len(pending) < depth and (steps is None or start < steps):
                # Smaller tasks near the end keep every thread busy until then.
                share = size if steps is None else max(size // 4, (steps - start) // threads, 1)
                pending.append(Task(start, start + min(size, share)))
                crew.give(pending[-1])
                start = pending[-1].stop
            yield task
            if not pending:
                return
            task = pending.popleft()
            if crew.is_lost:  # this is a forked child, which has none of the parent's threads
                crew, task = _Crew(read, threads), Task(task.first, task.stop)
                pending.clear()
                crew.give(task)
            task.done.acquire()
        yield task
    finally:
        crew.stop(STOP_SECONDS)


def _next_size(task: Task, threads: int) -> tuple[int, int]:
    """The steps in a task, and the tasks to keep ahead, judging by one that has finished."""
    steps, nbytes = len(task.batches), task.nbytes + 1
    seconds = task.seconds + 1e-9
    wanted = max(0 if task.makes_objects else TASK_BYTES / nbytes, MIN_TASK_SECONDS / seconds)
    growth = min(MAX_GROWTH, wanted, MAX_TASK_SECONDS / seconds)
    # Small records may be followed by huge ones, which a long task would read all at once.
    growth = min(growth, MAX_POSSIBLE_BYTES / (task.possible_bytes + 1))
    ahead = min(task.most_ahead, MAX_BYTES_AHEAD * steps // nbytes)
    depth = max(1, min(TASKS_FOR_EACH_THREAD * threads + 1, ahead))
    return max(1, min(MAX_TASK_STEPS, round(steps * growth), ahead // depth)), depth


def _run(read: Read, task: Task) -> None:
    started = time.perf_counter()
    try:
        read(task)
    except BaseException as error:
        task.error = error
    task.seconds = time.perf_counter() - started


class _Crew:
    """Threads that start as tasks arrive, and last until `stop`."""

    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size = read, size
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._is_stopping = False
        self.busy_locks: dict[threading.Thread, threading.Lock] = {}
        self.is_lost = False

    def give(self, task: Task) -> None:
        self._tasks.put(task)
        if len(self.busy_locks) < self._size:
            busy = threading.Lock()
            thread = threading.Thread(target=self._work, args=(busy,), name="ragbag", daemon=True)
            _crews.add(self)
            thread.start()
            self.busy_locks[thread] = busy

    def _work(self, busy: threading.Lock) -> None:
        while (task := self._tasks.get()) is not None:
            with busy:
                if self._is_stopping:
                    task.error = RuntimeError("the interpreter is shutting down")
                else:
                    _run(self._read, task)
            task.done.release()
            del task
        self._tasks.put(None)

    def stop(self, patience: float) -> None:
        if self.is_lost or self._is_stopping:
            return
        self._is_stopping = True
        self._tasks.put(None)
        deadline = time.monotonic() + patience
        # The garbage collector can close an abandoned iterator from one of its own threads.
        for thread in self.busy_locks.keys() - {threading.current_thread()}:
            thread.join(max(0.0, deadline - time.monotonic()))
        _crews.discard(self)


_crews: set[_Crew] = set()
_paused: list[threading.Lock] = []


@atexit.register
def _stop_crews() -> None:
    """A thread that is still inside native code when Python ends can crash the process."""
    for crew in _crews.copy():
        crew.stop(EXIT_SECONDS)


def _pause_crews() -> None:
    """Fork between tasks, or the child could inherit a lock that a reading thread holds."""
    deadline = time.monotonic() + EXIT_SECONDS
    for crew in _crews.copy():
        locks = crew.busy_locks.copy()
        if threading.current_thread() not in locks:
            for busy in locks.values():
                if busy.acquire(timeout=max(0.0, deadline - time.monotonic())):
                    _paused.append(busy)


def _resume_crews() -> None:
    while _paused:
        _paused.pop().release()


def _forget_crews() -> None:
    _paused.clear()
    while _crews:
        _crews.pop().is_lost = True


os.register_at_fork(
    before=_pause_crews, after_in_parent=_resume_crews, after_in_child=_forget_crews
)
