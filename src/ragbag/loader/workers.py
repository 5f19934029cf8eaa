"""`Loader(workers=)`: reading in other processes, so that a map's Python has several cores.

A request holds all that decides its batches, random draws included, so it does not matter which
process reads it. The loader's threads do the rest of their work as they do without workers.
"""

from __future__ import annotations

from typing import NamedTuple, Self

from ragbag.batch import allowance
from ragbag.batch.columns import Batch
from ragbag.dataset.views import View
from ragbag.loader.fetch_ahead import Announcement, FetchAhead
from ragbag.source import Request, Source
from ragbag.turns import add_seconds, take_seconds
from ragbag.workers import WorkerPool


class _Call(NamedTuple):
    request: Request
    allowed_bytes: float
    announcements: tuple[Announcement, ...]


class _Answer(NamedTuple):
    batches: list[Batch]
    allocated_bytes: int
    seconds_in_maps: float


class _Worker:
    """Each process has a copy of this."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._windows_seen: set[int] = set()

    def __call__(self, call: _Call) -> _Answer:
        # A worker holds the same files of the cache as its parent, and lets go of the same.
        for window, sample in call.announcements:
            if window not in self._windows_seen:
                self._windows_seen.add(window)
                self._source.expect(sample)
        take_seconds()
        limit = allowance.Allowance(call.allowed_bytes)
        with limit:
            batches = self._source.read(call.request)
        return _Answer(batches, limit.used, sum(take_seconds()))


class SourceInWorkers(View):
    """The same records, read by processes that last for one loop.

    Starting them anew for each loop lets a map see what the program has changed since the last.
    """

    def __init__(self, inner: Source, fetch_ahead: FetchAhead, count: int) -> None:
        super().__init__(inner)
        self._fetch_ahead, self._pool = fetch_ahead, WorkerPool(_Worker(inner), count)
        self.threads = self._pool.capacity
        """How many must read at once to keep every worker busy."""

    def read(self, request: Request) -> list[Batch]:
        answer = self._pool.call(_Call(request, allowance.remaining(), self._fetch_ahead.latest))
        add_seconds(answer.seconds_in_maps)
        allowance.charge(answer.allocated_bytes)
        return answer.batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.close()
