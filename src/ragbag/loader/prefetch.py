"""Threads that read steps ahead of the consumer. They change speed, and never results."""

from __future__ import annotations

import collections
import math
import sys
import time
from collections.abc import Callable, Generator

from ragbag.batch import allowance
from ragbag.batch.columns import Batch
from ragbag.loader.contention import Contention
from ragbag.loader.pool import PoolWork, ThreadPool
from ragbag.storage.threads import Interrupted
from ragbag.turns import take_seconds

# Each task holds the GIL for about 0.1 ms and passes it between threads, so a task is many batches.
TASK_BYTES, MAX_TASK_BYTES = 8 * 2**20, 32 * 2**20
MIN_TASK_SECONDS, MAX_TASK_SECONDS = 0.003, 0.01
FEWEST_LONG_TASKS = 24
"""Memory is slow the first time that it is used. So a task passes TASK_BYTES only if each thread
will have this many, which then reuse the same memory."""
OBJECT_TASK_SECONDS = 0.001
"""Strings and lists are best freed while still in the CPU's cache, so their tasks are short."""
SECONDS_FOR_EACH_ORIGIN = 0.0002
"""A read costs some Python for each dataset in a mix, so a mix of many gets long tasks at once."""
MAX_TASK_STEPS = 512
MAX_GROWTH = 8
TASKS_FOR_EACH_THREAD = 2  # one running and one ready, so that no thread waits for the consumer
MAX_BYTES_AHEAD = 512 * 2**20
MAX_OBJECT_BYTES_AHEAD, COPYING_RATE = 64 * 2**20, 1e9
"""Large `bytes` that are only copied come at over this many bytes a second. With more of them
ahead, malloc gives its memory back and faults it in again, which doubles the cost."""
MAX_POSSIBLE_BYTES = 128 * 2**20
ALLOWED_OVER_PEAK, PEAK_DECAY = 2, 0.9
"""A task may always allocate twice as much for each step as recent tasks did at most."""


class Task(PoolWork):
    """Some consecutive steps. Reading fills in the rest."""

    def __init__(self, read: Read, first: int, stop: int, allowed_bytes: float = math.inf) -> None:
        super().__init__()
        self._read, self.first, self.stop = read, first, stop
        self.allowance = allowance.Allowance(allowed_bytes)
        self.batches: list[Batch] = []
        """Fewer than were asked for if the epoch ends here, or if `error` follows them."""
        self.sizes: list[int] = []
        self.nbytes = 0
        self.possible_bytes = 0
        """What as many records might take elsewhere in the data."""
        self.origins = 1
        self.makes_objects = False
        """Whether the batches have lists, such as of strings."""
        self.most_ahead = sys.maxsize
        """A limit on the steps that later tasks hold in all."""
        self.is_alone = False
        """Whether it was made while one thread was to read alone."""
        self.began = self.seconds = self.cpu_seconds = 0.0
        self.seconds_in_turn = self.seconds_out_of_turn = 0.0

    def work(self) -> None:
        self.began, cpu_before = time.perf_counter(), time.thread_time()
        try:
            with self.allowance:
                self._read(self)
        finally:
            self.seconds = time.perf_counter() - self.began
            self.cpu_seconds = time.thread_time() - cpu_before
            self.seconds_in_turn, self.seconds_out_of_turn = take_seconds()


Read = Callable[[Task], None]


