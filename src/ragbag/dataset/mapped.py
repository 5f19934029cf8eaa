"""`ds.map`: a user's function applied to each batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ragbag.batch import allowance
from ragbag.batch.columns import Batch, column_bytes, field_of
from ragbag.batch.pad import Pad, pad_batches, rule_for
from ragbag.batch.ragged import Ragged
from ragbag.dataset.results import as_column, checked_batch, record_shape_of, with_record_shape
from ragbag.dataset.views import View
from ragbag.errors import SchemaError, place
from ragbag.schema import Field, List, Schema, Shape, Tensor
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Change, Facts, Request, Source
from ragbag.turns import call_in_turn, call_out_of_turn

SAMPLE_RECORDS = 2
SAMPLE_LENGTHS = SAMPLE_SHAPES = 64


class Mapped(View):
    def __init__(
        self, inner: Source, function: Callable[..., Batch], *, random: bool, threads: bool
    ) -> None:
        super().__init__(inner)
        self._function, self._takes_rng, self._is_thread_safe = function, random, threads
        self._stream = inner.facts.streams + 1  # each map in a chain draws from its own
        self._fields: dict[str, tuple[Field, bool]] | None = None
        self._shapes: dict[str, Shape] | None = None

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
        )

    def rebuilt(self, change: Change) -> Source:
        return super().rebuilt(change.replace(names=None))  # the function may need any field

    def read(self, request: Request) -> list[Batch]:
        batches = self._results(request)
        for batch in batches:
            for name, column in batch.items():
                column = as_column(name, column)
                if self._has_guessed_axes(name, column):
                    column = self._with_known_axes(name, column, rule_for(name, request.pad))
                batch[name] = column
        return pad_batches(batches, request.pad)

    def _results(self, request: Request) -> list[Batch]:
        batches = self.inner.read(request.replace(encoded=False, pad=False))
        for number, batch in enumerate(batches):
            given = (batch, request.rng(number, self._stream)) if self._takes_rng else (batch,)
            count = request.bounds[number + 1] - request.bounds[number]
            batches[number] = checked_batch(self._call(*given), count)
            allowance.charge(sum(map(column_bytes, batches[number].values())))
        return batches

    def _call(self, *arguments: Any) -> Any:
        call = call_out_of_turn if self._is_thread_safe else call_in_turn
        return call(self._function, *arguments)

    def _has_guessed_axes(self, name: str, column: Any) -> bool:
        """One batch cannot show which of several axes vary, unless they are those that it had."""
        if not isinstance(column, Ragged) or len(column.record_shape) < 2:
            return False
        return column.record_shape != self._shape_before(name)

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
            shapes = {}
            for name, result in self._results(Request.for_batch(sample[:count]))[0].items():
                if isinstance(result, Ragged):
                    shapes[name] = result.record_shape
                elif isinstance(column := as_column(name, result), Ragged):
                    shapes[name] = record_shape_of(column, self._shape_before(name))
            self._shapes = shapes
        return self._shapes

    def _guessed_fields(self) -> set[str]:
        changed = {name for name, (_, is_kept) in self._sampled_fields().items() if not is_kept}
        return changed.union(self.inner.facts.guessed_fields())

    def _sampled_fields(self) -> dict[str, tuple[Field, bool]]:
        """Only the function knows what it returns, and which fields it leaves be, so ask it."""
        if self._fields is None:
            sample, before = np.arange(min(len(self), SAMPLE_RECORDS)), self.inner.schema
            given = self.inner.read(Request.for_batch(sample.copy()))[0]
            fields = {}
            for name, column in self.read(Request.for_batch(sample))[0].items():
                found = field_of(column)
                is_kept = name in given and found == field_of(given[name])
                fields[name] = before[name].delivered if is_kept else found, is_kept
            self._fields = fields
        return self._fields

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        """The stored lengths if a sample shows that the function keeps them; else it is run.

        A random function has no lengths of its own, so stored ones do if it only shortens them.
        """
        if len(indices) and has_lengths(self.inner.schema.get(name)):
            stored = self.inner.lengths(name, indices)
            spread = np.linspace(0, len(indices) - 1, SAMPLE_LENGTHS, dtype=np.int64)
            sample = np.unique([stored.argmin(), stored.argmax(), *spread])
            change = self._measure(name, indices[sample]) - stored[sample]
            if (change <= 0 if self._takes_rng else change == 0).all():
                return stored
        return self._measure(name, indices)

    def _measure(self, name: str, indices: Int64Array) -> Int64Array:
        parts = np.array_split(indices, max(1, len(indices) // SAMPLE_LENGTHS))
        return np.concatenate([Source.lengths(self, name, part.copy()) for part in parts])


def has_lengths(field: Field | None) -> bool:
    field = field and field.delivered
    return isinstance(field, List) or (isinstance(field, Tensor) and len(field.varying_axes) == 1)
