"""`weights=`: drawing each record as often as its weight says, rounded up or down at random."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from ragbag.batch.tensors import to_numpy
from ragbag.errors import UsageError
from ragbag.kernels.memory import address_of
from ragbag.loader.kernels.draws import ONE_DRAW, round_at_random
from ragbag.loader.order import Listed, Order, key_of

PHASES = 2**20  # few enough that a float64 holds a count of records less a phase exactly


class Weights:
    def __init__(self, weights: Any, count: int) -> None:
        given = to_numpy(weights)
        if given.shape != (count,) or given.dtype.kind in "OSUTMmc":
            raise UsageError(
                f"weights must be one number for each of the {count} records, not {given.dtype} of "
                f"shape {given.shape}."
            )
        total = np.cumsum(given, dtype=np.float64)
        if not (count and given.min() >= 0 and 0 < total[-1] < np.inf):
            raise UsageError(
                "weights must be finite, none of them negative and not all of them zero."
            )
        total /= total[-1]
        total *= count
        self._running_total = total
        """The cumulative sum of the records' expected draws in an epoch."""

    def digest(self) -> str:
        return hashlib.sha256(self._running_total.data).hexdigest()[:16]

    def order(self, key: int, version: int) -> Order:
        """An epoch's draws, shuffled. `version` is that of the state in which the epoch began."""
        total, count = self._running_total, len(self._running_total)
        if version == 1:  # even intervals along the total, which favour one class if they alternate
            phase = key_of(key, "phase") % PHASES / PHASES
            times = np.diff(np.ceil(total - phase), prepend=0).astype(np.int64)
        else:
            times = np.multiply(total, ONE_DRAW, out=np.empty(count, np.int64), casting="unsafe")
            round_at_random(address_of(times), count, key_of(key, "rounding"))
        return Listed(np.arange(count).repeat(times), key, np.array([0, count]))
