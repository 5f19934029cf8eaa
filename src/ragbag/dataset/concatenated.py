"""Several sources, end to end."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch, field_of, join_columns, take_rows
from ragbag.batch.flat import conform
from ragbag.batch.gather import Layout
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.batch.tensors import is_tensor, to_numpy
from ragbag.dataset.gathering import gather_across
from ragbag.dataset.kernels.route import sort_by_part
from ragbag.dataset.meanings import common_meanings
from ragbag.errors import SchemaError, place
from ragbag.kernels.memory import address_of
from ragbag.schema import Field, List, Schema
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import widen
from ragbag.source import Change, Facts, Placement, Request, Route, Source


class Concatenated(Source):
    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = list(parts)
        self.starts = offsets_of([len(part) for part in parts])
        self._facts = facts = [part.facts for part in parts]
        self._schemas = [part.schema for part in parts]
        self._decodes_all = any(each.has_map for each in facts) and _media_differ(self._schemas)
        if self._decodes_all:
            self._schemas = [{n: f.delivered for n, f in each.items()} for each in self._schemas]
        self._schema = _common_schema(self._schemas)
        self._fitting_forms: set[tuple[Any, ...]] = set()
        self._known: dict[str, Any] = {
            "skipped": [message for each in facts for message in each.skipped],
            "files": [source for each in facts for source in each.files],
            "is_random": any(each.is_random for each in facts),
            "has_map": any(each.has_map for each in facts),
            "spans_records": any(each.spans_records for each in facts),
            "is_sample": any(each.is_sample for each in facts),
            "can_slice": all(each.can_slice for each in facts),
            "origins": sum(each.origins for each in facts),
            "layout": _shared_layout([each.layout for each in facts]),
        }

    def __reduce__(self) -> Any:
        return Concatenated, (self.parts,)

    @property
    def schema(self) -> Schema:
        return self._schema

    @property
    def facts(self) -> Facts:
        lazy = self._fingerprint, self._placement, self._metadata, self._guessed_fields
        return Facts(*lazy, lambda: common_meanings(self.parts), **self._known)

    def _guessed_fields(self) -> set[str]:
        return {name for facts in self._facts for name in facts.guessed_fields()}

    def _metadata(self) -> dict[str, Any]:
        """What all parts agree on."""
        first, *others = (facts.metadata() for facts in self._facts)
        return {
            name: value
            for name, value in first.items()
            if all(name in other and other[name] == value for other in others)
        }

    def __len__(self) -> int:
        return int(self.starts[-1])

    def rebuilt(self, change: Change) -> Source:
        return self.with_parts(rebuilt_alike(self.parts, change))

    def as_parts(self) -> Sequence[Source]:
        return self.parts

    def with_parts(self, parts: Sequence[Source]) -> Concatenated:
        """Itself if those are its own parts, which keeps what callers have worked out for it."""
        return self if all(map(operator.is_, parts, self.parts)) else Concatenated(parts)

    def route(self, indices: Int64Array) -> Iterator[Route]:
        for number, inner, rows in self._by_part(indices):
            for origin, found, within in self.parts[number].route(inner):
                yield Route(origin, found, rows if within is None else rows[within])

    def expect(self, indices: Int64Array) -> None:
        for number, inner, _ in self._by_part(indices):
            self.parts[number].expect(inner)

    def _by_part(self, indices: Int64Array) -> Iterator[tuple[int, Int64Array, Int64Array]]:
        """For each part that has some: its number, their indices in it, and their rows here."""
        indices = np.ascontiguousarray(indices, np.int64)
        rows, inner, scratch = np.empty((3, len(indices) + 1), np.int64)
        stops = np.zeros(len(self.parts), np.int64)
        sort_by_part(
            address_of(indices),
            len(indices),
            address_of(self.starts),
            len(self.parts),
            address_of(stops),
            address_of(rows),
            address_of(inner),
            address_of(scratch),
        )
        for number, (start, stop) in enumerate(itertools.pairwise([0, *stops.tolist()])):
            if start < stop:
                yield number, inner[start:stop], rows[start:stop]

    def read(self, request: Request) -> list[Batch]:
        if self._decodes_all or request.used is not None:  # a map's function wants the values
            request = request.replace(encoded=False)
        if (layout := self.facts.layout) is not None and request.slices is None:
            # Read apart, each part fills a missing value, or words an error, in its own way.
            with contextlib.suppress(SchemaError):
                return gather_across(self, layout, request)
        return request.split_and_pad(self._read_apart(request))

    def _read_apart(self, request: Request) -> Batch:
        nothing = request.indices[:0]
        routes = list(self._by_part(request.indices)) or [(0, nothing, nothing)]
        columns: dict[str, list[Any]] = {name: [] for name in self._schema}
        for number, indices, rows in routes:
            for batch in self.parts[number].read(_share_of(request, number, indices, rows)):
                if batch.keys() != columns.keys():
                    raise SchemaError(
                        f"dataset {number} gave the fields {list(batch)}, not {list(columns)}. "
                        "A map function must return the same fields every time."
                    )
                for name, column in batch.items():
                    columns[name].append(self._conformed(number, name, column))
        joined = {name: join_columns(pieces) for name, pieces in columns.items()}
        if len(routes) == 1:
            return joined
        read_at = np.empty(len(request.indices), np.int64)
        read_at[np.concatenate([rows for _, _, rows in routes])] = np.arange(len(read_at))
        return {name: take_rows(column, read_at) for name, column in joined.items()}

    def _conformed(self, number: int, name: str, column: Any) -> Any:
        if isinstance(column, list):
            return column
        if type(column) is not np.ndarray and is_tensor(column):
            column = to_numpy(column)
        form = _form_of(name, column)
        if form in self._fitting_forms:
            return column
        found, wide = field_of(column), self._schema[name].delivered
        if found == wide:
            if form:
                self._fitting_forms.add(form)
            return column
        if widen(wide, found) != wide:
            raise _mismatch(name, wide, number, found)
        return conform(column, found, wide)

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        lengths = np.empty(len(indices), np.int64)
        for number, inner, rows in self._by_part(indices):
            field: Any = self._schemas[number][name].delivered
            wide: Any = self._schema[name].delivered
            if field == wide or None in getattr(field, "shape", (None,)):
                lengths[rows] = self.parts[number].lengths(name, inner)
            else:
                lengths[rows] = field.shape[wide.shape.index(None)]
        return lengths

    def _fingerprint(self) -> str:
        pairs = zip(self.parts, self._facts, strict=True)
        parts = " ".join(f"{len(part)}:{facts.fingerprint()}" for part, facts in pairs)
        return hashlib.sha256(parts.encode()).hexdigest()

    def _placement(self) -> Placement | None:
        found = [facts.placement() for facts in self._facts]
        if not any(found):
            return None
        cached = [each for each in found if each and each.room is not None]
        starts, sizes = [], []
        for first, part, placement in zip(self.starts, self.parts, found, strict=False):
            if placement is None or (cached and placement.room is None):
                # These take none of the cache. They are cut as finely as the cached files are.
                pieces = min(len(part), sum(len(each.sizes) for each in cached) or 1)
                starts.append(first + np.arange(pieces) * (len(part) // max(pieces, 1)))
                sizes.append(np.zeros(pieces, np.int64))
            else:
                starts.append(first + placement.starts[:-1])
                sizes.append(placement.sizes)
        room = min((each.room or 0 for each in cached), default=None)
        samples = max((each.samples for each in cached), default=1)
        bounds = np.concatenate([*starts, self.starts[-1:]])
        starts_small = any(each.starts_small for each in cached)
        return Placement(bounds, np.concatenate(sizes), room, samples, starts_small)


def rebuilt_alike(parts: Sequence[Source], change: Change) -> list[Source]:
    """Parts that are joined need the same fields, so either all of them drop some or none does."""
    rebuilt = [part.rebuilt(change) for part in parts]
    if change.names and any(len(part.schema) != len(change.names) for part in rebuilt):
        return [part.rebuilt(change.replace(names=None)) for part in parts]
    return rebuilt


def _form_of(name: str, column: Any) -> tuple[Any, ...]:
    """What decides a numeric column's field, at less cost than the field itself."""
    if type(column) is Ragged:
        return name, column.values.dtype, column.record_shape
    if type(column) is np.ndarray and not column.dtype.hasobject:
        return name, column.dtype, column.shape[1:]
    return ()


