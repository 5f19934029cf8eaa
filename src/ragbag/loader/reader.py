"""What a reading thread does with a task: find its records, read, pad or pack, and convert."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools

from ragbag.batch.allowance import Exceeded
from ragbag.batch.columns import Batch, column_bytes
from ragbag.batch.pad import PadArgument, pad_batches
from ragbag.errors import MisfitError, SchemaError, place
from ragbag.loader.cursor import Batching
from ragbag.loader.delivery import Delivery
from ragbag.loader.grouping import padded_lengths
from ragbag.loader.model_inputs import packed_inputs, padded_inputs
from ragbag.loader.order import key_of
from ragbag.loader.packing import GrownError, pack_batches
from ragbag.loader.prefetch import Task
from ragbag.loader.schedule import Steps
from ragbag.loader.scheduler import Epoch
from ragbag.loader.sizes import Budget, Pack
from ragbag.source import Request, Source, where
from ragbag.storage.threads import Interrupted

BATCHES_MEASURED = 3
MAX_DRAWS = 100
"""How often a random map is run on a batch, before its records are taken not to fit."""


@dataclasses.dataclass
class Reader:
    source: Source
    """It has the records of `epoch.source`."""
    epoch: Epoch
    rank: int
    seed: int
    batch_size: int | Budget | Pack
    batching: Batching
    pad: PadArgument
    delivery: Delivery
    heaviest_record: int
    is_for_model: bool

    def __post_init__(self) -> None:
        self.facts = self.source.facts

    def __call__(self, task: Task) -> None:
        try:
            self._read(task, task.first, task.stop)
        except (Exceeded, Interrupted):
            raise
        except BaseException as error:
            if task.stop - task.first == 1:
                raise
            # Find the batch at fault, so that the error comes after every batch before it.
            task.allowance.used = 0
            for step in range(task.first, task.stop):
                self._read(task, step, step + 1)
            if not isinstance(error, GrownError):  # which a single step mends by drawing again
                del task.batches[:], task.sizes[:]  # none fails alone, but the error still counts
                raise

    def _read(self, task: Task, first: int, stop: int) -> None:
        schedule = self.epoch.schedule
        steps = schedule.take(self.rank, first, stop)
        if not steps.positions:
            return
        if window := self.epoch.fetch_ahead.about_to_read(steps.indices):
            # Reading more than half a window ahead would need more of the cache than was planned.
            records = len(steps.indices) * schedule.partition_ranks
            task.most_ahead = max(1, window * len(steps.positions) // (2 * records))
        with self.delivery.on_device() if self.facts.has_map else contextlib.nullcontext():
            batches = self._shaped(steps, self.seed) if stop - first > 1 else self._one_batch(steps)
        measured = batches[:: -(-len(batches) // BATCHES_MEASURED)]
        nbytes = sum([column_bytes(column) for batch in measured for column in batch.values()])
        task.makes_objects = list in map(type, batches[0].values())
        task.origins = self.facts.origins
        task.batches += self.delivery.prepare(batches, first)
        task.nbytes += nbytes * len(batches) // len(measured) + steps.indices.nbytes
        task.possible_bytes += self.heaviest_record * len(steps.indices)
        task.sizes += [stop - start for start, stop in itertools.pairwise(steps.bounds)]

    def _one_batch(self, steps: Steps) -> list[Batch]:
        """Draw again if a random map makes the records too long, and name one that cannot fit."""
        seed, draws = self.seed, 1
        while True:
            try:  # the source may write over the indices that it is given
                return self._shaped(steps._replace(indices=steps.indices.copy()), seed)
            except MisfitError as error:
                may_shrink = isinstance(error, GrownError) and self.facts.is_random
                if not may_shrink or draws == MAX_DRAWS:
                    record = where(self.source, int(steps.indices[error.row]))
                    raise SchemaError(f"{record}, {error}") from None
            seed, draws = abs(key_of(self.seed, "draw", draws)), draws + 1

    def _shaped(self, steps: Steps, seed: int) -> list[Batch]:
        size = self.batch_size
        request = Request(steps.indices, steps.bounds, seed, self.epoch.number, steps.positions)
        if isinstance(size, Pack) and steps.rows:
            batches = self.source.read(request)
            if self.is_for_model:
                return packed_inputs(batches, steps.bounds, size, steps.rows, self.pad)
            pack_batches(batches, steps.bounds, size, steps.rows)
            return pad_batches(batches, self.pad)
        request.pad = False if self.is_for_model else self.pad
        batches = self.source.read(request)
        if isinstance(size, Budget) and self.facts.has_map:
            for batch in batches:
                _check_budget(batch, self.batching)
        return [padded_inputs(each, self.pad) for each in batches] if self.is_for_model else batches


def _check_budget(batch: Batch, budget: Batching) -> None:
    column = batch[budget.field]
    lengths = column.lengths if hasattr(column, "lengths") else batch.get(f"{budget.field}_length")
    if lengths is not None and len(lengths) * padded_lengths(lengths, budget).max() > budget.tokens:
        problem = f"{place(field=budget.field)}: it takes its batch over the budget."
        raise GrownError(problem, int(lengths.argmax()))
