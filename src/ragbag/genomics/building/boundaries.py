"""Joins the stretches of a contig that were built apart, so that the result is as if it were whole.

Two things cross a boundary: a deletion, which keeps later calls off its haplotype, and a person's
ploidy, which holds until a genotype shows otherwise.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels.scanning import DIPLOID, SINCE_FIRST_CALL
from ragbag.schema.dtypes import Array, Int64Array

NEVER = MAX_POSITION
STILL_HAPLOID = -1
NO_CLAIMS = np.zeros((0, 3), np.int64)


class Boundary(NamedTuple):
    claims: Int64Array
    """Haplotype, end and whether it is an insertion, for each call that reaches past the end."""

    first_carried: Int64Array
    """For each sample, the position of its first call that is not the reference's, or NEVER."""

    first_called: Int64Array
    """For each sample, the position of its first genotype that is not missing, or NEVER."""

    stretches: Int64Array
    """Sample, start and end of each haploid run; or SINCE_FIRST_CALL and STILL_HAPLOID."""


def is_touched_by(claims: Int64Array, boundary: Boundary) -> bool:
    """Whether a stretch that was built without these claims has a call that they may change."""
    return bool((boundary.first_carried[claims[:, 0] // 2] < claims[:, 1]).any())


def claims_after(claims: Int64Array, boundary: Boundary, position: int) -> Int64Array:
    """The claims that reach past `position`: a stretch's own, and those that span it."""
    passed_on = claims[~np.isin(claims[:, 0], boundary.claims[:, 0])]
    claims = np.concatenate([passed_on, boundary.claims])
    claims = claims[claims[:, 1] > position]
    return claims[claims[:, 0].argsort()]


def ploidy(
    boundaries: Iterable[Boundary], samples: int, contig_end: int
) -> tuple[Int64Array, Array]:
    """The sample, start and end of each haploid run, and whether each sample has any genotype.

    A run that no genotype precedes begins at 0.
    """
    since, was_called = np.full(samples, DIPLOID), np.zeros(samples, bool)
    found = []
    for boundary in boundaries:
        people, starts, ends = boundary.stretches.T
        first, is_called = boundary.first_called, boundary.first_called != NEVER
        begins_haploid = np.zeros(samples, bool)
        begins_haploid[people[starts == SINCE_FIRST_CALL]] = True
        ending = np.flatnonzero((since != DIPLOID) & is_called & ~begins_haploid)
        found.append(np.stack([ending, since[ending], first[ending]], 1))

        earliest = np.where(since != DIPLOID, since, first * was_called)
        starts = np.where(starts == SINCE_FIRST_CALL, earliest[people], starts)
        is_open = ends == STILL_HAPLOID
        found.append(np.stack([people, starts, ends], 1)[~is_open])
        since[is_called] = DIPLOID
        since[people[is_open]] = starts[is_open]
        was_called |= is_called
    people = np.flatnonzero(since != DIPLOID)
    last = np.stack([people, since[people], np.maximum(since[people], contig_end)], 1)
    return np.concatenate([*found, last]), was_called
