"""Evaluating each record once, on any number of ranks.

transformers repeats records until the last batch of every rank is full, and lets them into the
loss. Here batches may differ in size. A rank that has run out repeats its last batch, since ranks
that share a model must all call it, and the results of that step are dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import find_batch_size, gather_object, recursively_apply

from ragbag.batch.columns import Batch
from ragbag.dataset.dataset import Dataset
from ragbag.loader import Loader
from ragbag.loader.model_inputs import IGNORED_LABEL


def share_of(dataset: Dataset, batch_size: int, rank: int, ranks: int) -> tuple[Dataset, int, int]:
    """A rank's records, its steps and those of the busiest rank.

    Ranks take batches in turn, so gathering each step gives the records in their own order.
    """
    batches = -(-len(dataset) // batch_size)
    own = np.flatnonzero(np.arange(len(dataset)) // batch_size % ranks == rank)
    share = dataset.select(own if len(own) else slice(1))  # something to repeat
    return share, len(range(rank, batches, ranks)), -(-batches // ranks)


class EvaluationBatches(DataLoaderStateMixin):  # type: ignore[misc]
    """One pass over `dataset`, of which `loader` has this rank's `own_steps` out of `steps`."""

    def __init__(
        self,
        dataset: Dataset,
        loader: Loader,
        own_steps: int,
        steps: int,
        finish: Callable[[Batch], Batch],
        accelerator: Any,
    ) -> None:
        self.dataset, self.gradient_state = dataset, accelerator.gradient_state
        self._loader, self._own_steps, self._steps = loader, own_steps, steps
        self._finish, self._accelerator = finish, accelerator
        self._rows, self._is_repeat = 0, False
        self._losses: list[tuple[Any, Any]] = []

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        batch: Batch = {}
        self._losses = []
        self._loader.set_epoch(0)
        batches = iter(self._loader)
        self.begin()  # so that `batch_eval_metrics` is told of the last step
        try:
            for step in range(self._steps):
                batch = next(batches, batch)
                inputs = self._finish(batch)
                self._rows, self._is_repeat = find_batch_size(inputs), step >= self._own_steps
                self.end_of_dataloader = step == self._steps - 1
                yield inputs
            next(batches, None)  # the loader's epoch ends
        finally:
            self.end()

    def gather(self, tensors: Any, full_rows: int) -> Any:
        """This step's results from all ranks, in the order of the ranks."""

        def gather_one(tensor: Any) -> Any:
            tensor, accelerator = tensor if tensor.ndim else tensor[None], self._accelerator
            if len(tensor) == full_rows:  # the Trainer repeats a loss as if the batch were full
                tensor = tensor[: self._rows]
            count = torch.tensor([0 if self._is_repeat else len(tensor)], device=accelerator.device)
            counts = accelerator.gather(count).tolist()
            padded = accelerator.pad_across_processes(tensor.contiguous(), dim=0)
            parts = accelerator.gather(padded).chunk(len(counts))
            return torch.cat([part[:size] for part, size in zip(parts, counts, strict=True)])

        return recursively_apply(gather_one, tensors)

    def note_loss(self, loss: Any, labels: Any) -> None:
        """`loss` is the mean over this step's labelled tokens or, if none, over its records."""
        has_tokens = torch.is_tensor(labels) and labels.ndim > 1 and not labels.is_floating_point()
        if not self._is_repeat:
            self._losses.append(
                (loss, (labels != IGNORED_LABEL).sum() if has_tokens else self._rows)
            )

    def mean_loss(self) -> float | None:
        """The mean over all ranks and steps, which no change of batches or ranks alters."""
        own = [(float(loss), int(weight)) for loss, weight in self._losses if weight]
        losses = gather_object(own)
        total = sum(weight for _, weight in losses)
        return sum(loss * weight for loss, weight in losses) / total if total else None
