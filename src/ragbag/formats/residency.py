"""Which of a dataset's files are mapped, when they come through the cache or are very many.

A file is loaded when a read needs it, or ahead of that on a hint. It stays in the cache for as long
as anything holds its Shard: a read in progress, or this class, which decides when to let go.
"""

from __future__ import annotations

import collections
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from ragbag.errors import LimitError
from ragbag.formats.shard import Shard
from ragbag.storage.background import Background
from ragbag.storage.cache import cache_limit
from ragbag.storage.mapping import most_mapped_files
from ragbag.storage.sizes import format_size
from ragbag.storage.threads import TRANSFERS

SHARE_FOR_STRAYS = 8
"""Of the cache, for files that no hint named. The Loader's two windows take a quarter each."""

IDLE_SECONDS = 1.0

_fetching = Background("ragbag-fetch", TRANSFERS)
_everyone: weakref.WeakValueDictionary[int, Residency] = weakref.WeakValueDictionary()


class TooScatteredError(LimitError):
    """One read needs more files than can be held at once."""


class Residency:
    def __init__(self, load: Callable[[int], Shard]) -> None:
        """`load` is a method of the source, which this must not keep alive."""
        self._load = weakref.WeakMethod(load)
        self.room = cache_limit()
        self.uses_cache = False
        self._costs: dict[int, int] = {}
        self._total = self._held_bytes = 0
        self._held: collections.OrderedDict[int, Shard] = collections.OrderedDict()
        self._alive: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()
        self._hints: collections.deque[set[int]] = collections.deque(maxlen=2)
        self._ahead: set[int] = set()
        self._last_file, self.last_used = -2, 0.0
        self.everything: list[Shard] | None = None
        """Once all files are held, a read need not work out which it touches."""

        self._make_locks()
        _everyone[id(self)] = self

    def _make_locks(self) -> None:
        self._lock = threading.RLock()
        self._loading: dict[int, threading.Lock] = {}

    def add(self, number: int, cost: int) -> None:
        """Take charge of a file, which takes `cost` bytes of the cache."""
        with self._lock:
            self._costs[number] = cost
            self._total += cost
            self.uses_cache |= cost > 0
            self.everything = None

    @property
    def _fits(self) -> bool:
        return self._total <= self.room and len(self._costs) <= most_mapped_files()

    def pin(self, numbers: list[int]) -> list[Shard]:
        """These files, in rising order, which stay mapped for as long as the result lives."""
        numbers = [number for number in numbers if number in self._costs]
        if not numbers:
            return []
        last, self._last_file = self._last_file, numbers[-1]
        if numbers[-1] == last + 1 and not any(last + 1 in hint for hint in self._hints):
            self._read_ahead(last + 2)
        try:
            with self._lock:
                for number in numbers:
                    self._held.move_to_end(number)
                return [self._held[number] for number in numbers]
        except KeyError:
            return self._pin_missing(numbers)

    def _pin_missing(self, numbers: list[int]) -> list[Shard]:
        size = sum(self._costs[number] for number in numbers)
        is_much = size > self.room * 3 // 4 or len(numbers) > most_mapped_files()
        if is_much and len(numbers) > 1 and not self._fits:
            raise TooScatteredError(
                f"one read needs {len(numbers)} files ({format_size(size)} of the cache) at once. "
                "Read records that lie closer together, or raise RAGBAG_CACHE_LIMIT."
            )
        missing = [number for number in numbers if number not in self._held]
        self._fetch(reversed(missing[1:]), is_urgent=True)
        return [self.get(number) for number in numbers]

    def expect(self, numbers: list[int]) -> None:
        """Fetch these files, and keep them until two more hints have come."""
        numbers = [number for number in numbers if number in self._costs]
        with self._lock:
            self.last_used = time.monotonic()
            if self._fits or sum(map(self._costs.__getitem__, numbers)) <= self.room:
                self._hints.append(set(numbers))
                self._ahead = set()
                self._trim()
                self._fetch(numbers)

    def _read_ahead(self, first: int) -> None:
        """A reader that has moved on to the next file is likely to keep going."""
        ahead, size = [], 0
        for number in range(first, first + TRANSFERS):
            size += self._costs.get(number, 0)
            if number in self._costs and size <= self.room // 4:
                ahead.append(number)
        with self._lock:
            self._hints.clear()
            self._ahead = {first - 1, *ahead}
        self._fetch(ahead)

    def _is_wanted(self, number: int) -> bool:
        return number in self._ahead or any(number in hint for hint in tuple(self._hints))

    def _fetch(self, numbers: Iterable[int], *, is_urgent: bool = False) -> None:
        for number in numbers if self.uses_cache else ():
            if number not in self._held:
                _fetching.submit(self._fetch_one, number, is_urgent, first=is_urgent)

    def _fetch_one(self, number: int, is_urgent: bool) -> None:
        if is_urgent or self._is_wanted(number):
            self.get(number)

    def mapped(self, number: int) -> Shard | None:
        return self._alive.get(number)

    def get(self, number: int) -> Shard:
        with self._loading.setdefault(number, threading.Lock()):
            # While a read holds the old Shard, the kernels' table must go on pointing to it.
            shard = self._alive.get(number)
            if shard is None:
                self._make_way(self._costs[number])
                load = self._load()
                assert load is not None
                shard = self._alive[number] = load(number)
        with self._lock:
            if number not in self._held:
                self._held[number] = shard
                self._held_bytes += self._costs[number]
                self._trim()
        return shard

    def _trim(self) -> None:
        if self._fits:
            if len(self._held) == len(self._costs):
                self.everything = list(self._held.values())
            return
        while len(self._held) > most_mapped_files():
            self._let_go(next(iter(self._held)))
        if self._total > self.room:
            strays = [number for number in self._held if not self._is_wanted(number)]
            size = sum(self._costs[number] for number in strays)
            for number in strays[:-1]:
                if size <= self.room // SHARE_FOR_STRAYS:
                    break
                size -= self._costs[number]
                self._let_go(number)

    def _let_go(self, number: int) -> None:
        del self._held[number]
        self._held_bytes -= self._costs[number]

    def _make_way(self, cost: int) -> None:
        """Datasets that this process has stopped reading give up their files to this one."""
        everyone = [each for reference in _everyone.valuerefs() if (each := reference())]
        is_full = sum(each._held_bytes for each in everyone) + cost > self.room * 3 // 4
        if is_full or sum(len(each._held) for each in everyone) > most_mapped_files():
            for other in everyone:
                if other is not self and time.monotonic() - other.last_used > IDLE_SECONDS:
                    with other._lock:
                        other.everything, other._held_bytes = None, 0
                        other._held.clear()


def _after_fork() -> None:
    for residency in _everyone.values():
        residency._make_locks()


os.register_at_fork(after_in_child=_after_fork)
