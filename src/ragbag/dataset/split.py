"""Dividing a source at random, as for training and validation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.dataset.shares import apportion, exact_numbers
from ragbag.dataset.views import Selected
from ragbag.errors import UsageError
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Source

FLOAT32_SLACK = 1e-6


class Part(Selected):
    """Give each record a random key: these are the records whose keys rank `start` to `stop`."""

    def __init__(self, inner: Source, chosen: Int64Array, seed: int, start: int, stop: int) -> None:
        super().__init__(inner, chosen)
        self._recipe = seed, [0, start, stop, len(inner)]

    def __reduce__(self) -> Any:
        return _middle_part, (self.inner, *self._recipe)


def _middle_part(source: Source, seed: int, bounds: list[int]) -> Part:
    return _parts(source, seed, bounds)[1]


def _parts(source: Source, seed: int, bounds: list[int]) -> list[Part]:
    # NumPy keeps this stream the same in every version, unlike that of its shuffles.
    keys = np.random.PCG64(seed).random_raw(len(source))
    cuts = np.array([bound for bound in bounds[1:-1] if bound < len(keys)], np.int64)
    numbers = np.partition(keys, cuts)[cuts].searchsorted(keys, "right")
    # NumPy sorts the narrow types in linear time.
    by_part = np.argsort(numbers.astype(np.min_scalar_type(len(cuts))), kind="stable")
    pairs = itertools.pairwise(bounds)
    return [Part(source, by_part[start:stop], seed, start, stop) for start, stop in pairs]


def split(source: Source, sizes: Iterable[float], seed: int) -> list[Part]:
    shares, seed = exact_numbers("sizes", sizes), whole_number("seed", seed, 0)
    total = sum(shares)
    if total != len(source) and not math.isclose(total, 1, rel_tol=FLOAT32_SLACK):
        raise UsageError(
            f"sizes must add up to 1, as [0.9, 0.1] does, or to the {len(source)} records, but "
            f"they add up to {float(total):.9g}."
        )
    return _parts(source, seed, [0, *itertools.accumulate(apportion(len(source), shares))])
