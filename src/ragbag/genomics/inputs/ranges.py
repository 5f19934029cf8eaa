"""Sets of positions on one contig, as rows of a start and an end."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ragbag.schema.dtypes import Array, Int64Array

NO_RANGES = np.zeros((0, 2), np.int64)


def merged(ranges: Int64Array) -> Int64Array:
    """The same positions, as sorted ranges that do not touch."""
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    starts, ends = ranges[ranges[:, 0].argsort(kind="stable")].T
    ends = np.maximum.accumulate(ends)
    is_gap = starts[1:] > ends[:-1]
    firsts = np.append(starts[:1], starts[1:][is_gap])
    lasts = np.append(ends[:-1][is_gap], ends[-1:])
    return np.stack([firsts, lasts], 1)


def merged_by_contig(contigs: Array, starts: Array, ends: Array) -> dict[int, Int64Array]:
    order = contigs.argsort(kind="stable")
    numbers, firsts = np.unique(contigs[order], return_index=True)
    parts = np.split(np.stack([starts, ends], 1).astype(np.int64)[order], firsts[1:])
    return dict(zip(numbers.tolist(), map(merged, parts), strict=False))


def equal_runs(numbers: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of one page's or contig's number."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return itertools.pairwise([*starts, len(numbers)])


def overlaps(ranges: Int64Array, starts: Any, ends: Any) -> Any:
    """Whether each of some ranges shares a position with the merged `ranges`."""
    return ranges[:, 0].searchsorted(ends) > ranges[:, 1].searchsorted(starts, "right")


def contains(ranges: Int64Array, starts: Array, ends: Array) -> Array:
    """Whether each of some ranges lies within one of the merged `ranges`."""
    return ranges[:, 0].searchsorted(starts, "right") > ranges[:, 1].searchsorted(ends)
