"""`ds.map`: a user's function applied to each batch or record."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ragbag.batch import allowance
from ragbag.batch.columns import Batch, column_bytes, field_of
from ragbag.batch.pad import Pad, pad_batches, rule_for
from ragbag.batch.ragged import Ragged
from ragbag.dataset.calls import Calls
from ragbag.dataset.deferred import Deferred, value_of
from ragbag.dataset.media_results import as_files
from ragbag.dataset.named import Named
from ragbag.dataset.results import (
    as_column,
    as_dense,
    checked_batch,
    column_of_values,
    record_shape_of,
    with_record_shape,
)
from ragbag.dataset.views import View
from ragbag.errors import SchemaError, place
from ragbag.schema import Field, Json, List, Schema, Shape, Tensor
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.media import Media
from ragbag.source import Change, Facts, Request, Source

SAMPLE_RECORDS = 2
SAMPLE_LENGTHS = SAMPLE_SHAPES = 64


class Mapped(View):
    def __init__(self, inner: Source, function: Callable[..., Any], **options: bool) -> None:
        """The options are those of `Dataset.map`."""
        super().__init__(inner)
        self._function, self._options = function, options
        self._takes_rng, self._is_batched = options["random"], options["batched"]
        self._stream = inner.facts.streams + 1  # each map in a chain draws from its own
        self._calls = Calls(
            inner,
            function,
            batched=self._is_batched,
            threads=options["threads"],
            stream=self._stream if self._takes_rng else None,
        )
        self._passed_on: dict[str, str] = {}
        """For each result that has been seen to be an input, that input's name."""
        self._fields: dict[str, tuple[Field, bool]] | None = None
        self._shapes: dict[str, Shape] | None = None
        self._sampled_dtypes: dict[str, Any] = {}

    @property
    def schema(self) -> Schema:
        return {name: field for name, (field, _) in self._sampled_fields().items()}

    @property
    def facts(self) -> Facts:
        inner = self.inner.facts
        return inner.replace(
            guessed_fields=self._guessed_fields,
            is_random=inner.is_random or self._takes_rng,
            has_map=True,
            streams=self._stream,
            layout=None,
            can_slice=False,
        )

    def rebuilt(self, change: Change) -> Source:
        whole = super().rebuilt(change.replace(names=None))  # the function may need any field
        if not change.names or list(change.names) == list(self.schema):
            return whole
        return Named(whole, {name: name for name in change.names})

    def over(self, inner: Source) -> Source:
        view = Mapped(inner, self._function, **self._options)
        view._fields, view._shapes, view._passed_on = self._fields, self._shapes, self._passed_on
        view._calls.used, view._sampled_dtypes = self._calls.used, self._sampled_dtypes
        return view

    def expect(self, indices: Int64Array) -> None:
        self._calls.reader.latest.expect(indices)

    def read(self, request: Request) -> list[Batch]:
        is_copy = request.encoded or request.keeps_files
        media = {n: f for n, f in self.schema.items() if isinstance(f, Media)} if is_copy else {}
        batches = self._results(request, media)
        for batch in batches:
            for name, column in list(batch.items()):
                if not (request.defers or request.needed is None or name in request.needed):
                    del batch[name]
                elif request.encoded and name in media:
                    batch[name] = as_files(name, media[name], column)
                elif request.defers and (type(column) is Deferred or _has_lists(column)):
                    continue  # the next function gets lists as lists, for which + means joining
                elif type(column) is not Deferred:
                    batch[name] = self._settled(name, column, request)
                else:
                    batch[name] = self._passed_on_value(name, column.value())
        return pad_batches(batches, request.pad)

    def _results(self, request: Request, unwanted: Iterable[str] = ()) -> list[Batch]:
        """What the function gives. An input that it passes on is Deferred."""
        wanted = self._passed_on.keys() if request.needed is None else request.needed
        also = {self._passed_on[n] for n in self._passed_on.keys() & wanted - set(unwanted)}
        batches = []
        for number, (given, result) in enumerate(self._calls.results(request, also)):
            count = request.bounds[number + 1] - request.bounds[number]
            if not (count or self._is_batched):
                result = self._no_records()
            batches.append(batch := checked_batch(result, count, is_batched=self._is_batched))
            names = {id(column): name for name, column in given.items()}
            passed_on = {new: names[id(c)] for new, c in batch.items() if type(c) is Deferred}
            if not passed_on.items() <= self._passed_on.items():
                self._passed_on = self._passed_on | passed_on  # other threads may be reading it
            allowance.charge(sum(map(column_bytes, batch.values())))
        return batches

    def _no_records(self) -> Batch:
        """A function of records is not called for an empty batch, so one record shows its form."""
        if not len(self):
            batch = self.inner.read(Request.for_batch(np.zeros(0, np.int64)))[0]
        else:
            batch = self.read(Request.for_batch(np.zeros(1, np.int64)))[0]
        return {name: column[:0] for name, column in batch.items()}

    def _passed_on_value(self, name: str, column: Any) -> Any:
        is_array = isinstance(self.inner.schema.get(self._passed_on[name]), Tensor)
        return column_of_values(name, column) if is_array and _has_lists(column) else column

    def _settled(self, name: str, column: Any, request: Request) -> Any:
        """A result as a column of the same form in every batch."""
        given, column = column, self._as_column(name, column)
        if not isinstance(column, Ragged):
            return column
        if _has_lists(given) and not len(column.values):  # empty lists do not show their type
            if name not in self._sampled_shapes():
                return given
            column = column.with_values(column.values.astype(self._sampled_dtypes[name]))
        shape = (None,) if self._is_batched else self._sampled_shapes().get(name, (None,))
        if (dense := as_dense(column, shape)) is not None:
            return dense
        # One batch cannot show which of several axes vary, unless they are those that it had.
        if len(column.record_shape) < 2 or column.record_shape == self._shape_before(name):
            return column
        return self._with_known_axes(name, column, rule_for(name, request.pad))

    def _as_column(self, name: str, column: Any) -> Any:
        return (as_column if self._is_batched else column_of_values)(name, column)

    def _shape_before(self, name: str) -> Shape | None:
        field = self.inner.schema.get(name)
        return getattr(field and field.delivered, "shape", None)

    def _with_known_axes(self, name: str, column: Ragged, rule: Pad) -> Ragged:
        shape = self._sampled_shapes().get(name, ())
        if len(shape) != len(column.record_shape):
            return column
        if None in shape:
            return with_record_shape(column, shape)
        if column.record_shape.count(None) > 1 and (rule.length is not None or rule.multiple > 1):
            raise SchemaError(
                f"{place(field=name)}: the map function gives the shape {shape} in every sampled "
                f"record, so it is not known which axis {rule} is for. Return "
                "rb.Ragged.from_arrays(arrays, record_shape), with None for that axis."
            )
        return column

    def _sampled_shapes(self) -> dict[str, Shape]:
        """Each ragged result's shape, with None for the axes that are seen or known to vary."""
        if self._shapes is None:
            count, placement = len(self), self.inner.facts.placement()
            is_fetched = placement is not None and placement.room is not None
            stop = min(count, SAMPLE_SHAPES) if is_fetched else count
            sample = np.unique(np.linspace(0, stop, SAMPLE_SHAPES, False, dtype=np.int64))
            request = Request.for_batch(sample[:count]).replace(needed=frozenset())
            shapes = {}
            for name, result in self._results(request)[0].items():
                if isinstance(result, Ragged):
                    shapes[name] = result.record_shape
                elif isinstance(column := self._as_column(name, result), Ragged):
                    is_list = isinstance(result[0], list)  # a tokenizer's vary, though cut alike
                    found = record_shape_of(column, self._shape_before(name))
                    shapes[name] = (None,) if is_list else found
                    self._sampled_dtypes[name] = column.dtype
            self._shapes = shapes
        return self._shapes

    def _guessed_fields(self) -> set[str]:
        changed = {name for name, (_, is_kept) in self._sampled_fields().items() if not is_kept}
        guessed = self.inner.facts.guessed_fields()
        return changed.union(n for n in self._fields or () if self._passed_on.get(n, n) in guessed)

    def _sampled_fields(self) -> dict[str, tuple[Field, bool]]:
        """Only the function knows what it returns, and which fields it leaves be, so ask it."""
        if self._fields is None and not (len(self) or self._is_batched):
            self._fields = {name: (f.delivered, True) for name, f in self.inner.schema.items()}
        if self._fields is None:
            request = Request.for_batch(np.arange(min(len(self), SAMPLE_RECORDS)))
            request = request.replace(needed=frozenset(), keeps_files=True)
            results = self._results(request)[0]
            self._fields = {n: self._field_of(n, c, request) for n, c in results.items()}
        return self._fields

    def _field_of(self, name: str, column: Any, request: Request) -> tuple[Field, bool]:
        before = self.inner.schema
        if type(column) is Deferred and (field := before.get(self._passed_on[name])):
            may_change = self._takes_rng and self._passed_on[name] in self._calls.used
            return field if column.has_stored_form() and not may_change else field.delivered, True
        found = field_of(self._settled(name, value_of(column), request))
        if name in self._calls.used:
            given = self._calls.reader.read(request, [name])[0][name].value()
            if found == field_of(given):
                return before[name].delivered, True
        return found, False

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        """The stored lengths if a sample shows that the function keeps them; else it is run.

        A random function has no lengths of its own, so stored ones do if it only shortens them.
        """
        old = self._passed_on.get(name, name)
        if len(indices) and has_lengths(self.inner.schema.get(old)):
            stored = self.inner.lengths(old, indices)
            spread = np.linspace(0, len(indices) - 1, SAMPLE_LENGTHS, dtype=np.int64)
            sample = np.unique([stored.argmin(), stored.argmax(), *spread])
            change = measure_by_reading(self, name, indices[sample]) - stored[sample]
            if (change <= 0 if self._takes_rng else change == 0).all():
                return stored
        return measure_by_reading(self, name, indices)


def _has_lists(column: Any) -> bool:
    return type(column) is list and bool(column) and type(column[0]) is list


def with_lists_as_arrays(source: Source, names: Iterable[str]) -> Source:
    """For fields that must be arrays, where a map gives lists of numbers, as tokenizers do."""
    if not source.facts.has_map or not (names := set(names)):
        return source
    lists = [n for n in names & set(source.facts.guessed_fields()) if source.schema[n] == Json()]
    function = functools.partial(_lists_as_arrays, lists)
    return Mapped(source, function, batched=True, random=False, threads=True) if lists else source


def _lists_as_arrays(names: list[str], batch: Batch) -> Batch:
    return batch | {name: column_of_values(name, batch[name]) for name in names}


def measure_by_reading(source: Source, name: str, indices: Int64Array) -> Int64Array:
    parts = np.array_split(indices, max(1, len(indices) // SAMPLE_LENGTHS))
    return np.concatenate([Source.lengths(source, name, part.copy()) for part in parts])


def has_lengths(field: Field | None) -> bool:
    field = field and field.delivered
    return isinstance(field, List) or (isinstance(field, Tensor) and len(field.varying_axes) == 1)
