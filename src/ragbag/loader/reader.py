"""What a reading thread does with a task: plan, read, pad or pack, and convert."""

from __future__ import annotations

import dataclasses
import itertools

from ragbag.batch.columns import Batch, column_bytes
from ragbag.batch.pad import PadArgument, pad_batches
from ragbag.errors import MisfitError, SchemaError, place
from ragbag.loader.delivery import Delivery
from ragbag.loader.hints import Hints
from ragbag.loader.packing import GROWN, pack_batches
from ragbag.loader.plan import Plan, Steps
from ragbag.loader.prefetch import Task
from ragbag.loader.sizes import Budget, Pack
from ragbag.source import Request, Source, where

BATCHES_MEASURED = 3


@dataclasses.dataclass
class Reader:
    source: Source
    plan: Plan
    hints: Hints
    rank: int
    seed: int
    epoch: int
    batch_size: int | Budget | Pack
    pad: PadArgument
    delivery: Delivery
    heaviest_record: int

    def __call__(self, task: Task) -> None:
        try:
            self._read(task, task.first, task.stop)
        except BaseException:
            if task.stop - task.first == 1:
                raise
            # Find the batch at fault, so that the error comes after every batch before it.
            for step in range(task.first, task.stop):
                self._read(task, step, step + 1)
            del task.batches[:], task.sizes[:]  # none fails alone, but the error still counts
            raise

    def _read(self, task: Task, first: int, stop: int) -> None:
        steps = self.plan.take(self.rank, first, stop)
        if not steps.positions:
            return
        if window := self.hints.about_to_read(steps.indices):
            # Reading more than half a window ahead would need more of the cache than was planned.
            records = len(steps.indices) * self.plan.lane_ranks
            task.most_ahead = max(1, window * len(steps.positions) // (2 * records))
        request = Request(steps.indices, steps.bounds, self.seed, self.epoch, steps.positions)
        batches = self._shaped(request, steps, first)
        measured = batches[:: -(-len(batches) // BATCHES_MEASURED)]
        nbytes = sum([column_bytes(column) for batch in measured for column in batch.values()])
        task.makes_objects = list in map(type, batches[0].values())
        task.batches += self.delivery.prepare(batches)
        task.nbytes += nbytes * len(batches) // len(measured) + steps.indices.nbytes
        task.possible_bytes += self.heaviest_record * len(steps.indices)
        task.sizes += [stop - start for start, stop in itertools.pairwise(steps.bounds)]

    def _shaped(self, request: Request, steps: Steps, first: int) -> list[Batch]:
        size, pad = self.batch_size, self.pad
        try:
            if isinstance(size, Pack) and steps.rows:
                batches = self.source.read(request)
                pack_batches(batches, steps.bounds, size, steps.rows)
                return pad_batches(batches, pad)
            batches = self.source.read(request.replace(pad=pad))
            if isinstance(size, Budget) and self.source.facts.has_map:
                for batch in batches:
                    _check_budget(batch, size)
        except MisfitError as error:
            if len(steps.positions) > 1:
                raise
            # The source may have written over the request's indices.
            index = self.plan.take(self.rank, first, first + 1).indices[error.row]
            raise SchemaError(f"{where(self.source, int(index))}, {error}") from None
        return batches


def _check_budget(batch: Batch, budget: Budget) -> None:
    column = batch[budget.field]
    lengths = column.lengths if hasattr(column, "lengths") else batch.get(f"{budget.field}_length")
    if lengths is not None and len(lengths) * lengths.max() > budget.tokens:
        problem = f"{place(field=budget.field)}: it takes its batch over the budget. {GROWN}"
        raise MisfitError(problem, int(lengths.argmax()))
