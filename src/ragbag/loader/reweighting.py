"""A mix whose weights changed at a checkpoint: each dataset goes on from where it was.

What a shuffled epoch has delivered is scattered over each dataset, so it is counted for every
record. From then on a dataset gives its records in passes. The first passes catch up: they hold
only the records that have come less often than others. All later ones hold every record.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from fractions import Fraction

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.dataset.mixed import Interleaving, Mixed
from ragbag.dataset.shares import apportion
from ragbag.loader.cursor import State
from ragbag.loader.order import key_of, shuffle
from ragbag.schema.dtypes import Int64Array


class RecordCounts:
    """How often each record of each of a mix's datasets has been delivered."""

    def __init__(self, mix: Mixed) -> None:
        self._starts = offsets_of([len(dataset) for dataset in mix.datasets])
        self._times = np.zeros(self._starts[-1], np.uint32)

    def add(self, mix: Mixed, positions: Int64Array) -> None:
        parts, _ = mix.interleaving.draws_at(positions)
        unused_before = self._starts[mix.used] - mix.joined.starts[:-1]
        np.add.at(self._times, mix.translate(positions) + unused_before[parts], np.uint32(1))

    def of(self, dataset: int) -> np.typing.NDArray[np.uint32]:
        return self._times[self._starts[dataset] : self._starts[dataset + 1]]


@dataclasses.dataclass(frozen=True)
class WeightChange:
    """When the weights changed."""

    states: tuple[State, ...]
    """The loader's state at each change so far. The last is this one's."""
    share_left: Fraction
    """How much of its epoch was left. The new weights fill as large a share of theirs."""
    key: int | None
    """For shuffling each pass. Without it, records come in their stored order."""

    @property
    def epoch(self) -> int:
        return self.states[-1].cursor.epoch

    def records_left(self, size: int) -> int:
        """In its epoch, for a new mix of `size`. If the ranks could share both evenly, they can."""
        state = self.states[-1]
        ranks = state.cursor.stages[-1].batching.ranks if state.cursor.stages else 1
        unit = math.gcd(ranks, size, int(self.share_left * sum(state.mix)))
        return unit * max(1, round(self.share_left * size / unit))


class Reweighted:
    """A mix with its new weights, and the passes by which each of its parts catches up."""

    def __init__(self, mix: Mixed, change: WeightChange, delivered: RecordCounts) -> None:
        self.mix, self.change = mix, change
        passes, finished = [], []
        for number, start in zip(mix.used, mix.joined.starts.tolist(), strict=False):
            times = delivered.of(number)
            fewest, most = int(times.min()), int(times.max())
            passes.append([start + np.flatnonzero(times <= n) for n in range(fewest, most)])
            finished.append(fewest)
        self._finished_passes = np.array(finished)
        self.records = np.concatenate([np.arange(0), *itertools.chain(*passes)])
        """Those of the passes that catch up, part by part, as `mix.joined` numbers them."""
        self.pass_bounds = offsets_of([len(each) for each in itertools.chain(*passes)])
        self.part_bounds = self.pass_bounds[offsets_of([len(each) for each in passes])]
        self.catch_up_draws, self.sizes = np.diff(self.part_bounds), np.diff(mix.joined.starts)
        self.first_pass_draws = np.array(
            [len(each[0]) if each else size for each, size in zip(passes, self.sizes, strict=True)]
        )

    def in_epoch(self, epoch: int) -> Continued:
        """`epoch` is that of the change, which has only its rest left, or a later one."""
        change, counts = self.change, self.mix.interleaving.counts
        rest = apportion(change.records_left(len(self.mix)), list(map(Fraction, counts)))
        if epoch == change.epoch:
            counts, done = rest, np.zeros(len(rest), np.int64)
        else:
            done = np.array(rest) + (epoch - change.epoch - 1) * np.array(counts)
        passes = self._finished_passes + (done - self.first_pass_draws) // self.sizes + 1
        return Continued(self, counts, done, np.minimum(passes, epoch).tolist())


class Continued(Mixed):
    """An epoch of a mix after a change: `counts[k]` draws from part `k`, which follow `done[k]`.

    A part that is itself a mix is read as in its epoch among `part_epochs`.
    """

    def __init__(
        self, reweighted: Reweighted, counts: list[int], done: Int64Array, part_epochs: list[int]
    ) -> None:
        mix = reweighted.mix
        super().__init__(mix.datasets, mix.counts, joined=mix.parts_in(part_epochs))
        self.interleaving, self._reweighted, self._done = Interleaving(counts), reweighted, done

    def _draws_since_change(self, positions: Int64Array) -> tuple[Int64Array, Int64Array]:
        parts, draws = self.interleaving.draws_at(positions)
        return parts, draws + self._done[parts]

    def translate(self, indices: Int64Array) -> Int64Array:
        new, key, bounds = self._reweighted, self._reweighted.change.key, self.joined.starts
        parts, draws = self._draws_since_change(indices)
        starts, sizes = bounds[parts], new.sizes[parts]
        passes, inside = np.divmod(draws - new.catch_up_draws[parts], sizes)
        found: Int64Array = starts + inside
        if key is not None:  # a rotation between two shuffles gives each pass an order of its own
            inside = (shuffle(found, bounds, key_of(key, "first")) - starts + passes) % sizes
            found = shuffle(starts + inside, bounds, key_of(key, "second"))
        is_catching_up = passes < 0
        places = (new.part_bounds[parts] + draws)[is_catching_up]
        found[is_catching_up] = new.records[shuffle(places, new.pass_bounds, key)]
        return found

    def pools(self) -> Int64Array:
        """Bounds that batching by length must keep: where a part ends the pass that it was in."""
        parts, draws = self._draws_since_change(np.arange(len(self)))
        ends = np.flatnonzero(draws == self._reweighted.first_pass_draws[parts])
        return np.union1d([0, len(self)], ends)
