"""`ds.windows`: stretches of one length, over a stream of records or within each."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.batch.columns import Batch, grouped, join_columns, take_rows, ungrouped
from ragbag.batch.pad import check_fill
from ragbag.batch.ragged import Ragged, offsets_of, runs
from ragbag.batch.slices import slice_records
from ragbag.dataset.mapped import MEASURED_AT_ONCE, has_lengths, with_lists_as_arrays
from ragbag.dataset.remade import for_every_epoch
from ragbag.dataset.views import View
from ragbag.dataset.window_index import Pieces, WindowIndex
from ragbag.errors import BadValueError, SchemaError, UsageError, place
from ragbag.progress import Progress
from ragbag.schema import Field, List, Schema, Tensor
from ragbag.schema.dtypes import Array, Int64Array, convert
from ragbag.source import Facts, Placement, Request, Source, where

CHUNK_RECORDS = 2**16


def cut_windows(
    source: Source, length: int, stride: int | None, separator: Any, *, across: bool
) -> Source:
    length = whole_number("a window's length", length, 1)
    stride = length if stride is None else whole_number("stride", stride, 1)
    source = with_lists_as_arrays(source, source.schema)
    for name, field in source.schema.items():
        if not has_lengths(field):
            raise SchemaError(
                f"{place(field=name)}: windows are cut along one varying axis, which {field} "
                "lacks. In fields=, declare it as an rb.Tensor with None for that axis."
            )
    separators = _checked_separators(source.schema, separator)
    cut = functools.partial(_cut, length, stride, separators, across=across)
    return for_every_epoch(cut(source), source, cut)


def _cut(
    length: int, stride: int, separators: dict[str, Array], source: Source, *, across: bool
) -> Windows:
    starts = _lengths_after_zero(source)
    starts[1:] += bool(separators)
    return Windows(source, WindowIndex(starts, length, stride, across=across), separators)


def _checked_separators(schema: Schema, given: Any) -> dict[str, Array]:
    if given is None:
        return {}
    numbers = given if isinstance(given, Mapping) else dict.fromkeys(schema, given)
    if numbers.keys() != schema.keys():
        raise UsageError(f"separator needs a number for each of the fields {list(schema)}.")
    separators = {}
    for name, number in numbers.items():
        check_fill(number, "a separator")
        if not isinstance(field := schema[name].delivered, Tensor):
            raise SchemaError(f"{place(field=name)}: only arrays can have a separator.")
        try:
            separators[name] = convert(np.array([number]), field.dtype)
        except BadValueError as error:
            raise SchemaError(f"{place(field=name)}: as the separator, {error}") from None
    return separators


def _lengths_after_zero(source: Source) -> Int64Array:
    """A zero, and then the length that all the fields have in each record."""
    count, first = len(source), next(iter(source.schema))
    step = MEASURED_AT_ONCE if source.facts.has_map else CHUNK_RECORDS
    lengths = np.zeros(count + 1, np.int64)
    with Progress("reading lengths", count, "records") as progress:
        for start in range(0, count, step):
            indices = np.arange(start, min(count, start + step))
            by_field = _lengths_by_field(source, indices)
            lengths[1 + start : 1 + start + step] = found = by_field[first]
            for name, own in by_field.items():
                if len(rows := np.flatnonzero(found != own)):
                    raise SchemaError(
                        f"{where(source, start + int(rows[0]), name)}: its length is "
                        f"{own[rows[0]]}, but that of {first!r} is {found[rows[0]]}. Fields that "
                        "are cut together must be equally long. Trim them with ds.map()."
                    )
            progress.advance(len(indices))
    return lengths


def _lengths_by_field(source: Source, indices: Int64Array) -> dict[str, Int64Array]:
    """A map's lengths must be exact, so it is run on every record."""
    if not source.facts.has_map:
        return {name: source.lengths(name, indices) for name in source.schema}
    batch = source.read(Request.for_batch(indices))[0]
    return {name: _lengths_of(column) for name, column in batch.items()}