def _share_of(request: Request, number: int, indices: Int64Array, rows: Int64Array) -> Request:
    """A part's share of each batch that has any, with a seed that is that part's alone."""
    bounds = rows.searchsorted(request.bounds)
    used = np.flatnonzero(bounds[1:] > bounds[:-1]).tolist() or [0]
    seed = hashlib.sha256(f"{request.seed} {number}".encode()).digest()[:8]
    return Request(
        indices,
        [*bounds[used].tolist(), len(rows)],
        int.from_bytes(seed, "little") >> 1,
        request.epoch,
        [request.positions[batch] for batch in used],
        request.encoded,
        slices=None if request.slices is None else request.slices[rows],
        branch=request.branch,
    )


def _shared_layout(found: list[Layout | None]) -> Layout | None:
    """If all parts gather alike, a layout with just the defaults that all of them have."""
    layouts = [layout for layout in found if layout is not None]
    if len(layouts) < len(found):
        return None
    first = layouts[0]
    if any(list(layout.fields.items()) != list(first.fields.items()) for layout in layouts):
        return None
    defaults = _defaults_of(first)
    differing = {name for each in layouts for name, *_ in defaults ^ _defaults_of(each)}
    return Layout({n: _plain(f) if n in differing else f for n, f in first.fields.items()})


def _defaults_of(layout: Layout) -> set[tuple[Any, ...]]:
    return {
        (layout.names[c.root], c.number, c.default.shape, c.default.tobytes(), c.is_nullable)
        for c in layout.columns
        if c.default is not None
    }


def _plain(field: Field) -> Field:
    """The field with no default at any depth."""
    inner = {"item": _plain(field.item)} if isinstance(field, List) else {}
    return field.replace(default=None, **inner)


def _media_differ(schemas: list[Schema]) -> bool:
    """A map that changes pictures gives arrays, and one that leaves them alone gives pictures."""
    pairs = (
        (field, other.get(name, field)) for other in schemas for name, field in schemas[0].items()
    )
    return any(a.delivered != a or b.delivered != b for a, b in pairs if widen(a, b) is None)


def _common_schema(schemas: list[Schema]) -> Schema:
    common = dict(schemas[0])
    for number, schema in enumerate(schemas):
        if schema.keys() != common.keys():
            raise SchemaError(
                f"dataset {number} has the fields {list(schema)}, but the first has "
                f"{list(common)}. Choose the same ones with fields=, or rename with ds.rename()."
            )
        for name, field in schema.items():
            wide = widen(common[name], field)
            if wide is None:
                raise _mismatch(name, common[name], number, field)
            common[name] = wide
    return common


def _mismatch(name: str, expected: Field, number: int, found: Field) -> SchemaError:
    return SchemaError(
        f"{place(field=name)}: dataset {number} gives {found} where {expected} is expected. "
        "Declare it alike in fields=, or convert it with ds.map()."
    )
