"""What a reading thread does with a task: plan, read, pad and convert."""

from __future__ import annotations

import dataclasses
import itertools
import operator

from ragbag.batch.columns import Batch, column_bytes
from ragbag.batch.pad import PadArgument, pad_batch
from ragbag.errors import BadValueError, SchemaError
from ragbag.loader.delivery import Delivery
from ragbag.loader.plan import Plan, Steps
from ragbag.loader.prefetch import Task
from ragbag.source import Request, Source

BATCHES_MEASURED = 3


@dataclasses.dataclass
class Reader:
    source: Source
    plan: Plan
    rank: int
    seed: int
    epoch: int
    pad: PadArgument
    delivery: Delivery

    def __call__(self, task: Task) -> None:
        try:
            self._read(task, task.first, task.stop)
        except Exception:
            if task.stop - task.first == 1:
                raise
            # Find the batch at fault, so that the error comes after every batch before it.
            for step in range(task.first, task.stop):
                self._read(task, step, step + 1)
            raise

    def _read(self, task: Task, first: int, stop: int) -> None:
        steps = self.plan.take(self.rank, first, stop)
        if not steps.positions:
            return
        request = Request(steps.indices, steps.bounds, self.seed, self.epoch, steps.positions)
        batches = self.source.read(request)
        if self.pad is not False:
            batches = [self._shape(batch, number, first) for number, batch in enumerate(batches)]
        measured = batches[:: -(-len(batches) // BATCHES_MEASURED)]
        nbytes = sum([column_bytes(column) for batch in measured for column in batch.values()])
        task.batches += self.delivery.prepare(batches)
        task.nbytes += nbytes * len(batches) // len(measured) + 8 * len(steps.indices)
        task.sizes += itertools.starmap(
            operator.sub, zip(steps.bounds[1:], steps.bounds, strict=False)
        )

    def _shape(self, batch: Batch, number: int, first: int) -> Batch:
        try:
            return pad_batch(batch, self.pad)
        except BadValueError as error:
            steps: Steps = self.plan.take(self.rank, first + number, first + number + 1)
            raise SchemaError(
                f"{self.source.where(int(steps.indices[error.row]))}, {error}"
            ) from None
