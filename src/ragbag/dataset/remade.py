"""Views that follow a mix from epoch to epoch, as it goes on to other records."""

from __future__ import annotations

from collections.abc import Callable

from ragbag.dataset.mixed import Mixed
from ragbag.dataset.views import View
from ragbag.kernels.splitmix import GOLDEN
from ragbag.source import Change, Facts, Source

MakeView = Callable[[Source], Source]


def for_every_epoch(first: Source, source: Source, make: MakeView) -> Source:
    """`first` is a view that chose among the source's records, and `make` chooses among others."""
    return Remade(first, source, make) if source.facts.is_sample and len(first) else first


class Remade(View):
    """A filter, the windows or a split's part of a sample, made anew for each later epoch."""

    def __init__(self, first: Source, sample: Source, make: MakeView) -> None:
        super().__init__(first)
        self._sample, self._make = sample, make

    @property
    def facts(self) -> Facts:
        return self.inner.facts.replace(is_sample=True)

    def rebuilt(self, change: Change) -> Source:
        if not change.epoch:
            return super().rebuilt(change)
        later = self._make(self._sample.rebuilt(Change(epoch=change.epoch)))
        later = later.rebuilt(Change(list(self.schema)))
        if len(later) == len(self):
            return later
        # Training loops rely on one length, so a few records are left out or repeated. The epoch
        # is scrambled so that these do not line up with the steps by which the sample moves.
        return Mixed([later], [len(self)], change.epoch * GOLDEN) if len(later) else self.inner
