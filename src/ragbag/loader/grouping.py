"""Groups of records: batches within a budget, or packed rows.

The groups' sizes depend on the lengths alone, so every epoch has as many steps. An epoch shuffles
the groups, and swaps records between them where that cannot break a limit.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools

import numpy as np

from ragbag.batch.ragged import offsets_of, runs
from ragbag.errors import UsageError
from ragbag.kernels.memory import address_of
from ragbag.loader.assignment import fewest_for_equal_steps
from ragbag.loader.cursor import PACK, Batching
from ragbag.loader.kernels.packing import fill_rows
from ragbag.loader.order import Listed, Order, Rest, Shuffled, key_of, shuffle
from ragbag.loader.schedule import Rows, Schedule, Steps, consecutive
from ragbag.schema.dtypes import Array, Int64Array

CLASS_SHIFT = 19
"""Leaves a float32 its exponent and 4 more bits: lengths within about 5% count as alike."""


@dataclasses.dataclass(frozen=True)
class Groups:
    members: Int64Array
    """The records, sorted so that those which may swap places are neighbours."""
    ties: Int64Array
    """The bounds of each such set of members."""
    slots: Int64Array | None
    """Which member comes at each place, if not simply the next."""
    bounds: Int64Array
    """The places at which each group starts."""
    pools: Int64Array
    """The groups at which each of the order's pools starts."""


def padded_lengths(lengths: Array, batching: Batching) -> Array:
    """What each record costs, where it is the longest of its batch."""
    if batching.padded_to:
        return np.full(len(lengths), batching.padded_to)
    multiple = batching.multiple
    return lengths if multiple == 1 else -(-lengths.astype(np.int64) // multiple) * multiple


def group(order: Order, lengths: Array, batching: Batching) -> Groups:
    """Group each pool of an order. `lengths` are padded ones, and none is over the limit."""
    members = order.records(np.arange(order.count))
    slots = np.empty(order.count, np.int64) if batching.kind == PACK else None
    ties, bounds = [], []
    for start, stop in itertools.pairwise(order.pools.tolist() if order.count else ()):
        pool = members[start:stop]
        if slots is None:
            pool_ties, pool_bounds = _within_budget(pool, lengths[pool], batching.tokens)
        else:
            pool_ties, pool_bounds = _into_rows(
                pool, lengths[pool], batching.tokens, slots[start:stop]
            )
            slots[start:stop] += start
        ties.append(pool_ties + start)
        bounds.append(pool_bounds + start)
    end = np.array([order.count])
    starts = _split_for_ranks(np.concatenate([*bounds, end]), batching)
    pools = np.searchsorted(starts, order.pools)
    return Groups(members, np.concatenate([*ties, end]), slots, starts, pools)


def _sort(pool: Int64Array, kinds: Array) -> tuple[Int64Array, Int64Array]:
    """Sort a pool by kind, in place. Returns where each record was, and where each kind starts."""
    if kinds.max() < 2**16:
        kinds = kinds.astype(np.uint16)  # which NumPy sorts in linear time
    was_at = np.argsort(kinds, kind="stable")
    pool[:] = pool[was_at]
    ordered = kinds[was_at]
    return was_at, np.append(0, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)


def _within_budget(pool: Int64Array, lengths: Array, tokens: int) -> tuple[Int64Array, Int64Array]:
    """Longest first. What a class of lengths leaves over is topped up from the next."""
    classes = lengths.astype(np.float32).view(np.int32) >> CLASS_SHIFT
    was_at, ties = _sort(pool, classes.max() - classes)
    longest = np.maximum.reduceat(lengths[was_at], ties).tolist()
    starts, place = [], 0
    for stop, length in zip([*ties[1:].tolist(), len(pool)], longest, strict=True):
        size = tokens // max(length, 1)
        starts.append(np.arange(place, stop, size))
        place += size * len(starts[-1])
    return ties, np.concatenate(starts)


def _into_rows(
    pool: Int64Array, lengths: Array, width: int, slots: Int64Array
) -> tuple[Int64Array, Int64Array]:
    was_at, ties = _sort(pool, lengths)
    distinct, bounds = lengths[was_at[ties]].astype(np.int64), np.append(ties, len(pool))
    work, row_starts = np.empty(2 * len(ties), np.int64), was_at
    rows = fill_rows(
        address_of(distinct),
        len(distinct),
        address_of(bounds),
        address_of(work),
        width,
        address_of(slots),
        address_of(row_starts),
    )
    return ties, row_starts[:rows]


def _split_for_ranks(bounds: Int64Array, batching: Batching) -> Int64Array:
    """Halve the groups with the most records until every rank can take as many steps."""
    count = len(bounds) - 1
    wanted = (
        count
        if batching.drop_last
        else fewest_for_equal_steps(count, batching.size, batching.ranks)
    )
    if wanted == count:
        return bounds
    if wanted > bounds[-1]:
        raise UsageError(
            f"{bounds[-1]} records in {count} {'rows' if batching.kind == PACK else 'batches'} "
            f"cannot give {batching.ranks} ranks equal steps without repeating or dropping some. "
            "Pass drop_last=True, allow more tokens in a batch, or use fewer ranks."
        )
    sizes = np.diff(bounds)
    largest = np.argsort(-sizes, kind="stable")[: wanted - count]
    heap = sorted(zip((-sizes[largest]).tolist(), bounds[largest].tolist(), strict=True))
    cuts = []
    for _ in range(wanted - count):
        negated, start = heapq.heappop(heap)
        half = -negated // 2
        cuts.append(start + half)
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (negated + half, start + half))
    return np.union1d(bounds, cuts)


class GroupedSchedule(Schedule):
    """Gives the ranks groups, where a plain schedule gives them records."""

    def __init__(self, groups: Groups, batching: Batching, key: int | None, origin: int) -> None:
        self._groups = groups
        groups_key, self._ties_key, self._rest_key = (
            None if key is None else key_of(key, origin, use) for use in ("groups", "ties", "rest")
        )
        order = Shuffled(len(groups.bounds) - 1, groups_key, groups.pools)
        super().__init__(order, batching, origin)

    def take(self, rank: int, first: int, stop: int) -> Steps:
        starts, sizes = self._assignment.spans(rank, first, stop)
        indices, offsets = self._members(self._order.records(consecutive(starts, sizes)))
        edges = [0, *itertools.accumulate(sizes)]
        rows = Rows(offsets, edges) if self._batching.kind == PACK else None
        return Steps(indices, offsets[edges].tolist(), self._positions(starts), rows)

    def _members(self, chosen: Int64Array) -> tuple[Int64Array, Int64Array]:
        """The records of these groups, and the bounds of each group among them."""
        groups = self._groups
        starts = groups.bounds[chosen]
        counts = groups.bounds[chosen + 1] - starts
        places = runs(starts, counts)
        slots = places if groups.slots is None else groups.slots[places]
        return groups.members[shuffle(slots, groups.ties, self._ties_key)], offsets_of(counts)

    def rest(self, steps: int) -> tuple[Order, int]:
        left = Rest(self._order, *self._assignment.left_after(steps))
        records, offsets = self._members(left.records(np.arange(left.count)))
        rest = Listed(records, self._rest_key, offsets[left.pools])
        return rest, self._origin + self._order.count