class ReadAhead:
    """Divides one loop's steps into tasks, and keeps enough of them under way."""

    def __init__(self, read: Read, threads: int, contention: Contention, *, has_map: bool) -> None:
        self._read, self._threads, self._contention = read, threads, contention
        self._has_map = has_map
        self._pool = ThreadPool(threads)
        self._pending: collections.deque[Task] = collections.deque()
        self._peak_bytes = 0.0

    def tasks(self, first: int, steps: int | None) -> Generator[Task]:
        """Finished tasks, in order, from step `first` up to `steps` or to the first short task."""
        self._contention.drop_sample()
        with self._pool:
            task = self._read_in_thread(first)
            while task.error is None and len(task.batches) == task.stop - task.first:
                is_alone = self._is_best_alone(task)
                # A map must not see the consumer's thread-local settings, such as autocast.
                consumer_reads = is_alone and not self._has_map
                if not consumer_reads:
                    self._submit_after(task, steps, is_alone=is_alone)
                yield task
                if self._pending:
                    task = self._next_pending()
                elif consumer_reads and task.stop != steps:
                    task = self._read_here(task.stop)
                else:
                    return
            yield task

    def _is_best_alone(self, finished: Task) -> bool:
        contention = self._contention
        if self._threads == 1 or not (self._has_map or finished.makes_objects):
            return False
        if finished.is_alone == contention.reads_alone:
            times = finished.began, finished.seconds, finished.cpu_seconds
            contention.note(len(finished.batches), *times)
        self._pool.use_one_thread(contention.reads_alone)
        return contention.reads_alone

    def _submit_after(self, finished: Task, steps: int | None, *, is_alone: bool) -> None:
        pending, threads = self._pending, self._threads
        size, depth = _next_size(finished, threads, steps)
        used = finished.allowance.used / len(finished.batches)
        self._peak_bytes = max(PEAK_DECAY * self._peak_bytes, used)
        start = (pending[-1] if pending else finished).stop
        while len(pending) < depth and (steps is None or start < steps):
            # Smaller tasks near the end keep every thread busy until then.
            share = size if steps is None else max(size // 4, (steps - start) // threads, 1)
            count = min(size, share)
            allowed = max(MAX_BYTES_AHEAD / depth, ALLOWED_OVER_PEAK * self._peak_bytes * count)
            task = Task(self._read, start, start + count, allowed)
            task.is_alone = is_alone
            pending.append(task)
            self._pool.submit(task)
            start += count

    def _next_pending(self) -> Task:
        task = self._pending.popleft()
        if is_lost := self._pool.is_lost:
            self._pool.forget_threads()
        else:
            task.wait()
        if not (is_lost or isinstance(task.error, allowance.Exceeded | Interrupted)):
            return task
        # The rest of a longer task is divided anew, and so is all that follows it.
        while self._pending and (is_lost or task.stop - task.first > 1):
            self._pending.pop().is_cancelled = True
        return self._read_in_thread(task.first)

    def _read_in_thread(self, step: int) -> Task:
        """A batch that is wanted at once, whatever its size. It shows what a step costs now."""
        task = Task(self._read, step, step + 1)
        self._pool.submit(task)
        task.wait()
        return task

    def _read_here(self, step: int) -> Task:
        """Objects that the consumer makes itself are freed on the same core, and while young."""
        task = Task(self._read, step, step + 1)
        task.is_alone = True
        task.run()
        return task


def _next_size(task: Task, threads: int, epoch_steps: int | None) -> tuple[int, int]:
    """The steps in a task, and the tasks to keep ahead, judging by one that has finished."""
    steps, nbytes = len(task.batches), task.nbytes + 1
    seconds = task.seconds + 1e-9
    longest = max(MAX_TASK_SECONDS, SECONDS_FOR_EACH_ORIGIN * task.origins)
    stretch = longest / MAX_TASK_SECONDS
    if task.makes_objects:
        wanted = stretch * OBJECT_TASK_SECONDS / seconds
    else:
        share = (epoch_steps or math.inf) / (FEWEST_LONG_TASKS * threads * steps)
        for_time = min(MIN_TASK_SECONDS / seconds, MAX_TASK_BYTES / nbytes, share)
        wanted = max(TASK_BYTES / nbytes, stretch * for_time)
    growth = min(max(MAX_GROWTH, task.origins), wanted, longest / seconds)
    # Small records may be followed by files of huge ones, of which a long task would need many.
    growth = min(growth, MAX_POSSIBLE_BYTES / (task.possible_bytes + 1))
    is_copying = task.makes_objects and nbytes / seconds > COPYING_RATE
    bytes_ahead = min(MAX_BYTES_AHEAD, MAX_OBJECT_BYTES_AHEAD if is_copying else MAX_BYTES_AHEAD)
    ahead = min(task.most_ahead, bytes_ahead * steps // nbytes)
    depth = max(1, min(TASKS_FOR_EACH_THREAD * threads + 1, ahead))
    return max(1, min(MAX_TASK_STEPS, round(steps * growth), ahead // depth)), depth
