"""Lazy views of one source: a selection of its records, and a function of its batches."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch, field_of
from ragbag.batch.pad import PadArgument
from ragbag.batch.ragged import Ragged
from ragbag.batch.record import Record
from ragbag.batch.tensors import is_tensor, to_numpy
from ragbag.errors import SchemaError, place
from ragbag.schema import Field, List, Schema, Tensor
from ragbag.schema.dtypes import Int64Array, is_supported
from ragbag.source import Placement, Request, Source

SAMPLE_RECORDS = 2
SAMPLE_LENGTHS = 64


class View(Source):
    """A source that differs from `inner` only in what a subclass overrides."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.is_random = inner.is_random

    def translate(self, indices: Int64Array) -> Int64Array:
        """The indices in `inner` of this view's records."""
        return indices

    @property
    def schema(self) -> Schema:
        return self.inner.schema

    def certain_fields(self) -> dict[str, Field | None]:
        return self.inner.certain_fields()

    @property
    def metadata(self) -> dict[str, Any]:
        return self.inner.metadata

    @property
    def skipped(self) -> Sequence[str]:  # type: ignore[override]
        return self.inner.skipped

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, request: Request) -> list[Batch]:
        return self.inner.read(request.with_indices(self.translate(request.indices)))

    def read_padded(self, request: Request, pad: PadArgument) -> list[Batch]:
        return self.inner.read_padded(request.with_indices(self.translate(request.indices)), pad)

    def fingerprint(self) -> str:
        return self.inner.fingerprint()

    def where(self, index: int, field: str | None = None) -> str:
        return self.inner.where(int(self.translate(np.array([index]))[0]), field)

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        return self.inner.lengths(name, self.translate(indices))

    def placement(self) -> Placement | None:
        return self.inner.placement()

    def expect(self, indices: Int64Array) -> None:
        self.inner.expect(self.translate(indices))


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

    def record(self, index: int) -> Record | None:
        return self.inner.record(int(self._chosen[index]))

    def placement(self) -> Placement | None:
        return self._placement

    @cached_property
    def _placement(self) -> Placement | None:
        """The files that hold a chosen record. A selection in an order of its own has none."""
        inner, chosen = self.inner.placement(), self._chosen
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
        return Placement(
            np.append(starts[:-1][is_used], len(chosen)), inner.sizes[is_used], inner.room
        )

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(self.inner.fingerprint().encode())
        chosen = self._chosen
        digest.update(repr(chosen).encode() if isinstance(chosen, range) else chosen.data)
        return digest.hexdigest()


class Mapped(View):
    """A user's function applied to each batch."""

    def __init__(self, inner: Source, function: Callable[..., Batch], *, random: bool) -> None:
        super().__init__(inner)
        self._function, self._takes_rng = function, random
        self.is_random |= random
        # Each map in a chain draws from a stream of its own.
        self._stream = 1
        while isinstance(inner, View):
            self._stream += isinstance(inner, Mapped)
            inner = inner.inner

    def read(self, request: Request) -> list[Batch]:
        plain = dataclasses.replace(request, encoded=False) if request.encoded else request
        batches = self.inner.read(plain)
        for number, batch in enumerate(batches):
            if self._takes_rng:
                result = self._function(batch, request.rng(number, self._stream))
            else:
                result = self._function(batch)
            batches[number] = _checked(result, request.bounds[number + 1] - request.bounds[number])
        return batches

    read_padded = Source.read_padded  # the function must see the batch first

    @property
    def schema(self) -> Schema:
        return {name: field for name, (field, _) in self._sampled_fields.items()}

    def certain_fields(self) -> dict[str, Field | None]:
        before = self.inner.certain_fields()
        return {
            name: field if is_unchanged and before[name] else None
            for name, (field, is_unchanged) in self._sampled_fields.items()
        }

    @cached_property
    def _sampled_fields(self) -> dict[str, tuple[Field, bool]]:
        """Only the function knows what it returns, and which fields it leaves be, so ask it."""
        count = min(len(self), SAMPLE_RECORDS)
        request, before = Request(np.arange(count), (0, count)), self.inner.schema
        given, returned = self.inner.read(request)[0], self.read(request)[0]
        fields = {}
        for name, column in returned.items():
            found = field_of(column)
            is_unchanged = name in given and found == field_of(given[name])
            fields[name] = before[name].delivered if is_unchanged else found, is_unchanged
        return fields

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

    def count_up_to(self, wanted: int) -> int:
        return self.inner.count_up_to(wanted)

    def is_counted(self) -> bool:
        return self.inner.is_counted()


def has_lengths(field: Field | None) -> bool:
    field = field and field.delivered
    return isinstance(field, List) or (isinstance(field, Tensor) and len(field.varying_axes) == 1)


def _checked(result: Any, count: int) -> Batch:
    if not isinstance(result, Mapping) or not result:
        found = "an empty one" if isinstance(result, Mapping) else type(result).__name__
        raise SchemaError(f"a map function must return the batch as a dict, not {found}.")
    for name, column in result.items():
        is_column = hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0
        if is_column and not isinstance(column, Mapping | str | bytes):
            found = f"{len(column)} records"
        else:
            found = f"a lone {type(column).__name__}"
        if found != f"{count} records":
            raise SchemaError(
                f"{place(field=name)}: the map function was given {count} records and returned "
                f"{found}. It must keep the number of records; to drop some, use ds.select()."
            )
    return {name: _as_column(name, column) for name, column in result.items()}


def _as_column(name: str, column: Any) -> Any:
    """A list of arrays is a Ragged. All its axes vary, as one batch cannot show which are fixed."""
    if not isinstance(column, list | tuple) or not column:
        return column
    if not all(type(value) is np.ndarray or is_tensor(value) for value in column):
        return column
    arrays = list(map(to_numpy, column))
    kinds = {(array.dtype, array.ndim) for array in arrays}
    if not all(is_supported(dtype) for dtype, _ in kinds):
        return column
    if not any(rank for _, rank in kinds):
        return np.array(arrays) if len(kinds) == 1 else column
    try:
        return Ragged.from_arrays(arrays, (None,) * arrays[0].ndim)
    except SchemaError as error:
        raise SchemaError(f"{place(field=name)}: as the map function gave it, {error}") from None
