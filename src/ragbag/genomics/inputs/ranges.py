"""Sets of positions on one contig, as rows of a start and an end."""

from __future__ import annotations

from typing import Any

import numpy as np

from ragbag.schema.dtypes import Array, Int64Array


def merged(ranges: Int64Array) -> Int64Array:
    """The same positions, as sorted ranges that do not touch."""
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    starts, ends = ranges[ranges[:, 0].argsort(kind="stable")].T
    ends = np.maximum.accumulate(ends)
    is_gap = starts[1:] > ends[:-1]
    firsts, lasts = (
        np.append(starts[:1], starts[1:][is_gap]),
        np.append(ends[:-1][is_gap], ends[-1:]),
    )
    return np.stack([firsts, lasts], 1)


def merged_by_contig(contigs: Array, starts: Array, ends: Array) -> dict[int, Int64Array]:
    order = contigs.argsort(kind="stable")
    numbers, firsts = np.unique(contigs[order], return_index=True)
    parts = np.split(np.stack([starts, ends], 1).astype(np.int64)[order], firsts[1:])
    return dict(zip(numbers.tolist(), map(merged, parts), strict=False))


def overlaps(ranges: Int64Array, starts: Any, ends: Any) -> Any:
    """Whether each of some ranges shares a position with the merged `ranges`."""
    return ranges[:, 0].searchsorted(ends) > ranges[:, 1].searchsorted(starts, "right")


def contains(ranges: Int64Array, starts: Array, ends: Array) -> Array:
    """Whether each of some ranges lies within one of the merged `ranges`."""
    return ranges[:, 0].searchsorted(starts, "right") > ranges[:, 1].searchsorted(ends)
