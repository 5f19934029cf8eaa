"""Finding the records of a view that come from the same stored record."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Origin, Route, Source

CHUNK_RECORDS = 2**18
MAX_ROUNDS = 8


class StoredNumbers:
    """Numbers stored records, alike for a file however often it was opened."""

    def __init__(self) -> None:
        self.count = 0
        self.has_file_twice = False
        self._files: dict[tuple[str, int], int] = {}
        self._origins: dict[int, tuple[Origin, Int64Array, Int64Array]] = {}

    def note(self, origin: Origin) -> tuple[Int64Array, Int64Array]:
        """The first record of each of its files, and what to add to the indices in each."""
        if id(origin) not in self._origins:
            placement = origin.facts.placement()
            bounds = np.unique(placement.starts if placement else [0, len(origin)])
            content = "" if placement else origin.facts.fingerprint()
            firsts = [
                self._first_number(origin.where(start) + content, count)
                for start, count in zip(bounds[:-1].tolist(), np.diff(bounds).tolist(), strict=True)
            ]
            self._origins[id(origin)] = origin, bounds[:-1], firsts - bounds[:-1]
        return self._origins[id(origin)][1:]

    def _first_number(self, place: str, count: int) -> int:
        if (place, count) in self._files:
            self.has_file_twice = True
        else:
            self._files[place, count] = self.count
            self.count += count
        return self._files[place, count]

    def of(self, route: Route) -> Int64Array:
        starts, shifts = self.note(route.origin)
        return route.indices + shifts[starts.searchsorted(route.indices, "right") - 1]


def _routes(source: Source) -> Iterator[tuple[Int64Array, Route]]:
    """Where every record comes from, some at a time, with their indices in the source."""
    for start in range(0, len(source), CHUNK_RECORDS):
        indices = np.arange(start, min(len(source), start + CHUNK_RECORDS))
        for route in source.route(indices.copy()):
            if len(route.indices):
                yield indices if route.rows is None else indices[route.rows], route


def _is_in_stored_order(source: Source, numbers: StoredNumbers) -> bool:
    """Whether each origin's records only rise, which shows with no memory that none repeats."""
    latest: dict[int, int] = {}
    for _, (origin, indices, _) in _routes(source):
        numbers.note(origin)
        if indices[0] <= latest.get(id(origin), -1) or (indices[1:] <= indices[:-1]).any():
            return False
        latest[id(origin)] = indices[-1]
    return not numbers.has_file_twice


def shares_with(source: Source, others: Iterable[Source]) -> Array:
    """For each record, whether it has a stored record in common with any of the others."""
    numbers, shares = StoredNumbers(), np.zeros(len(source), bool)
    held = [numbers.of(route) for other in others for _, route in _routes(other)]
    distinct = np.unique(np.concatenate([[-1], *held]))
    for indices, route in _routes(source):
        stored = numbers.of(route)
        shares[indices] |= distinct[distinct.searchsorted(stored, "right") - 1] == stored
    return shares


def repeat_groups(source: Source) -> Int64Array | None:
    """For each record, a number that all share which have a stored record in common.

    The numbers count from 0, in the order of each group's first record. None if nothing is shared.
    """
    numbers = StoredNumbers()
    if _is_in_stored_order(source, numbers):
        return None
    stored = np.concatenate([numbers.of(route) for _, route in _routes(source)])
    stored.sort()
    distinct = stored[np.append(True, stored[1:] != stored[:-1])]
    if len(distinct) == len(stored):
        return None
    del stored

    # Records that are side by side have several stored ones, through which groups may link up.
    first_sharer, first_holder = np.arange(len(source)), np.full(len(distinct), len(source))
    for _ in range(MAX_ROUNDS):
        is_settled = True
        for indices, route in _routes(source):
            places = distinct.searchsorted(numbers.of(route))
            is_settled &= np.array_equal(first_holder[places], first_sharer[indices])
            np.minimum.at(first_holder, places, first_sharer[indices])
            first_sharer[indices] = first_holder[places]
        if is_settled:
            is_first = first_sharer == np.arange(len(source))
            return None if is_first.all() else (np.cumsum(is_first) - 1)[first_sharer]
    return np.zeros(len(source), np.int64)  # such long chains are taken to link every record
