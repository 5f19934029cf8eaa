"""Which record stands at each position of an epoch: pure functions of seed, epoch and position."""

from __future__ import annotations

import hashlib

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.kernels.memory import address_of
from ragbag.loader.kernels.shuffle import shift_within, shuffle_within
from ragbag.schema.dtypes import Array, Int64Array


def key_of(*parts: object) -> int:
    """A 64-bit key. Keys from different parts are unrelated, as `seed + epoch` would not be."""
    digest = hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def shuffle(numbers: Int64Array, bounds: Int64Array, key: int | None) -> Int64Array:
    """Permute numbers in place, each staying between the same two `bounds`."""
    if key is not None and len(bounds) > 1:
        shuffle_within(address_of(numbers), len(numbers), address_of(bounds), len(bounds) - 1, key)
    return numbers


class Order:
    """Records as they are stored. Subclasses rearrange them."""

    def __init__(self, count: int, pools: Int64Array | None = None) -> None:
        self.count = count
        self.pools: Int64Array = np.array([0, count]) if pools is None else pools
        """Bounds between stretches of positions that must not mix, so that reads stay together."""

    def records(self, positions: Int64Array) -> Int64Array:
        """The records at these positions. The result may reuse their memory."""
        return positions


class Shuffled(Order):
    """A shuffle of all positions, or of those in each pool. Without a key, nothing moves."""

    def __init__(self, count: int, key: int | None, pools: Int64Array | None = None) -> None:
        super().__init__(count, pools)
        self._key = key

    def records(self, positions: Int64Array) -> Int64Array:
        return shuffle(positions, self.pools, self._key)


class Listed(Shuffled):
    """The records of a list, shuffled within pools."""

    def __init__(self, listed: Array, key: int | None, pools: Int64Array) -> None:
        super().__init__(len(listed), key, pools)
        self._listed = listed

    def records(self, positions: Int64Array) -> Int64Array:
        return self._listed.take(super().records(positions)).astype(np.int64, copy=False)


class Stretches(Order):
    """Stretches of another order, end to end."""

    def __init__(self, order: Order, starts: Int64Array, stops: Int64Array) -> None:
        self.bounds = offsets_of(stops - starts)
        super().__init__(int(self.bounds[-1]))
        self._order, self._shifts = order, starts - self.bounds[:-1]
        self._guess_bits = max(0, (self.count // max(1, len(starts))).bit_length() - 1)
        guessed = np.arange(0, self.count, 1 << self._guess_bits)
        self._guesses = self.bounds.searchsorted(guessed, "right") - 1

    def records(self, positions: Int64Array) -> Int64Array:
        shift_within(
            address_of(positions),
            len(positions),
            address_of(self.bounds),
            address_of(self._shifts),
            address_of(self._guesses),
            self._guess_bits,
        )
        return self._order.records(positions)


class Rest(Stretches):
    """What a run left of an order. The stretches must rise."""

    def __init__(self, order: Order, starts: Int64Array, stops: Int64Array) -> None:
        super().__init__(order, starts, stops)
        stretch = np.minimum(np.searchsorted(stops, order.pools), len(stops) - 1)
        inside = np.clip(order.pools, starts[stretch], stops[stretch])
        self.pools = np.union1d(self.bounds, inside + self.bounds[stretch] - starts[stretch])
