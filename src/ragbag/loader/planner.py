"""Makes each epoch's plan, asking the source for the few facts that it needs."""

from __future__ import annotations

import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.batch.tensors import to_numpy
from ragbag.errors import UsageError
from ragbag.loader.cursor import RECORDS, Batching, Cursor
from ragbag.loader.order import Order, Shuffled, Weighted, key_of
from ragbag.loader.plan import Plan, StoredPlan
from ragbag.schema.dtypes import Array
from ragbag.source import Source


class Planner:
    def __init__(self, source: Source, shuffle: bool | str, seed: int, weights: Any) -> None:
        self.source, self.shuffle, self.seed = source, shuffle, seed
        self._running_total = None if weights is None else _running_total(weights, len(source))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What two runs must share for one to continue the other."""
        total = self._running_total
        return {
            "records": len(self.source),
            "dataset": hashlib.sha256(self.source.fingerprint().encode()).hexdigest()[:16],
            "shuffle": self.shuffle,
            "seed": self.seed,
            "weights": None if total is None else hashlib.sha256(total.data).hexdigest()[:16],
        }

    def plan(self, cursor: Cursor) -> Plan:
        """The plan of the cursor's last leg."""
        batching = cursor.legs[0].batching
        plan = self._first_plan(cursor, batching)
        for before, leg in zip(cursor.legs, cursor.legs[1:], strict=False):
            order, origin = plan.rest(min(before.steps, plan.steps))
            plan = Plan(order, leg.batching, origin)
        return plan

    def _first_plan(self, cursor: Cursor, batching: Batching) -> Plan:
        assert batching.kind == RECORDS
        if not self.shuffle:
            return StoredPlan(self.source, batching)
        return Plan(self._order(cursor), batching)

    def _order(self, cursor: Cursor) -> Order:
        key = key_of(self.seed, cursor.epoch)
        if self._running_total is not None:
            return Weighted(self._running_total, key)
        return Shuffled(len(self.source), key)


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
