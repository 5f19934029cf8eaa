"""One pass over an epoch, and its count of what the consumer has been given."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import NamedTuple

from ragbag.batch.columns import Batch
from ragbag.loader.cursor import Cursor, Leg
from ragbag.loader.prefetch import read_ahead
from ragbag.loader.reader import Reader
from ragbag.loader.stats import Stats


class Run:
    def __init__(self, start: Cursor, reader: Reader) -> None:
        self.start, self._reader = start, reader
        self._first = self._step = start.legs[-1].steps
        self.is_running = True
        self.is_complete = False
        self.is_compared = False
        """Whether other ranks have been told where it ended."""
        self._began = time.perf_counter()
        self._ended = self._waited = 0.0
        # Records are counted a task at a time, to keep the work for each batch small.
        self._task_first, self._task_sizes, self._records_before = self._first, [0], 0

    def batches(self, threads: int) -> Iterator[Batch]:
        reader, asked = self._reader, self._began
        tasks = read_ahead(reader, self._first, reader.plan.known_steps, threads)
        try:
            reader.delivery.start()
            with contextlib.closing(tasks):
                for task in tasks:
                    self._waited += time.perf_counter() - asked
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
    def is_peek(self) -> bool:
        """Whether the consumer took one batch at most, as `next(iter(loader))` does."""
        return self.delivered <= 1 and not self.is_complete

    @property
    def has_failed(self) -> bool:
        """Whether the run ended before its first batch."""
        return not (self.delivered or self.is_running or self.is_complete)

    def cursor(self) -> Cursor:
        if self.is_complete or self._step >= self._reader.plan.steps:
            return Cursor(self.start.epoch + 1)
        *earlier, leg = self.start.legs
        return dataclasses.replace(self.start, legs=(*earlier, Leg(leg.batching, self._step)))

    def stats(self) -> Stats:
        records = self._records_before + sum(self._task_sizes[: self._step - self._task_first])
        seconds = (self._ended or time.perf_counter()) - self._began
        return Stats(records, self.delivered, seconds, self._waited)


class Outer(NamedTuple):
    """A run that was still open when another began, and what it had delivered by then."""

    run: Run
    delivered: int

    @property
    def has_gone_on(self) -> bool:
        return self.run.delivered > self.delivered or self.run.is_complete

    def is_back_after(self, inner: Run) -> bool:
        """Whether the consumer has returned to it, or did no more than peek meanwhile."""
        was_peek = inner.is_peek and not inner.is_running
        return self.has_gone_on or (was_peek and self.run.is_running)
