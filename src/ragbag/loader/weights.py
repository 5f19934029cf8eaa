"""`weights=`: drawing each record as often as its weight says, rounded up or down at random."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from ragbag.batch.tensors import to_numpy
from ragbag.dataset.mixed import whole_mix
from ragbag.errors import UsageError
from ragbag.kernels.memory import address_of
from ragbag.loader.kernels.draws import ONE_DRAW, round_at_random
from ragbag.loader.order import Listed, Order, key_of
from ragbag.schema.dtypes import Array
from ragbag.source import Source

PHASES = 2**20  # few enough that a float64 holds a count of records less a phase exactly


class Weights:
    def __init__(self, weights: Any, source: Source) -> None:
        given, count = to_numpy(weights), len(source)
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
        self.are_for_records = not _follow_datasets(given, source)
        """If so a mix cannot go on to other records, whose weights are not known."""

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
        records = np.arange(count, dtype=np.min_scalar_type(count))  # to miss the cache less
        return Listed(records.repeat(times), key, np.array([0, count]))


def _follow_datasets(weights: Array, source: Source) -> bool:
    """Whether the source is a mix, and the records of each of its datasets have one weight."""
    if (mix := whole_mix(source)) is None:
        return False
    parts, _ = mix.interleaving.draws_at(np.arange(len(mix)))
    of_each_part = np.zeros(len(mix.used), weights.dtype)
    of_each_part[parts] = weights
    return np.array_equal(of_each_part[parts], weights)
