"""From records and batches, as users give them, to large checked chunks of flat columns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ragbag.batch.blobs import Blobs
from ragbag.batch.columns import Batch, column_bytes
from ragbag.batch.flat import conform, copy_flat, join_flat, split_by_bytes
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import is_tensor, why_not_numpy
from ragbag.errors import BadValueError, SchemaError, place
from ragbag.schema import Field, List, Schema, Tensor
from ragbag.schema.dtypes import NOT_NUMBERS
from ragbag.schema.fields import UNTYPED, leaf_of
from ragbag.schema.merge import Declared, check_names, widen
from ragbag.writing.encoders import Encoder, make_encoder
from ragbag.writing.encoders.base import MISSING
from ragbag.writing.frames import (
    column_of_series,
    columns_of_frame,
    is_frame,
    is_series,
    time_unit_of,
)
from ragbag.writing.values import field_of_value

# Small pieces are joined into chunks. Small chunks stay in the CPU's cache, but a file should not
# have many thousands of them, so they grow with what has been written.
CHUNK_BYTES = 4 * 2**20
CHUNK_BYTES_PER_FIELD = 32 * 2**10
CHUNKS_PER_DOUBLING = 128
MAX_CHUNK_BYTES = 64 * 2**20

MAX_PENDING_VALUES = 2**17
"""Values wait as Python objects until there are this many, or CHUNK_BYTES of them."""


def chunk_bytes_for(fields: int, written: int = 0) -> int:
    wanted = max(CHUNK_BYTES, CHUNK_BYTES_PER_FIELD * fields, written // CHUNKS_PER_DOUBLING)
    return min(wanted, MAX_CHUNK_BYTES // 2)


class Collector:
    """Checks what it is given, and passes it to `emit` in chunks.

    Appended records are pending in the encoders until there are many. They then become flat
    columns, as a batch does at once, and those are held until they make a chunk. A call that raises
    SchemaError has added nothing, and the collector can go on.
    """

    def __init__(
        self, name: str, declared: Declared | None, emit: Callable[[Batch, Schema], None]
    ) -> None:
        self._name, self._declared, self._emit = name, declared or {}, emit
        for field_name, field in self._declared.items():
            leaf = field and leaf_of(field)
            if isinstance(leaf, Tensor) and leaf.shape_feature:
                raise SchemaError(
                    f"{place(name, field=field_name)}: a shape feature is for reading. To write, "
                    "give the shape itself, with None for an axis that varies."
                )
        self.schema: Schema = {name: field for name, field in self._declared.items() if field}
        self._fields_of_empty: Schema = {}
        self.time_units: dict[str, str] = {}
        self.count = 0
        self._encoders: dict[str, Encoder] = {}
        self._adders: list[tuple[str, Callable[[Any], int]]] = []
        self._pending_rows = self._pending_bytes = self._most_pending_rows = 0
        self._may_be_huge = True
        """Huge arrays are looked for only in the first record, and after a huge one."""

        self._held_bytes = self._total_bytes = 0
        self._held: list[tuple[Batch, Schema]] = []

    def append(self, record: Any) -> None:
        if type(record) is not dict:
            record = self._as_mapping(record)
        if self._may_be_huge:
            if any(map(_is_huge, record.values())):  # a batch is written with no copy
                self.extend({n: v[None] if _is_huge(v) else [v] for n, v in record.items()})
                return
            if not self.count:
                self._start(record, field_of_value)
            self._may_be_huge = not self.count
        name, size = None, 0
        try:
            if len(record) != len(self._adders):
                record = self._completed(record, None)
            for name, add in self._adders:
                size += add(record[name])
        except BaseException as error:
            if isinstance(error, KeyError) and name not in record:
                error = _unexpected(next(iter(record.keys() - self._encoders.keys())))
            raise self._undo(error, 0, name) from None
        self.count += 1
        self._pending_rows += 1
        self._pending_bytes += size
        if self._pending_bytes > CHUNK_BYTES or self._pending_rows > self._most_pending_rows:
            self._may_be_huge = size > CHUNK_BYTES
            self._hold_pending()

    def extend(self, batch: Any) -> None:
        if is_frame(batch):
            batch = columns_of_frame(batch)
        if not isinstance(batch, Mapping):
            raise SchemaError(
                f"{place(self._name)}: extend() takes a batch, a dict of arrays, Ragged or lists, "
                f"not {type(batch).__name__}. For records, call append() on each."
            )
        batch = {name: self._as_column(name, column) for name, column in batch.items()}
        count = self._length_of(batch)
        if not count:
            self._note_empty(batch)
            return
        self._hold_pending()
        if not self.count:
            self._start(batch, _field_of_column)
        name, columns, schema = None, {}, {}
        try:
            batch = self._completed(batch, count)
            for name, encoder in self._encoders.items():
                columns[name], schema[name] = encoder.convert(batch[name])
        except BaseException as error:
            raise self._undo(error, getattr(error, "row", 0), name) from None
        self.count += count
        self._hold(columns, schema)

    def flush(self) -> None:
        self._hold_pending()
        self._emit_held()
        if not self.count:
            self.schema = self._fields_of_empty | self.schema

    def note_time_unit(self, name: str, unit: str) -> None:
        """Refuse the next records if their times are in another unit than earlier ones."""
        if unit != (earlier := self.time_units.setdefault(name, unit)):
            raise SchemaError(
                f"{place(self._name, self.count, name)}: its times are in {unit!r}, but earlier "
                f"ones are in {earlier!r}, and times are written as counts of their unit. Cast "
                "them all to one unit."
            )

    def _note_empty(self, batch: Batch) -> None:
        """A batch of no records gives the fields only if no record comes at all."""
        with contextlib.suppress(SchemaError):
            check_names(batch)
            self._fields_of_empty = {name: _field_of_empty(each) for name, each in batch.items()}

    def _start(self, first: Mapping[str, Any], field_of: Callable[[Any], Field]) -> None:
        check_names(first)
        if not first and not self._declared:
            raise SchemaError(f"{place(self._name, 0)}: a record needs at least one field.")
        self._encoders = {}
        for name in {**self._declared, **first}:
            declared = self._declared.get(name)
            try:
                if declared is None and name not in first:
                    raise BadValueError(MISSING)
                field = declared or field_of(first[name])
            except SchemaError as error:
                raise self._undo(error, 0, name) from None
            self._encoders[name] = make_encoder(field, declared=declared is not None)
        self._most_pending_rows = MAX_PENDING_VALUES // len(self._encoders)
        self._adders = [(name, encoder.add) for name, encoder in self._encoders.items()]

    def _as_mapping(self, record: Any) -> Mapping[str, Any]:
        """Tuples and lists match fields= by position, unless they have its names."""
        if isinstance(record, Mapping):
            return dict(record)
        names = list(self._declared)
        if hasattr(record, "_asdict") and set(names) <= set(record._fields):
            return dict(record._asdict())
        is_sequence = isinstance(record, tuple) or (isinstance(record, list) and len(names) > 1)
        values = record if is_sequence else (record,)
        if len(values) != len(names):
            raise SchemaError(
                f"{place(self._name, self.count)}: it is a {type(record).__name__} that gives "
                f"{len(values)} value(s), but fields= names {len(names)}. Give each record as a "
                "dict, or name every value in fields=."
            )
        return dict(zip(names, values, strict=True))

    def _completed(self, given: Mapping[str, Any], count: int | None) -> Mapping[str, Any]:
        """Fill in defaults for a record, or for a batch of `count`."""
        if unexpected := given.keys() - self._encoders.keys():
            raise _unexpected(unexpected.pop())
        filled = dict(given)
        for name in self._encoders.keys() - given.keys():
            field = self._encoders[name].field
            if field.default is None:
                raise _FieldError(name, MISSING)
            value = None if field.storage is field else field.default  # JSON's None is a value
            filled[name] = value if count is None else [value] * count
        return filled

    def _as_column(self, name: str, column: Any) -> Any:
        if type(column) in (np.ndarray, list, Ragged, Blobs) and getattr(column, "ndim", 1) > 0:
            return column
        where = place(self._name, self.count, name)
        if is_tensor(column) and (obstacle := why_not_numpy(column)):
            raise SchemaError(f"{where}: {obstacle}")
        if is_series(column):
            if len(column) and (unit := time_unit_of(column)):
                self.note_time_unit(name, unit)
            try:
                return column_of_series(column, self._declared.get(name))
            except BadValueError as error:
                where = place(self._name, self.count + error.row, name)
                raise SchemaError(f"{where}: {error}") from None
        is_sequence = isinstance(column, Sequence | Nested) and not isinstance(column, str | bytes)
        if not (is_sequence or getattr(column, "ndim", 0) > 0):
            raise SchemaError(
                f"{where}: a batch's column is an array, a Ragged or a list, with a value for each "
                f"record, not {type(column).__name__}. For one record, call append()."
            )
        return column

    def _length_of(self, batch: Mapping[str, Any]) -> int:
        lengths = {name: len(column) for name, column in batch.items()}
        if len(set(lengths.values())) > 1:
            raise SchemaError(
                f"{place(self._name, self.count)}: a batch's columns must be equally long, but "
                f"found {lengths}. For one record, call append()."
            )
        return next(iter(lengths.values()), 0)

    def _undo(self, error: BaseException, row: int, name: str | None) -> BaseException:
        """Forget the values of a call that failed, and say where it did."""
        for encoder in self._encoders.values():
            encoder.truncate(self._pending_rows)
        if not isinstance(error, SchemaError):
            return error
        name = error.name if isinstance(error, _FieldError) else name
        return SchemaError(f"{place(self._name, self.count + row, name)}: {error}")

    def _hold_pending(self) -> None:
        if self._pending_rows:
            taken = {name: encoder.take() for name, encoder in self._encoders.items()}
            self._pending_rows = self._pending_bytes = 0
            columns = {name: column for name, (column, _) in taken.items()}
            self._hold(columns, {name: field for name, (_, field) in taken.items()})

    def _hold(self, columns: Batch, schema: Schema) -> None:
        """The columns are only lent, so they are written at once or copied."""
        known = self.schema
        self.schema = {
            name: field if known.get(name, field) is field else widen(known[name], field) or field
            for name, field in schema.items()
        }
        size = sum(map(column_bytes, columns.values()))
        chunk_bytes = chunk_bytes_for(len(schema), self._total_bytes)
        self._total_bytes += size
        is_large = 2 * size >= chunk_bytes  # enough to go out as it is, with no copy
        if is_large:
            self._emit_held()
        else:
            columns = {name: copy_flat(column) for name, column in columns.items()}
        self._held.append((columns, schema))
        self._held_bytes += size
        if (
            is_large
            or self._held_bytes >= chunk_bytes
            or len(self._held) * len(schema) > MAX_PENDING_VALUES
        ):
            self._emit_held()

    def _emit_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        if held:
            chunk = {
                name: join_flat([conform(part[name], was[name], field) for part, was in held])
                for name, field in self.schema.items()
            }
            del held
            for part in split_by_bytes(chunk, MAX_CHUNK_BYTES):
                self._emit(part, self.schema)


class _FieldError(SchemaError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def _is_huge(value: Any) -> bool:
    is_numbers = type(value) is np.ndarray and value.dtype.kind not in NOT_NUMBERS
    return is_numbers and value.nbytes > CHUNK_BYTES


def _unexpected(name: str) -> _FieldError:
    return _FieldError(
        name, "the first record did not have it. Declare it in fields=, with a default=."
    )


def _field_of_empty(column: Any) -> Field:
    if isinstance(column, np.ndarray) and column.dtype.kind not in NOT_NUMBERS:
        return Tensor(column.dtype, column.shape[1:])
    if isinstance(column, Nested):
        item = _field_of_empty(column.items)
        if isinstance(item, Tensor) and not item.varying_axes:
            return item.replace(shape=(None, *item.shape))
        return List(item)
    return _field_of_column(column)


def _field_of_column(column: Any) -> Field:
    if isinstance(column, Ragged | Blobs):
        return column.field
    if isinstance(column, Nested):
        return List(_field_of_column(column.items))
    if not len(column):
        return UNTYPED.item
    is_strings = isinstance(column, np.ndarray) and column.dtype.kind in NOT_NUMBERS
    return field_of_value(column[:1].tolist()[0] if is_strings else next(iter(column)))
