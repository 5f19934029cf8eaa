"""Makes each epoch's schedule, asking the source for the few facts that it needs."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ragbag.dataset.mixed import source_in_epoch, whole_mix
from ragbag.errors import UsageError
from ragbag.loader.costs import CostCache
from ragbag.loader.cursor import RECORDS, Batching, Cursor, Stage, State
from ragbag.loader.fetch_ahead import FetchAhead, windows_to_fetch
from ragbag.loader.grouping import GroupedSchedule, Groups, group
from ragbag.loader.order import Order, Shuffled, key_of
from ragbag.loader.ranks import Ranks
from ragbag.loader.reweighting import Continued, Reweighted
from ragbag.loader.schedule import Schedule, StoredSchedule, assignment_for
from ragbag.loader.weights import Weights
from ragbag.loader.window_shuffle import (
    WindowShuffled,
    capacity_for,
    overflows,
    placement_of,
    window_bytes,
)
from ragbag.schema.dtypes import Array
from ragbag.source import Change, Source, is_counted

ASSUMED_RANKS_PER_MACHINE = 8
POSITIONS_FOR_EACH_CHANGE = 2**44


class Epoch(NamedTuple):
    """All that reading an epoch needs."""

    number: int
    source: Source
    """The loader's own, unless it holds a mix that has gone on to other records."""
    schedule: Schedule
    fetch_ahead: FetchAhead


