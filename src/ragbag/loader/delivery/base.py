"""What every delivery does, and that of NumPy batches, which are handed over as they are."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ragbag.batch.columns import Batch


class Share(NamedTuple):
    """This process's part in an epoch."""

    rank: int
    ranks: int
    ends_full: Callable[[], bool]
    """Whether the last batches of every rank are full. Asking may have to count the records."""


class Delivery:
    """The reading threads call `on_device` and `prepare`. The consumer's thread calls the rest."""

    _gpu: int | None = None

    def start(self, share: Share) -> None:
        """Take the settings of the consumer's thread. No device is touched before this."""
        if cuda := _running_cuda():
            self._gpu = cuda.current_device()

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """Make the loader's device the current one, so that a map's "cuda" does not mean GPU 0."""
        cuda = None if self._gpu is None else _running_cuda()
        with cuda.device(self._gpu) if cuda else contextlib.nullcontext():
            yield

    def prepare(self, batches: list[Batch], first: int) -> list[Any]:
        """One item for each of the batches of the steps from `first` on."""
        return batches

    def hand_over(self, prepared: list[Any]) -> Iterable[Batch]:
        """The batches of those items, each finished as the consumer takes it."""
        return prepared


def _running_cuda() -> Any:
    """torch.cuda, if this process has started to use it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None
