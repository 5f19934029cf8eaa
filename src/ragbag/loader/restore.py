"""Going on from a saved state, with the weights of a mix as they were or changed."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from ragbag.dataset.mixed import Mixed, whole_mix
from ragbag.errors import UsageError
from ragbag.loader.cursor import Cursor, State
from ragbag.loader.order import key_of
from ragbag.loader.reweighting import RecordCounts, Reweighted, WeightChange
from ragbag.loader.scheduler import Scheduler
from ragbag.progress import Progress
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Change

COUNTED_AT_ONCE = 2**20


def restore(scheduler: Scheduler, state: State) -> tuple[Scheduler, Cursor]:
    """The scheduler and the place that go on from a state. The given one does not change."""
    changes, cursor = state.earlier, state.cursor
    scheduler = _as_saved(scheduler, state)
    if _is_reweighted(scheduler, state):
        changes, cursor = (*changes, state._replace(earlier=())), Cursor(cursor.epoch)
    else:
        state.check_identity(scheduler.identity)
    if changes != scheduler.state_at(cursor).earlier:
        scheduler = _after_changes(scheduler, changes)
    for stage in cursor.stages:
        if stage.steps and stage.lengths:
            scheduler.checked_lengths(scheduler.source_for(cursor), cursor, stage)
    return scheduler, cursor


def _as_saved(scheduler: Scheduler, state: State) -> Scheduler:
    """A run that began under version 1 goes on with its Parquet files as that version saw them."""
    if _identity_under(scheduler, state) == state.identity:
        return scheduler
    earlier = scheduler.for_source(scheduler.source.rebuilt(Change(as_version_1=True)))
    return earlier if _identity_under(earlier, state) == state.identity else scheduler


def _is_reweighted(scheduler: Scheduler, state: State) -> bool:
    return bool(scheduler.mix and state.mix and state.mix != tuple(scheduler.mix.counts))


def _identity_under(scheduler: Scheduler, state: State) -> dict[str, Any]:
    """The scheduler's identity, if its mix had the state's weights."""
    if scheduler.mix and _is_reweighted(scheduler, state):
        return _with_mix(scheduler, _mix_of(state, scheduler.mix)).identity
    return scheduler.identity


def _after_changes(now: Scheduler, states: tuple[State, ...]) -> Scheduler:
    """Follow the run's order, without reading records, to count what each dataset has given."""
    if now.mix is None:
        raise UsageError("the state was saved by a loader of a mix, but this one reads no mix.")
    delivered, change = RecordCounts(now.mix), None
    with Progress("finding where each dataset stands", unit="records") as progress:
        for number, state in enumerate(states, 1):
            mix = _mix_of(state, now.mix)
            before = _with_mix(now, mix, Reweighted(mix, change, delivered) if change else None)
            state.check_identity(before.identity)
            cursor, taken = state.cursor, 0
            first = change.epoch if change and change.epoch <= cursor.epoch else 0
            for mix, positions in _whole_epochs(before, range(first, cursor.epoch)):
                delivered.add(mix, positions)
                progress.advance(len(positions))
            mix = _mix_in(before, cursor)
            for positions in _part_of_epoch(before, cursor):
                delivered.add(mix, positions)
                progress.advance(len(positions))
                taken += len(positions)
            key = key_of(now.seed, "weights", number) if now.shuffle is True else None
            change = WeightChange(states[:number], Fraction(len(mix) - taken, sum(state.mix)), key)
    return _with_mix(now, now.mix, Reweighted(now.mix, change, delivered) if change else None)


def _mix_of(state: State, now: Mixed) -> Mixed:
    """The mix with a state's weights. Datasets that were added at its end had none."""
    counts = [*state.mix, *[0] * (len(now.datasets) - len(state.mix))]
    pairs = zip(now.datasets, counts, strict=False)
    has_gaps = any(count and not len(dataset) for dataset, count in pairs)
    if len(counts) > len(now.datasets) or has_gaps or not any(counts):
        raise UsageError(
            "the state was saved with a mix of other datasets. Keep every dataset in its place, "
            "with a weight of 0 if it is no longer wanted, and add new ones at the end."
        )
    return Mixed(now.datasets, counts)


def _with_mix(now: Scheduler, mix: Mixed, reweighted: Reweighted | None = None) -> Scheduler:
    return now.for_source(now.source.rebuilt(Change(mixes=lambda _: mix)), reweighted)


def _mix_in(scheduler: Scheduler, cursor: Cursor) -> Mixed:
    mix = whole_mix(scheduler.source_for(cursor))
    assert mix is not None
    return mix


def _whole_epochs(scheduler: Scheduler, epochs: range) -> Iterator[tuple[Mixed, Int64Array]]:
    for epoch in epochs:
        mix = _mix_in(scheduler, Cursor(epoch))
        for start in range(0, len(mix), COUNTED_AT_ONCE):
            yield mix, np.arange(start, min(len(mix), start + COUNTED_AT_ONCE))


def _part_of_epoch(scheduler: Scheduler, cursor: Cursor) -> Iterator[Int64Array]:
    """The positions in the cursor's epoch that all ranks together have been given."""
    for count, stage in enumerate(cursor.stages, 1):
        so_far = Cursor(cursor.epoch, cursor.stages[:count], cursor.window, cursor.version)
        schedule = scheduler.epoch(so_far).schedule
        yield from schedule.taken_by_all(min(stage.steps, schedule.steps))
