"""Dividing a source at random, as for training and validation.

Each record gets a random key, and the parts take the keys in rising order. Records that come from
the same stored record share one key, so that no stored record is in two parts.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.batch.ragged import offsets_of
from ragbag.dataset.remade import for_every_epoch
from ragbag.dataset.repeats import repeat_groups, shares_with
from ragbag.dataset.shares import apportion, exact_numbers
from ragbag.dataset.views import Selected
from ragbag.errors import UsageError
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Source

FLOAT32_SLACK = 1e-6
KEYS_AT_ONCE = 2**18
BUCKET_BITS = 16
LARGEST_MISS = 0.5
"""By how much of its size a part may be off, where repeated records must stay together."""


class SplitPart(Selected):
    """One of a split's parts. It pickles as the recipe for its records, not as their indices."""

    def __init__(
        self, inner: Source, chosen: Int64Array, seed: int, sizes: list[int], number: int
    ) -> None:
        super().__init__(inner, chosen)
        self._recipe = seed, sizes, number

    def __reduce__(self) -> Any:
        return _part, (self.inner, *self._recipe)


def _part(source: Source, seed: int, sizes: list[int], number: int) -> SplitPart:
    return _parts(source, seed, sizes)[number]


def split(source: Source, sizes: Iterable[float], seed: int) -> list[Source]:
    shares, seed = exact_numbers("sizes", sizes), whole_number("seed", seed, 0)
    total = sum(shares)
    if total != len(source) and not math.isclose(total, 1, rel_tol=FLOAT32_SLACK):
        raise UsageError(
            f"sizes must add up to 1, as [0.9, 0.1] does, or to the {len(source)} records, but "
            f"they add up to {float(total):.9g}."
        )
    if source.facts.spans_records:
        raise UsageError(
            "these windows run across stored records, so the parts of a split would share some. "
            "Split the dataset first, and cut windows from each part. If it is one long record, "
            "take two ranges of the windows with select()."
        )
    parts: list[Source] = [*_parts(source, seed, apportion(len(source), shares))]
    # Of a mix's sample, the largest part goes on to the records that the sample left out.
    largest = shares.index(max(shares))
    others = functools.partial(_apart_from, parts[:largest] + parts[largest + 1 :])
    parts[largest] = for_every_epoch(parts[largest], source, others)
    return parts


def _apart_from(others: list[Source], source: Source) -> Selected:
    return Selected(source, np.flatnonzero(~shares_with(source, others)))


def _parts(source: Source, seed: int, sizes: list[int]) -> list[SplitPart]:
    groups = repeat_groups(source)
    chosen = _by_record(seed, sizes) if groups is None else _by_group(groups, seed, sizes)
    return [SplitPart(source, each, seed, sizes, number) for number, each in enumerate(chosen)]


def _keys(seed: int, count: int) -> Iterator[Array]:
    """The keys, some at a time. NumPy keeps this stream the same in every version."""
    generator = np.random.PCG64(seed)
    for start in range(0, count, KEYS_AT_ONCE):
        yield generator.random_raw(min(KEYS_AT_ONCE, count - start))


def _buckets(keys: Array) -> Int64Array:
    buckets: Int64Array = (keys >> np.uint64(64 - BUCKET_BITS)).view(np.int64)
    return buckets


def _keys_of_rank(seed: int, count: int, ranks: Int64Array) -> Array:
    """Those of the sorted keys. Only the buckets in which they fall are held and sorted."""
    sizes = np.zeros(2**BUCKET_BITS, np.int64)
    for keys in _keys(seed, count):
        np.add.at(sizes, _buckets(keys), 1)
    buckets = offsets_of(sizes).searchsorted(ranks, "right") - 1
    is_kept = np.zeros(len(sizes), bool)
    is_kept[buckets] = True
    kept = np.sort(np.concatenate([keys[is_kept[_buckets(keys)]] for keys in _keys(seed, count)]))
    found: Array = kept[ranks - offsets_of(sizes * ~is_kept)[buckets]]
    return found


def _by_record(seed: int, sizes: list[int]) -> list[Int64Array]:
    count, bounds = sum(sizes), offsets_of(sizes)
    if not count:
        return [np.arange(0) for _ in sizes]
    cuts = _keys_of_rank(seed, count, bounds[1:][bounds[1:] < count])
    chosen, filled, start = np.empty(count, np.int64), bounds[:-1].copy(), 0
    for keys in _keys(seed, count):
        for number, indices in enumerate(
            _sorted_into(cuts.searchsorted(keys, "right"), len(sizes))
        ):
            chosen[filled[number] : filled[number] + len(indices)] = start + indices
            filled[number] += len(indices)
        start += len(keys)
    return np.split(chosen, bounds[1:-1])


def _by_group(groups: Int64Array, seed: int, sizes: list[int]) -> list[Int64Array]:
    group_sizes = np.bincount(groups)
    by_key = np.argsort(np.concatenate([*_keys(seed, len(group_sizes))]), kind="stable")
    # A group goes to the part in which its middle falls.
    middles = offsets_of(group_sizes[by_key])[:-1] + group_sizes[by_key] // 2
    numbers = np.empty(len(by_key), np.int64)
    numbers[by_key] = offsets_of(sizes)[1:].searchsorted(middles, "right")
    chosen = _sorted_into(numbers[groups], len(sizes))
    for wanted, indices in zip(sizes, chosen, strict=True):
        if abs(len(indices) - wanted) > LARGEST_MISS * wanted:
            raise UsageError(
                f"up to {group_sizes.max()} of these records come from the same stored one and "
                f"must stay in one part, so a part of {wanted} would get {len(indices)}. Split "
                "each dataset first, and then mix or repeat the parts."
            )
    return chosen


def _sorted_into(numbers: Int64Array, parts: int) -> list[Int64Array]:
    """For each part, the places that hold its number."""
    # NumPy sorts the narrow types in linear time.
    by_part = np.argsort(numbers.astype(np.min_scalar_type(parts)), kind="stable")
    bounds = offsets_of(np.bincount(numbers, minlength=parts)).tolist()
    return [by_part[start:stop] for start, stop in itertools.pairwise(bounds)]