class Scheduler:
    """Holds what every epoch of a loader shares. A pickled copy works the rest out again."""

    def __init__(
        self,
        source: Source,
        shuffle: bool | str,
        seed: int,
        weights: Weights | None,
        reweighted: Reweighted | None = None,
        workers: int = 0,
    ) -> None:
        self.source, self.shuffle, self.seed = source, shuffle, seed
        self._weights, self.reweighted = weights, reweighted
        self.mix = None if weights else whole_mix(source)
        """The mix whose weights may change at a checkpoint."""
        self.workers, self._costs = workers, CostCache(workers)
        self._fetched_windows = lru_cache(maxsize=1)(windows_to_fetch)
        self._epoch_source: tuple[int, Source] | None = None
        self._groups: tuple[Batching, Array, Groups] | None = None
        self._latest: tuple[Any, Source, Schedule, WindowShuffled | None] | None = None

    def __reduce__(self) -> Any:
        order = self.shuffle, self.seed, self._weights, self.reweighted
        return Scheduler, (self.source, *order, self.workers)

    def for_source(self, source: Source, reweighted: Reweighted | None = None) -> Scheduler:
        return Scheduler(source, self.shuffle, self.seed, self._weights, reweighted, self.workers)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What two runs must share for one to continue the other."""
        data = hashlib.sha256(self.source.facts.fingerprint().encode())
        if self.shuffle == "window":  # this order follows the files' bounds and sizes
            placement = placement_of(self.source)
            data.update(np.append(placement.starts, placement.sizes).data)
            data.update(b"local" if placement.room is None else b"cached")
        return {
            "records": len(self.source),
            "dataset": data.hexdigest()[:16],
            "shuffle": self.shuffle,
            "seed": self.seed,
            "weights": self._weights and self._weights.digest(),
        }

    def heaviest_record(self) -> int:
        """The mean bytes of a record in the file where that is most; 0 while it is unknown."""
        return self._heaviest_record if is_counted(self.source) else 0

    @cached_property
    def _heaviest_record(self) -> int:
        placement = placement_of(self.source)
        return int((placement.sizes // np.diff(placement.starts).clip(1)).max(initial=0))

    def with_stage(self, cursor: Cursor, batching: Batching, ranks: Ranks) -> Cursor:
        """The cursor, ending in a stage that has this batching and these ranks."""
        partitions = ranks.count // (ranks.per_machine or 1) if self.shuffle == "window" else 1
        batching = batching._replace(ranks=ranks.count, partitions=partitions)
        stages = [stage for stage in cursor.stages if stage.steps]
        if stages and stages[-1].batching == batching:
            return dataclasses.replace(cursor, stages=tuple(stages))
        digest = ""
        if batching.kind != RECORDS:
            digest = self._costs.costs(self.source_for(cursor), batching, cursor.version).digest
        window = cursor.window if stages else self._window_for(batching, ranks)
        return Cursor(cursor.epoch, (*stages, Stage(batching, 0, digest)), window, cursor.version)

    def _window_for(self, batching: Batching, ranks: Ranks) -> int:
        """The bytes in a window here, or 0 where the order needs none."""
        if self.shuffle is True or (not self.shuffle and batching.kind == RECORDS):
            return 0
        placement = placement_of(self.source)
        if not self.shuffle and not overflows(placement):
            return 0
        sharing = 1 if ranks.per_machine else min(batching.partitions, ASSUMED_RANKS_PER_MACHINE)
        return window_bytes(placement, capacity_for(placement) // sharing)

    def source_for(self, cursor: Cursor) -> Source:
        """The dataset as the cursor's epoch reads it."""
        if cursor.version == 1 or (self._weights and self._weights.are_for_records):
            return self.source
        epoch, new = cursor.epoch, self.reweighted
        if self._epoch_source is None or self._epoch_source[0] != epoch:
            if new and epoch >= new.change.epoch:
                change = Change(mixes=lambda _: new.in_epoch(epoch))
                self._epoch_source = epoch, self.source.rebuilt(change)
            else:
                self._epoch_source = epoch, source_in_epoch(self.source, epoch)
        return self._epoch_source[1]

    def whole_epoch_from(self, epoch: int) -> int:
        """That epoch or, if a change of weights left only a part of it, the next."""
        change = self.reweighted and self.reweighted.change
        return epoch + bool(change and change.epoch == epoch and change.share_left < 1)

    def epoch(self, cursor: Cursor) -> Epoch:
        """The epoch of the cursor, with the schedule of its last stage."""
        wanted = cursor.at_step(0)
        if self._latest is None or self._latest[0] != wanted:
            source = self.source_for(cursor)
            schedule, windows = self._first_schedule(source, cursor)
            for before, stage in itertools.pairwise(cursor.stages):
                schedule = self._schedule_for_rest(source, cursor, schedule, before.steps, stage)
            self._latest = wanted, source, schedule, windows
        _, source, schedule, windows = self._latest
        is_as_stored = not self.shuffle and cursor.stages[0].batching.kind == RECORDS
        find = partial(self._fetched_windows, source, is_as_stored=is_as_stored)
        fetch_ahead = FetchAhead(source, (lambda: windows) if windows else find)
        return Epoch(cursor.epoch, source, schedule, fetch_ahead)

    def _first_schedule(
        self, source: Source, cursor: Cursor
    ) -> tuple[Schedule, WindowShuffled | None]:
        stage, key = cursor.stages[0], self._key(cursor.epoch)
        batching, mix = stage.batching, whole_mix(source)
        continued = mix if isinstance(mix, Continued) else None
        if not self.shuffle and batching.kind == RECORDS and not continued:
            return StoredSchedule(source, batching), None
        # Random maps draw by position, so the positions before a change are not used again.
        changes = len(self.state_at(cursor).earlier) if continued else 0
        count, origin = len(source), changes * POSITIONS_FOR_EACH_CHANGE
        if cursor.window:
            parts = batching.partitions
            bounds = np.array([count * part // parts for part in range(parts + 1)])
            if batching.kind == RECORDS:
                bounds = assignment_for(count, batching).partition_bounds
            windows = WindowShuffled(placement_of(source), cursor.window, bounds, key)
            return self._schedule_of(source, cursor, windows, stage, origin), windows
        if self._weights and key is not None:
            order = self._weights.order(key, cursor.version)
            return self._schedule_of(source, cursor, order, stage, origin), None

        if batching.kind == RECORDS:  # a mix that is continued has shuffled its records already
            return Schedule(Shuffled(count, None if continued else key), batching, origin), None
        lengths = self.checked_lengths(source, cursor, stage)
        kept = self._groups  # these are the same in every epoch that has the same lengths
        if kept is None or kept[0] != batching or kept[1] is not lengths:
            order = Order(count, continued.pools() if continued else None)
            self._groups = kept = batching, lengths, group(order, lengths, batching)
        return GroupedSchedule(kept[2], batching, key, origin), None

    def _schedule_for_rest(
        self, source: Source, cursor: Cursor, before: Schedule, steps: int, stage: Stage
    ) -> Schedule:
        order, origin = before.rest(min(steps, before.steps))
        try:
            return self._schedule_of(source, cursor, order, stage, origin)
        except UsageError as error:
            raise UsageError(
                f"in what is left of epoch {cursor.epoch}, {error} To leave those records "
                f"out this once, call loader.set_epoch({cursor.epoch + 1})."
            ) from None

    def _schedule_of(
        self, source: Source, cursor: Cursor, order: Order, stage: Stage, origin: int
    ) -> Schedule:
        if stage.batching.kind == RECORDS:
            return Schedule(order, stage.batching, origin)
        groups = group(order, self.checked_lengths(source, cursor, stage), stage.batching)
        return GroupedSchedule(groups, stage.batching, self._key(cursor.epoch), origin)

    def _key(self, epoch: int) -> int | None:
        return key_of(self.seed, epoch) if self.shuffle else None

    def checked_lengths(self, source: Source, cursor: Cursor, stage: Stage) -> Array:
        """What each record costs in a stage. Refuses a stage that began with other lengths."""
        costs = self._costs.costs(source, stage.batching, cursor.version)
        if stage.lengths and stage.lengths != costs.digest:
            raise UsageError(
                f"the lengths of {stage.batching.field!r} are not those with which the state was "
                "saved, so it no longer tells which records have come. Use the same maps, or start "
                f"an epoch afresh with loader.set_epoch({cursor.epoch})."
            )
        return costs.lengths

    def state_at(self, cursor: Cursor) -> State:
        counts = tuple(self.mix.counts) if self.mix else ()
        earlier = self.reweighted.change.states if self.reweighted else ()
        return State(self.identity, cursor, counts, earlier)
