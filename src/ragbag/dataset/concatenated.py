"""Several sources, end to end."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch, field_of, join_columns, split_batch, take_rows
from ragbag.batch.flat import conform
from ragbag.batch.gather import Gather
from ragbag.batch.pad import PadArgument, pad_batches
from ragbag.batch.ragged import Ragged, offsets_of, row_holding
from ragbag.batch.tensors import is_tensor, to_numpy
from ragbag.dataset.kernels.route import sort_by_part
from ragbag.dataset.views import Mapped, View
from ragbag.errors import SchemaError, place
from ragbag.formats.files import FileSource
from ragbag.formats.plan import Plan
from ragbag.formats.residency import TooScatteredError
from ragbag.kernels.memory import address_of
from ragbag.schema import Field, Schema
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import widen
from ragbag.source import Placement, Request, Source


class Concatenated(Source):
    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = list(parts)
        self.starts = offsets_of([len(part) for part in parts])
        self.is_random = any(part.is_random for part in parts)
        self.skipped = [message for part in parts for message in part.skipped]
        self._schemas = [part.schema for part in parts]
        self._schema = _common_schema(self._schemas)
        self._fitting_forms: set[tuple[Any, ...]] = set()

    def __reduce__(self) -> Any:
        return Concatenated, (self.parts,)

    @property
    def schema(self) -> Schema:
        return self._schema

    def certain_fields(self) -> dict[str, Field | None]:
        parts = [part.certain_fields() for part in self.parts]
        return {n: f if all(part[n] for part in parts) else None for n, f in self._schema.items()}

    @property
    def metadata(self) -> dict[str, Any]:
        """What all parts agree on."""
        first, *others = (part.metadata for part in self.parts)
        return {
            name: value
            for name, value in first.items()
            if all(name in other and other[name] == value for other in others)
        }

    def __len__(self) -> int:
        return int(self.starts[-1])

    def route(self, indices: Int64Array) -> Iterator[tuple[int, Int64Array, Int64Array]]:
        """For each part that has some: its number, their indices in it, and their rows here."""
        indices = np.ascontiguousarray(indices, np.int64)
        rows, inner = np.empty((2, len(indices) + 1), np.int64)
        stops = np.zeros(len(self.parts), np.int64)
        sort_by_part(
            address_of(indices),
            len(indices),
            address_of(self.starts),
            len(self.parts),
            address_of(stops),
            address_of(rows),
            address_of(inner),
        )
        for number, (start, stop) in enumerate(itertools.pairwise([0, *stops.tolist()])):
            if start < stop:
                yield number, inner[start:stop], rows[start:stop]

    def read_padded(self, request: Request, pad: PadArgument) -> list[Batch]:
        return self.read(request, pad)

    def read(self, request: Request, pad: PadArgument = False) -> list[Batch]:
        plan, indices, bounds = self.shared_plan, request.indices, request.bounds
        if plan is not None:
            # Read apart, each part fills a missing value, or words an error, in its own way.
            with contextlib.suppress(SchemaError, TooScatteredError):
                gather = plan.layout.locate(len(indices), _locate, self, indices, None)
                return plan.batches(plan.finish(gather, bounds, pad), bounds, pad)
        return pad_batches(split_batch(self._read_apart(request), bounds), pad)

    @cached_property
    def shared_plan(self) -> Plan | None:
        """If all parts are files that gather alike, they can fill one batch with no second copy."""
        plans = [plan for plan in map(_plan_of, self.parts) if plan and not plan.decoders]
        if len(plans) < len(self.parts):
            return None
        strictest = min(plans, key=lambda plan: len(_defaults_of(plan)))
        fields, defaults = _fields_of(strictest), _defaults_of(strictest).items()
        is_alike = all(
            _fields_of(plan) == fields and _defaults_of(plan).items() >= defaults for plan in plans
        )
        return strictest if is_alike else None

    def _read_apart(self, request: Request) -> Batch:
        nothing = request.indices[:0]
        routes = list(self.route(request.indices)) or [(0, nothing, nothing)]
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
        for number, inner, rows in self.route(indices):
            field: Any = self._schemas[number][name].delivered
            wide: Any = self._schema[name].delivered
            if field == wide or None in getattr(field, "shape", (None,)):
                lengths[rows] = self.parts[number].lengths(name, inner)
            else:
                lengths[rows] = field.shape[wide.shape.index(None)]
        return lengths

    def where(self, index: int, field: str | None = None) -> str:
        number = row_holding(self.starts, index)
        return self.parts[number].where(index - int(self.starts[number]), field)

    def fingerprint(self) -> str:
        parts = " ".join(f"{len(part)}:{part.fingerprint()}" for part in self.parts)
        return hashlib.sha256(parts.encode()).hexdigest()

    def expect(self, indices: Int64Array) -> None:
        for number, inner, _ in self.route(indices):
            self.parts[number].expect(inner)

    def placement(self) -> Placement | None:
        found = [part.placement() for part in self.parts]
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
        return Placement(np.concatenate([*starts, self.starts[-1:]]), np.concatenate(sizes), room)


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
    )


def has_map(source: Source) -> bool:
    """Whether a user's function has a say in what a source gives."""
    if isinstance(source, View):
        return isinstance(source, Mapped) or has_map(source.inner)
    return isinstance(source, Concatenated) and any(map(has_map, source.parts))


def _plan_of(source: Source) -> Plan | None:
    if isinstance(source, View):
        return None if isinstance(source, Mapped) else _plan_of(source.inner)
    if isinstance(source, Concatenated):
        return source.shared_plan
    return source.plan if isinstance(source, FileSource) else None


def _fields_of(plan: Plan) -> list[tuple[str, Field]]:
    return [(name, reading.gathered) for name, reading in plan.readings.items()]


def _defaults_of(plan: Plan) -> dict[str, Any]:
    return {
        name: np.asarray(field.default, object).tolist()
        for name, field in _fields_of(plan)
        if field.default is not None
    }


def _locate(gather: Gather, source: Source, indices: Int64Array, rows: Int64Array | None) -> None:
    if isinstance(source, View):
        _locate(gather, source.inner, source.translate(indices), rows)
    elif isinstance(source, Concatenated):
        for number, inner, own in source.route(indices):
            _locate(gather, source.parts[number], inner, own if rows is None else rows[own])
    else:
        assert isinstance(source, FileSource)
        source.locate(indices, rows, gather)


def _common_schema(schemas: list[Schema]) -> Schema:
    common = dict(schemas[0])
    for number, schema in enumerate(schemas):
        if schema.keys() != common.keys():
            raise SchemaError(
                f"dataset {number} has the fields {list(schema)}, but the first has "
                f"{list(common)}. Choose the same ones with fields=, or rename with ds.map()."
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
