"""`ds.map`: a user's function applied to each batch or record."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.pad import pad_batches
from ragbag.dataset.calls import Calls
from ragbag.dataset.deferred import Deferred, value_of
from ragbag.dataset.media_results import as_files
from ragbag.dataset.named import with_classes_of
from ragbag.dataset.result_types import ResultTypes
from ragbag.dataset.results import column_of_values, has_lists
from ragbag.dataset.views import View
from ragbag.errors import SchemaError, place
from ragbag.schema import Field, Json, List, Schema, Tensor
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.media import Media
from ragbag.source import Change, Facts, Request, Source

MEASURED_AT_ONCE = 64


class Mapped(View):
    def __init__(
        self,
        inner: Source,
        function: Callable[..., Any],
        *,
        batched: bool,
        random: bool,
        threads: bool,
    ) -> None:
        """The options are those of `Dataset.map`."""
        super().__init__(inner)
        self._stream = inner.facts.streams + 1  # each map in a chain draws from its own
        stream = self._stream if random else None
        self._calls = Calls(inner, function, batched=batched, threads=threads, stream=stream)
        self._types = ResultTypes(self._calls)
        self._names: Sequence[str] | None = None
        """The results that are wanted, if not all are."""

    @property
    def schema(self) -> Schema:
        fields = self._types.fields()
        return {name: fields[name] for name in self._names or fields}

    @property
    def facts(self) -> Facts:
        inner = self.inner.facts
        return inner.replace(
            metadata=inner.metadata if self._names is None else self._metadata,
            guessed_fields=lambda: self._types.guessed_fields() & self.schema.keys(),
            meanings=self._meanings,
            is_random=inner.is_random or self._calls.is_random,
            has_map=True,
            streams=self._stream,
            layout=None,
            can_slice=False,
        )

    def _metadata(self) -> dict[str, Any]:
        return with_classes_of(self.inner.facts.metadata(), {name: name for name in self.schema})

    def _meanings(self) -> dict[str, Any]:
        """Those of the fields that the function passes on. Of its own results nothing is known."""
        names, before = self.schema, self.inner.facts.meanings()
        passed_on = self._calls.passed_on.copy().items()
        return {new: before[old] for new, old in passed_on if new in names and old in before}

    def rebuilt(self, change: Change) -> Source:
        if not change.names:
            return super().rebuilt(change)
        view = copy.copy(self)
        view._names = change.names
        return view.rebuilt(change.replace(names=None))  # the function may need any field

    def over(self, inner: Source) -> Source:
        view = copy.copy(self)
        view.inner, view._calls = inner, self._calls.over(inner)
        return view

    def expect(self, indices: Int64Array) -> None:
        self._calls.reader.latest.expect(indices)

    def read(self, request: Request) -> list[Batch]:
        if not (len(request.indices) or self._calls.is_batched):
            return pad_batches([self._no_records(request)], request.pad)
        schema = self.schema if request.encoded else {}
        media = {name: field for name, field in schema.items() if isinstance(field, Media)}
        # What the function passes on is read with what it uses, if it is sure to be wanted.
        passed_on = self._calls.passed_on.copy()
        wanted = (self._names or passed_on) if request.used is None else request.used
        also = {passed_on[name] for name in wanted if name in passed_on and name not in media}
        batches = [self._wanted_of(batch) for batch in self._calls.batches(request, also)]
        for batch in batches:
            for name, column in batch.items():
                if request.used is not None and (type(column) is Deferred or has_lists(column)):
                    continue  # the next function gets lists as lists, for which + means joining
                if request.used is None and name in media:
                    batch[name] = as_files(name, media[name], column)
                else:
                    batch[name] = self._types.column(name, column, request.pad)
        return pad_batches(batches, request.pad)

    def _wanted_of(self, results: Batch) -> Batch:
        for name in set(self._names or ()) - results.keys():
            raise SchemaError(
                f"{place(field=name)}: a batch lacks it. A map function must return the same "
                "fields every time."
            )
        return {name: results[name] for name in self._names} if self._names else results

    def _no_records(self, request: Request) -> Batch:
        """A function of records is not called for an empty batch, so one record shows its form."""
        first = np.arange(min(1, len(self)))
        asked = request.replace(indices=first, bounds=(0, len(first)), pad=False)
        batch = (self if len(first) else self.inner).read(asked)[0]
        return {name: value_of(column)[:0] for name, column in self._wanted_of(batch).items()}

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        """The stored lengths if a sample shows that the function keeps them; else it is run.

        A random function has no lengths of its own, so stored ones do if it only shortens them.
        """
        old, alone = self._calls.passed_on.get(name, name), self.rebuilt(Change([name]))
        if len(indices) and has_lengths(self.inner.schema.get(old)):
            stored = self.inner.lengths(old, indices)
            spread = np.linspace(0, len(indices) - 1, MEASURED_AT_ONCE, dtype=np.int64)
            sample = np.unique([stored.argmin(), stored.argmax(), *spread])
            change = _measure_by_reading(alone, name, indices[sample]) - stored[sample]
            if (change <= 0 if self._calls.is_random else change == 0).all():
                return stored
        return _measure_by_reading(alone, name, indices)


def with_lists_as_arrays(source: Source, names: Iterable[str]) -> Source:
    """For fields that must be arrays, where a map gives lists of numbers, as tokenizers do."""
    if not source.facts.has_map or not (names := set(names)):
        return source
    lists = [n for n in names & set(source.facts.guessed_fields()) if source.schema[n] == Json()]
    function = functools.partial(_lists_as_arrays, lists)
    return Mapped(source, function, batched=True, random=False, threads=True) if lists else source


def _lists_as_arrays(names: list[str], batch: Batch) -> Batch:
    return batch | {name: column_of_values(name, batch[name]) for name in names}


def _measure_by_reading(source: Source, name: str, indices: Int64Array) -> Int64Array:
    parts = np.array_split(indices, max(1, len(indices) // MEASURED_AT_ONCE))
    return np.concatenate([Source.lengths(source, name, part.copy()) for part in parts])


def has_lengths(field: Field | None) -> bool:
    field = field and field.delivered
    return isinstance(field, List) or (isinstance(field, Tensor) and len(field.varying_axes) == 1)
