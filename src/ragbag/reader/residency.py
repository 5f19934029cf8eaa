"""Which of a dataset's parts are loaded, when they come through the cache or are very many.

A part is loaded when a read needs it, or ahead of that on a hint. It stays in the cache for as long
as anything holds its Shard: a read in progress, or this class, which decides when to let go.
"""

from __future__ import annotations

import collections
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from ragbag.cpus import usable_cpus
from ragbag.reader.backend import Shard
from ragbag.storage.background import Background
from ragbag.storage.cache import cache_limit
from ragbag.storage.mapping import mappings_to_free, most_mapped_files
from ragbag.storage.threads import TRANSFERS

SHARE_FOR_STRAYS = 8
"""Of the cache, for files that no hint named. The Loader's two windows take a quarter each."""

IDLE_SECONDS = 1.0
READS_AT_ONCE = 16
"""That many threads may each hold parts that are not kept here."""

_fetching = Background("ragbag-fetch", TRANSFERS)
_decoding = Background("ragbag-decode", usable_cpus())
_everyone: weakref.WeakValueDictionary[int, Residency] = weakref.WeakValueDictionary()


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
        self._last_file, self._last_used = -2, 0.0
        self._everything: list[Shard] | None = None
        self._loader = _decoding
        self._make_locks()
        _everyone[id(self)] = self

    def _make_locks(self) -> None:
        self._lock = threading.RLock()
        self._loading: dict[int, threading.Lock] = {}

    def add(self, number: int, cost: int, *, is_remote: bool) -> None:
        """Take charge of a part, which takes `cost` bytes of the cache."""
        with self._lock:
            self._costs[number] = cost
            self._total += cost
            self.uses_cache |= cost > 0
            self._everything = None
            self._loader = _fetching if is_remote else self._loader

    def offer(self, number: int, shard: Shard) -> None:
        """Keep a part that happens to be loaded already, if there is room."""
        if self.fits:
            self._alive[number] = shard
            self.get(number)

    @property
    def fits(self) -> bool:
        return self._total <= self.room and len(self._costs) <= most_mapped_files()

    def groups(self, numbers: list[int]) -> list[int]:
        """A group number for each of these parts, such that one read can hold each group."""
        groups, group, count, size = [], 0, 0, 0
        for number in numbers:
            cost = self._costs.get(number, 0)
            is_full = (
                size + cost > self.room * 3 // 4 or count >= most_mapped_files() // READS_AT_ONCE
            )
            if count and is_full:
                group, count, size = group + 1, 0, 0
            count, size = count + (number in self._costs), size + cost
            groups.append(group)
        return groups

    def all_held(self) -> list[Shard] | None:
        """Once all parts are held, a read need not work out which it touches."""
        self._last_used = time.monotonic()
        return self._everything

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
        missing = [number for number in numbers if number not in self._held]
        self._fetch(reversed(missing[1:]), is_urgent=True)
        return [self.get(number) for number in numbers]

    def expect(self, numbers: list[int]) -> None:
        """Fetch these files, and keep them until two more hints have come."""
        numbers = [number for number in numbers if number in self._costs]
        with self._lock:
            self._last_used = time.monotonic()
            if self.fits or sum(map(self._costs.__getitem__, numbers)) <= self.room:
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
                self._loader.submit(self._fetch_one, number, is_urgent, first=is_urgent)

    def _fetch_one(self, number: int, is_urgent: bool) -> None:
        if is_urgent or self._is_wanted(number):
            self.get(number)

    def mapped(self, number: int) -> Shard | None:
        return self._alive.get(number)

    def get(self, number: int) -> Shard:
        if self._everything and (shard := self._held.get(number)) and not shard.successor:
            return shard  # with no lock, as a read may ask for hundreds of parts
        with self._loading.setdefault(number, threading.Lock()):
            # While a read holds the old Shard, the kernels' table must go on pointing to it.
            shard = self._alive.get(number)
            if shard is None:
                self._make_way(self._costs[number])
                shard = self._alive[number] = self._loaded(number)
        with self._lock:
            if number not in self._held:
                if 0 < (estimate := self._costs[number]) < shard.size:
                    self._costs[number], self._total = (
                        shard.size,
                        self._total + shard.size - estimate,
                    )
                self._held[number] = shard
                self._held_bytes += self._costs[number]
                self._trim()
        return shard

    def reload(self, number: int) -> None:
        """Load a part anew, though reads may still hold the old Shard."""
        with self._loading.setdefault(number, threading.Lock()):
            old, new = self._alive.get(number), self._loaded(number)
            if old is not None:  # those reads now follow the table to the new one
                old.successor = new
            self._alive[number] = new

    def _loaded(self, number: int) -> Shard:
        load = self._load()
        assert load is not None
        return load(number)

    def _trim(self) -> None:
        for _ in range(min(mappings_to_free(), len(self._held) - 1)):
            self._let_go(next(iter(self._held)))
        if self.fits:
            if len(self._held) == len(self._costs):
                self._everything = list(self._held.values())
            return
        if self._total > self.room:
            strays = [number for number in self._held if not self._is_wanted(number)]
            size = sum(self._costs[number] for number in strays)
            for number in strays[:-1]:
                if size <= self.room // SHARE_FOR_STRAYS:
                    break
                size -= self._costs[number]
                self._let_go(number)

    def _let_go(self, number: int) -> None:
        self._everything = None
        del self._held[number]
        self._held_bytes -= self._costs[number]

    def _make_way(self, cost: int) -> None:
        """Datasets that this process has stopped reading give up their files to this one."""
        everyone = [each for reference in _everyone.valuerefs() if (each := reference())]
        is_full = sum(each._held_bytes for each in everyone) + cost > self.room * 3 // 4
        if is_full or mappings_to_free():
            for other in everyone:
                if other is not self and time.monotonic() - other._last_used > IDLE_SECONDS:
                    with other._lock:
                        other._everything, other._held_bytes = None, 0
                        other._held.clear()


def _after_fork() -> None:
    for residency in _everyone.values():
        residency._make_locks()


os.register_at_fork(after_in_child=_after_fork)
