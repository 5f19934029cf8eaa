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
from ragbag.source import Source

FLOAT32_SLACK = 1e-6


class Part(Selected):
    """Give each record a random key: these are the records whose keys rank `start` to `stop`."""

    def __init__(self, inner: Source, seed: int, start: int, stop: int) -> None:
        self._arguments = inner, seed, start, stop
        chosen = np.arange(0)
        if start < stop:
            # NumPy keeps this stream the same in every version, unlike that of its shuffles.
            keys = np.random.PCG64(seed).random_raw(len(inner))
            lowest, highest = np.partition(keys, [start, stop - 1])[[start, stop - 1]]
            chosen = np.flatnonzero((lowest <= keys) & (keys <= highest))
        super().__init__(inner, chosen)

    def __reduce__(self) -> Any:
        return Part, self._arguments


def split(source: Source, sizes: Iterable[float], seed: int) -> list[Part]:
    shares, seed = exact_numbers("sizes", sizes), whole_number("seed", seed, 0)
    total = sum(shares)
    if total != len(source) and not math.isclose(total, 1, rel_tol=FLOAT32_SLACK):
        raise UsageError(
            f"sizes must add up to 1, as [0.9, 0.1] does, or to the {len(source)} records, but "
            f"they add up to {float(total):.9g}."
        )
    bounds = itertools.accumulate(apportion(len(source), shares), initial=0)
    return [Part(source, seed, start, stop) for start, stop in itertools.pairwise(bounds)]
