"""Makes each epoch's plan, asking the source for the few facts that it needs."""

from __future__ import annotations

import hashlib
import itertools
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.batch.tensors import to_numpy
from ragbag.errors import SchemaError, UsageError
from ragbag.loader.cursor import PACK, RECORDS, Batching, Cursor
from ragbag.loader.grouping import GroupedPlan, Groups, group, padded_lengths
from ragbag.loader.hints import Hints
from ragbag.loader.lengths import read_lengths
from ragbag.loader.memory import usable_memory
from ragbag.loader.order import Order, Shuffled, key_of, weighted
from ragbag.loader.plan import Plan, StoredPlan, deal_for
from ragbag.loader.ranks import Ranks
from ragbag.loader.windows import WINDOW_BYTES, Windows, window_bytes
from ragbag.schema.dtypes import Array
from ragbag.source import Placement, Source, is_counted, where

ASSUMED_RANKS_PER_MACHINE = 8
ASSUMED_RECORD_BYTES = 1024
SHARE_OF_MEMORY = 2
"""Half of the memory is left for the program itself."""


class Planner:
    """Holds what every epoch of a loader shares. A pickled copy works the rest out again."""

    def __init__(self, source: Source, shuffle: bool | str, seed: int, weights: Any) -> None:
        self.source, self.shuffle, self.seed = source, shuffle, seed
        self._weights = weights
        self._running_total = None if weights is None else _running_total(weights, len(source))
        self._lengths: dict[str, Array] = {}
        self._groups: dict[Batching, Groups] = {}
        self._latest: tuple[Any, Plan, Windows | None] | None = None
        self._stored_windows: Windows | None = None
        if shuffle is True:
            _refuse_thrashing(source.facts.placement())

    def __reduce__(self) -> Any:
        return Planner, (self.source, self.shuffle, self.seed, self._weights)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What two runs must share for one to continue the other."""
        total, data = self._running_total, hashlib.sha256(self.source.facts.fingerprint().encode())
        if self.shuffle == "window":  # this order follows the files' bounds and sizes
            placement = self._placement()
            data.update(np.append(placement.starts, placement.sizes).data)
            data.update(b"local" if placement.room is None else b"cached")
        return {
            "records": len(self.source),
            "dataset": data.hexdigest()[:16],
            "shuffle": self.shuffle,
            "seed": self.seed,
            "weights": None if total is None else hashlib.sha256(total.data).hexdigest()[:16],
        }

    def heaviest_record(self) -> int:
        """The mean bytes of a record in the file where that is most; 0 while it is unknown."""
        return self._heaviest_record if is_counted(self.source) else 0

    @cached_property
    def _heaviest_record(self) -> int:
        placement = self._placement()
        return int((placement.sizes // np.diff(placement.starts).clip(1)).max(initial=0))

    def window_for(self, batching: Batching, ranks: Ranks) -> int:
        """The bytes in a window here, or 0 where the order needs none."""
        if self.shuffle is True or (not self.shuffle and batching.kind == RECORDS):
            return 0
        placement = self._placement()
        if not self.shuffle and not _overflows(placement):
            return 0
        sharing = 1 if ranks.per_machine else min(batching.lanes, ASSUMED_RANKS_PER_MACHINE)
        return window_bytes(placement, _room(placement) // sharing)

    def plan(self, cursor: Cursor) -> tuple[Plan, Hints]:
        """The plan of the cursor's last leg."""
        wanted = cursor.epoch, cursor.window, cursor.legs[:-1], cursor.legs[-1].batching
        if self._latest is None or self._latest[0] != wanted:
            plan, windows = self._first_plan(cursor)
            for before, leg in itertools.pairwise(cursor.legs):
                order, origin = plan.rest(min(before.steps, plan.steps))
                try:
                    plan = self._plan_of(order, leg.batching, cursor.epoch, origin)
                except UsageError as error:
                    raise UsageError(
                        f"in what is left of epoch {cursor.epoch}, {error} To leave those records "
                        f"out this once, call loader.set_epoch({cursor.epoch + 1})."
                    ) from None
            self._latest = wanted, plan, windows
        _, plan, windows = self._latest
        if windows is None and not self.shuffle and cursor.legs[0].batching.kind == RECORDS:
            return plan, Hints(self.source, self._windows_as_stored)
        return plan, Hints(self.source, lambda: windows)

    def _first_plan(self, cursor: Cursor) -> tuple[Plan, Windows | None]:
        batching, key = cursor.legs[0].batching, self._key(cursor.epoch)
        if not self.shuffle and batching.kind == RECORDS:
            return StoredPlan(self.source, batching), None
        count = len(self.source)
        if cursor.window:
            lanes = np.array([count * lane // batching.lanes for lane in range(batching.lanes + 1)])
            if batching.kind == RECORDS:
                lanes = deal_for(count, batching).lane_bounds
            windows = Windows(self._placement(), cursor.window, lanes, key)
            return self._plan_of(windows, batching, cursor.epoch, 0), windows

        every_file = self._all_cached_files()
        if key is not None and self._running_total is not None:
            plan = self._plan_of(weighted(self._running_total, key), batching, cursor.epoch, 0)
        elif batching.kind == RECORDS:
            plan = Plan(Shuffled(count, key), batching)
        else:  # these groups are the same in every epoch
            if batching not in self._groups:
                self._groups = {batching: group(Order(count), self._costs(batching), batching)}
            plan = GroupedPlan(self._groups[batching], batching, key, 0)
        return plan, every_file

    def _plan_of(self, order: Order, batching: Batching, epoch: int, origin: int) -> Plan:
        if batching.kind == RECORDS:
            return Plan(order, batching, origin)
        groups = group(order, self._costs(batching), batching)
        return GroupedPlan(groups, batching, self._key(epoch), origin)

    def _key(self, epoch: int) -> int | None:
        return key_of(self.seed, epoch) if self.shuffle else None

    def _costs(self, batching: Batching) -> Array:
        """Every record's length as padded, refusing one that no batch could hold."""
        name = batching.field
        if name not in self._lengths:
            self._lengths[name] = read_lengths(self.source, name)
        costs = padded_lengths(self._lengths[name], batching)
        if costs.max(initial=0) > batching.tokens:
            index, over = int(costs.argmax()), np.count_nonzero(costs > batching.tokens)
            length = self._lengths[name][index]
            padded = f", padded to {costs[index]}," if costs[index] != length else ""
            limit = "a row's length" if batching.kind == PACK else "the budget"
            raise SchemaError(
                f"{where(self.source, index, name)}: its length of {length}{padded} is over "
                f"{limit} of {batching.tokens} ({over} of {len(costs)} records are). Raise that "
                "limit, cut long records with ds.map(), or leave them out with ds.select()."
            )
        return costs

    def _placement(self) -> Placement:
        if placement := self.source.facts.placement():
            return placement
        count = len(self.source)
        return Placement(np.array([0, count]), np.array([count * ASSUMED_RECORD_BYTES]), None)

    def _all_cached_files(self) -> Windows | None:
        """For an order that reads everywhere at once: one window of all that must be fetched."""
        placement = self.source.facts.placement()
        if placement is None or placement.room is None:
            return None
        total = int(placement.sizes.sum())
        return Windows(placement, 2 * total + WINDOW_BYTES, placement.starts[[0, -1]], None)

    def _windows_as_stored(self) -> Windows | None:
        """None until the files are counted, as no read should wait for that."""
        if self._stored_windows is None and is_counted(self.source):
            placement = self._placement()
            # A file at the end of one of these waits longer for its first read: leave slack.
            window = window_bytes(placement, _room(placement) // 2)
            self._stored_windows = Windows(placement, window, placement.starts[[0, -1]], None)
        return self._stored_windows


def _overflows(placement: Placement) -> bool:
    return placement.room is not None and int(placement.sizes.sum()) > placement.room


def _refuse_thrashing(placement: Placement | None) -> None:
    if placement and _overflows(placement):
        raise UsageError(
            f"shuffle=True reads from all files at once, which needs a cache of "
            f"{placement.sizes.sum():,} bytes, but its limit is {placement.room:,}. Raise "
            'RAGBAG_CACHE_LIMIT, or pass shuffle="window", which reads a few files at a time.'
        )


def _room(placement: Placement) -> int:
    return usable_memory() // SHARE_OF_MEMORY if placement.room is None else placement.room


def _running_total(weights: Any, count: int) -> Array:
    given = to_numpy(weights)
    if given.shape != (count,) or given.dtype.kind in "OSUTMmc":
        raise UsageError(
            f"weights must be one number for each of the {count} records, not {given.dtype} of "
            f"shape {given.shape}."
        )
    total = np.cumsum(given, dtype=np.float64)
    if not (count and given.min() >= 0 and 0 < total[-1] < np.inf):
        raise UsageError("weights must be finite, none of them negative and not all of them zero.")
    total /= total[-1]
    total *= count
    return total
