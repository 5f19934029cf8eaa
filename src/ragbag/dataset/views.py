"""Views of one source that only map indices."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.schema import Schema
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Facts, Placement, Request, Route, Source


class View(Source):
    """A source that differs from `inner` only in what a subclass overrides."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def translate(self, indices: Int64Array) -> Int64Array:
        """The indices in `inner` of this view's records."""
        return indices

    @property
    def schema(self) -> Schema:
        return self.inner.schema

    @property
    def facts(self) -> Facts:
        return self.inner.facts

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, request: Request) -> list[Batch]:
        return self.inner.read(request.replace(indices=self.translate(request.indices)))

    def route(self, indices: Int64Array) -> Iterable[Route]:
        return self.inner.route(self.translate(indices))

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        return self.inner.lengths(name, self.translate(indices))

    def narrowed(self, names: Sequence[str]) -> Source:
        narrow = copy.copy(self)
        narrow.inner = self.inner.narrowed(names)
        return narrow

    def replace_mixes(self, change: Callable[[Any], Source]) -> Source:
        keeps_indices = type(self).translate is View.translate
        inner = self.inner.replace_mixes(change) if keeps_indices else self.inner
        if inner is self.inner:
            return self
        replaced = copy.copy(self)
        replaced.inner = inner
        return replaced


class Selected(View):
    """Some records of a source, in any order. A range takes no memory."""

    def __init__(self, inner: Source, chosen: Int64Array | range) -> None:
        super().__init__(inner)
        self._chosen = chosen

    def translate(self, indices: Int64Array) -> Int64Array:
        if isinstance(self._chosen, range):
            return self._chosen.start + self._chosen.step * indices
        return self._chosen[indices]

    def __len__(self) -> int:
        return len(self._chosen)

    @property
    def facts(self) -> Facts:
        return self.inner.facts.replace(
            fingerprint=lambda: self._fingerprint, placement=lambda: self._placement
        )

    def narrowed(self, names: Sequence[str]) -> Source:
        return Selected(self.inner.narrowed(names), self._chosen)

    @cached_property
    def _placement(self) -> Placement | None:
        """The files that hold a chosen record. A selection in an order of its own has none."""
        inner, chosen = self.inner.facts.placement(), self._chosen
        if inner is None:
            return None
        if isinstance(chosen, range):
            if chosen.step < 0:
                return None
            starts = np.clip(-((chosen.start - inner.starts) // chosen.step), 0, len(chosen))
        elif (chosen[1:] < chosen[:-1]).any():
            return None
        else:
            starts = np.searchsorted(chosen, inner.starts)
        is_used = starts[1:] > starts[:-1]
        starts = np.append(starts[:-1][is_used], len(chosen))
        return Placement(starts, inner.sizes[is_used], inner.room, inner.samples)

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(self.inner.facts.fingerprint().encode())
        chosen = self._chosen
        digest.update(repr(chosen).encode() if isinstance(chosen, range) else chosen.data)
        return digest.hexdigest()