class Windows(View):
    def __init__(self, inner: Source, index: WindowIndex, separators: dict[str, Array]) -> None:
        super().__init__(inner)
        self._index, self._separators, self._can_slice = index, separators, inner.facts.can_slice
        self._schema = {name: self._window_of(f.delivered) for name, f in inner.schema.items()}

    def _window_of(self, field: Field) -> Field:
        if not isinstance(field, Tensor):
            assert isinstance(field, List)
            return List(field.item.delivered)
        return Tensor(field.dtype, [self._index.length if n is None else n for n in field.shape])

    def translate(self, indices: Int64Array) -> Int64Array:
        return self._index.first_records(indices)

    def __len__(self) -> int:
        return self._index.count

    @property
    def schema(self) -> Schema:
        return self._schema

    @property
    def facts(self) -> Facts:
        inner = self.inner.facts
        return inner.replace(
            fingerprint=self._fingerprint,
            placement=self._placement,
            spans_records=inner.spans_records or self._index.across,
            is_sample=False,
            can_slice=False,
            layout=None,
        )

    def _fingerprint(self) -> str:
        index, inner = self._index, self.inner.facts.fingerprint()
        cut = index.length, index.stride, index.across, int(index.starts[-1])
        return hashlib.sha256(f"{inner} windows {cut}".encode()).hexdigest()

    def _placement(self) -> Placement | None:
        """A file in which no window begins counts with the one before it."""
        inner = self.inner.facts.placement()
        if inner is None or not len(self):
            return None
        starts = self._index.first_windows(inner.starts)
        used = np.flatnonzero(starts[1:] > starts[:-1])
        sizes = np.add.reduceat(inner.sizes, used) if self._index.across else inner.sizes[used]
        return dataclasses.replace(inner, starts=np.append(starts[used], len(self)), sizes=sizes)

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        return np.full(len(indices), self._index.length)

    def over(self, inner: Source) -> Source:
        return Windows(inner, self._index, self._separators)

    def read(self, request: Request) -> list[Batch]:
        pieces = self._index.pieces(request.indices)
        if self._can_slice:
            bounds, position = (0, len(pieces.records)), request.positions[-1:]
            asked = Request(pieces.records, bounds, positions=position, slices=pieces.slices)
            parts = self.inner.read(asked)[0]
        else:
            parts = self._from_whole_records(request, pieces)
        windows = {name: self._joined(name, parts[name], pieces) for name in self._schema}
        return request.split_and_pad(windows)

    def _from_whole_records(self, request: Request, pieces: Pieces) -> Batch:
        """Read each batch's records once, as decoding or a map needs all of a record."""
        parts: dict[str, list[Any]] = {name: [] for name in self._schema}
        bounds = itertools.pairwise(pieces.bounds[list(request.bounds)].tolist())
        for (start, stop), position in zip(bounds, itertools.cycle(request.positions)):
            records, rows = np.unique(pieces.records[start:stop], return_inverse=True)
            own = Request(records, (0, len(records)), request.seed, request.epoch, (position,))
            batch = self.inner.read(own.replace(branch=request.branch))[0]
            for name in parts:
                self._check_lengths(name, batch[name], records)
                parts[name].append(_sliced(batch[name], rows, pieces.slices[start:stop]))
        return {name: join_columns(columns) for name, columns in parts.items()}

    def _check_lengths(self, name: str, column: Any, records: Int64Array) -> None:
        index, found = self._index, _lengths_of(column) + bool(self._separators)
        if not index.across:
            found = (found - index.length) // index.stride + 1
        for row in np.flatnonzero(found != index.starts[records + 1] - index.starts[records]):
            raise SchemaError(
                f"{where(self.inner, int(records[row]), name)}: its length is not what it was "
                "when the windows were placed. Apply a map that changes lengths at random after "
                "ds.windows(), or write its results first."
            )

    def _joined(self, name: str, parts: Any, pieces: Pieces) -> Any:
        """Each window, from its pieces."""
        count, field = len(pieces.bounds) - 1, self._schema[name]
        if not isinstance(field, Tensor):
            return grouped(ungrouped(parts)[0], np.arange(count + 1) * self._index.length)
        axis = parts.record_shape.index(None)
        if axis and count:
            rows = np.concatenate([np.moveaxis(part, axis, 0) for part in parts])
        else:
            rows = parts.values
        others = field.shape[:axis] + field.shape[axis + 1 :]
        rows = rows.reshape(count * self._index.length, *others)
        if self._separators:
            rows[self._separator_rows(name, pieces)] = self._separators[name]
        windows = rows.reshape(count, self._index.length, *others)
        return np.ascontiguousarray(np.moveaxis(windows, 1, axis + 1)) if axis else windows

    def _separator_rows(self, name: str, pieces: Pieces) -> Int64Array:
        """A separator is the last item of each piece that reaches its record's end."""
        if pieces.record_ends is not None:
            return pieces.record_ends
        reaches_end = pieces.slices[:, 1] > self.inner.lengths(name, pieces.records)
        return (np.flatnonzero(reaches_end) + 1) * self._index.length - 1


def _lengths_of(column: Any) -> Int64Array:
    lengths: Int64Array = (
        column.lengths if isinstance(column, Ragged) else np.diff(ungrouped(column)[1])
    )
    return lengths


def _sliced(column: Any, rows: Int64Array, slices: Int64Array) -> Any:
    """A stretch of each of those rows."""
    if isinstance(column, Ragged):
        return slice_records(column, rows, slices)
    (items, offsets), counts = ungrouped(column), slices[:, 1] - slices[:, 0]
    return grouped(take_rows(items, runs(offsets[rows] + slices[:, 0], counts)), offsets_of(counts))
