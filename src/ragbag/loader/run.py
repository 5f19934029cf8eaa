"""One loop over an epoch, and its count of what the consumer has been given."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from ragbag.batch.columns import Batch
from ragbag.loader.contention import Contention
from ragbag.loader.cursor import Cursor
from ragbag.loader.delivery import Share
from ragbag.loader.prefetch import ReadAhead
from ragbag.loader.reader import Reader
from ragbag.loader.stats import Stats


class Run:
    def __init__(self, start: Cursor, reader: Reader, workers: int) -> None:
        self.start, self._reader, self._workers = start, reader, workers
        self._first = self._step = start.stages[-1].steps
        self.is_running = True
        self.is_complete = False
        self.is_compared = False
        """Whether other ranks have been told where it ended."""
        self._began = time.perf_counter()
        self._ended = self._waited = self._in_turn = self._in_threads = 0.0
        # Records are counted a task at a time, to keep the work for each batch small.
        self._task_first, self._task_sizes, self._records_before = self._first, [0], 0

    def batches(self, threads: int, contention: Contention) -> Iterator[Batch]:
        reader, asked = self._reader, self._began
        ahead = ReadAhead(reader, threads, contention, has_map=reader.facts.has_map)
        tasks = ahead.tasks(self._first, reader.epoch.schedule.known_steps)
        try:
            ranks = self.start.stages[-1].batching.ranks
            reader.delivery.start(Share(reader.rank, ranks, reader.epoch.schedule.ends_full))
            with contextlib.closing(tasks):
                for task in tasks:
                    self._waited += time.perf_counter() - asked
                    self._in_turn += task.seconds_in_turn
                    self._in_threads += task.seconds_out_of_turn / threads
                    self._records_before += sum(self._task_sizes)
                    self._task_first, self._task_sizes = task.first, task.sizes
                    for batch in reader.delivery.hand_over(task.batches):
                        self._step += 1
                        yield batch
                    if task.error is not None:
                        raise task.error
                    task.batches = []
                    asked = time.perf_counter()
            self.is_complete = True
        finally:
            self.is_running, self._ended = False, time.perf_counter()

    @property
    def delivered(self) -> int:
        return self._step - self._first

    @property
    def steps_left(self) -> int:
        return max(0, self._reader.epoch.schedule.steps - self._step)

    @property
    def is_peek(self) -> bool:
        """Whether the consumer took one batch at most, as `next(iter(loader))` does."""
        return self.delivered <= 1 and not self.is_complete

    @property
    def has_failed(self) -> bool:
        """Whether the run ended before its first batch."""
        return not (self.delivered or self.is_running or self.is_complete)

    def cursor(self) -> Cursor:
        if self.is_complete or not self.steps_left:
            return Cursor(self.start.epoch + 1)
        return self.start.at_step(self._step)

    def stats(self) -> Stats:
        records = self._records_before + sum(self._task_sizes[: self._step - self._task_first])
        seconds = (self._ended or time.perf_counter()) - self._began
        in_maps = self._in_turn, self._in_threads
        return Stats(records, self.delivered, seconds, self._waited, *in_maps, self._workers)
