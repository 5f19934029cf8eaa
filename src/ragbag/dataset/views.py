"""Views of one source that only map indices."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.schema import Schema
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Change, Facts, Placement, Request, Route, Source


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

    def expect(self, indices: Int64Array) -> None:
        self.inner.expect(self.translate(indices))

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        return self.inner.lengths(name, self.translate(indices))

    def rebuilt(self, change: Change) -> Source:
        keeps_indices = type(self).translate is View.translate
        inner = self.inner.rebuilt(change if keeps_indices else change.keeping_records())
        return self if inner is self.inner else self.over(inner)

    def over(self, inner: Source) -> Source:
        """The same view of another source."""
        view = copy.copy(self)
        view.inner = inner
        return view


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
            fingerprint=lambda: self._fingerprint,
            placement=lambda: self._placement,
            is_sample=False,
        )

    def over(self, inner: Source) -> Source:
        return Selected(inner, self._chosen)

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
        return dataclasses.replace(inner, starts=starts, sizes=inner.sizes[is_used])

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(self.inner.facts.fingerprint().encode())
        chosen = self._chosen
        digest.update(repr(chosen).encode() if isinstance(chosen, range) else chosen.data)
        return digest.hexdigest()
