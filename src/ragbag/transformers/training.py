"""A loader's epochs as a Trainer's, and the loader's position in each checkpoint."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from transformers.trainer_callback import ExportableState, TrainerCallback

from ragbag.batch.columns import Batch
from ragbag.errors import UsageError
from ragbag.loader import Loader


class TrainingBatches:
    """The loader's epochs end to end, cut into stretches as long as the first.

    A Trainer takes every epoch to have one length, and those of a budget or packing can differ by
    a few steps. This way it loses no record: what one of its epochs leaves starts the next.
    """

    def __init__(self, loader: Loader, finish: Callable[[Batch], Batch], rank: int) -> None:
        loader.set_epoch(0)
        self.loader, self.dataset, self._steps = loader, loader.dataset, len(loader)
        self._finish, self._rank = finish, rank
        self._stream: Generator[Batch] | None = None
        self._is_restored = False

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        self._stream = self._stream or self._every_epoch()
        return itertools.islice(self._stream, self._steps)

    def _every_epoch(self) -> Generator[Batch]:
        while True:
            for batch in self.loader:
                # A collator that masks tokens must draw the same after a resume, and the Trainer
                # restores torch's generator only once it has taken the first batches.
                position = f"{self._rank} {self.loader.state_dict()}"
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(zlib.crc32(position.encode()))
                    finished = self._finish(batch)
                yield finished

    def set_epoch(self, epoch: int) -> None:
        """The Trainer calls this for each epoch. It matters when `ignore_data_skip` resumes one."""
        if self._stream is None and not self._is_restored:
            self.loader.set_epoch(epoch)

    def restore(self, position: dict[str, Any]) -> None:
        self.loader.load_state_dict(position)
        self._is_restored = True

    def close(self) -> None:
        """Stop reading ahead."""
        if self._stream:
            self._stream.close()
        self._stream = None


class RagbagPosition(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in a checkpoint's `trainer_state.json`, under this class's name."""

    def __init__(self, position: dict[str, Any] | None = None) -> None:
        """A Trainer that restores callbacks passes `position`, which `on_train_begin` reads."""
        self._batches: TrainingBatches | None = None

    def state(self) -> dict[str, Any]:
        position = None if self._batches is None else self._batches.loader.state_dict()
        return {"args": {"position": position}, "attributes": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        batches = others["train_dataloader"]
        self._batches = batches if isinstance(batches, TrainingBatches) else None
        if self._batches is None or not state.global_step or args.ignore_data_skip:
            return
        if (position := saved.get("args", {}).get("position")) is None:
            raise UsageError(
                "this checkpoint was not saved by ragbag's Trainer, so it does not say which "
                "records are left. To start its epoch again, set ignore_data_skip=True."
            )
        self._batches.restore(position)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._batches is not None:
            self._batches.close()
