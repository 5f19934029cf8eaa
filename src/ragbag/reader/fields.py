"""Choosing, widening and checking fields, for every format whose files list their columns."""

from __future__ import annotations

import abc
import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ragbag.errors import BadValueError, SchemaError, UsageError, place
from ragbag.reader.backend import Backend, Locator, ReadOptions
from ragbag.reader.decode import Reading, reading
from ragbag.schema import Bytes, Field, Json, List, Tensor, Text
from ragbag.schema.dtypes import is_integer
from ragbag.schema.fields import NULL_BYTES, NULL_TEXT, Nothing, leaf_of, with_leaf
from ragbag.schema.merge import (
    cannot_read_as,
    default_needed,
    disagreement,
    reading_field,
    unknown_field,
    widen_dtypes,
)
from ragbag.schema.native import with_native_options
from ragbag.storage.files import File, Summary

TIME_TYPE = re.compile(r"(?:date|time|duration)\w*\[(\w+)")
"""The names of Arrow's and NumPy's types of dates and times, which have their unit in brackets."""


class Stored(Protocol):
    """A column, as a file describes it."""

    @property
    def field(self) -> Field | None:
        """None if ragbag cannot read its type."""

    @property
    def type_name(self) -> str:
        """The format's own name for the type, where the field does not say all."""


class Nulls(NamedTuple):
    """How many values of a column are missing, at each depth of its lists."""

    records: int = 0
    lists: int = 0
    items: int = 0


@dataclasses.dataclass
class SameColumns:
    """Files that have the very same columns, which need only be considered once."""

    file: str
    columns: Mapping[str, Stored]
    records: int = 0
    null_records: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """For each column, how many of the records have no value."""


class ColumnBackend(Backend):
    absent_is_null = False
    """Whether a file that lacks a column just has no values for it, as with a tar's suffixes."""

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        if options.raw:
            raise UsageError(f"{place(files[0].name)}: raw=True is for TFRecord files.")
        super().__init__(files, options)
        self.kinds: list[SameColumns] = []
        self._kind_numbers: dict[int, int] = {}
        self._nulls: dict[str, list[tuple[str, Nulls]]] = {}
        self._locators: dict[str, Locator] = {}

    @abc.abstractmethod
    def columns(self, summary: Summary) -> Mapping[str, Stored]:
        """Files that are alike should give the same object."""

    @abc.abstractmethod
    def locator(self, readings: dict[str, Reading]) -> Locator: ...

    def reading(self, name: str, stored: Field, wanted: Field) -> Reading | None:
        """How to get `wanted` from `stored`, or None if that cannot be done."""
        gathered = wanted.storage if stored == Nothing() else reading_field(stored, wanted)
        return None if gathered is None else reading(wanted, gathered)

    def add(self, file: File, summary: Summary) -> int:
        columns = self.columns(summary)
        number = self._kind_numbers.setdefault(id(columns), len(self.kinds))
        if number == len(self.kinds):
            self.kinds.append(SameColumns(file.name, columns))
        if summary.count and not self.kinds[number].records:
            self.kinds[number].file = file.name
        self.kinds[number].records += summary.count
        for name, counts in summary.facts.get("nulls", {}).items():
            self._nulls.setdefault(name, []).append((file.name, Nulls(*counts)))
            self.kinds[number].null_records[name] += Nulls(*counts).records
        return number

    def locators(self) -> list[Locator]:
        # A file with no records has no say, unless no file has any.
        kinds = [kind for kind in self.kinds if kind.records] or self.kinds
        wanted = self.options.fields or dict.fromkeys(self.names(kinds))
        by_name: dict[str, list[Reading]] = {}
        shared: dict[tuple[Any, ...], list[Reading]] = {}  # wide tables have few distinct types
        for name, field in wanted.items():
            stored = [kind.columns.get(name) for kind in kinds]
            types = (
                id(field),
                *[(id(each.field), each.type_name) if each else name for each in stored],
            )
            key = (name,) if name in self._nulls else types
            if key not in shared:
                shared[key] = self._readings(name, field, kinds)
            by_name[name] = shared[key]
        made = {
            id(kind): self._locator_of({name: each[number] for name, each in by_name.items()})
            for number, kind in enumerate(kinds)
        }
        return [made.get(id(kind), made[id(kinds[0])]) for kind in self.kinds]

    def names(self, kinds: list[SameColumns]) -> list[str]:
        """The fields to read when none are chosen."""
        return list(dict.fromkeys(name for kind in kinds for name in kind.columns))

    def _locator_of(self, readings: dict[str, Reading]) -> Locator:
        if len(self.files) == 1:
            return self.locator(readings)
        key = repr([(name, each.field, each.gathered) for name, each in readings.items()])
        if key not in self._locators:
            self._locators[key] = self.locator(readings)
        return self._locators[key]

    def _readings(self, name: str, wanted: Field | None, kinds: list[SameColumns]) -> list[Reading]:
        """How each kind of file is read, so that all give the same field."""
        stored = self.stored_fields(name, wanted, kinds)
        typed = [field for field in stored if field != Nothing()]
        field = wanted or _widest(name, kinds, stored)
        if typed:
            field = with_native_options(field, typed[0])
            field = field.replace(steps=typed[0].steps or field.steps)
        _refuse_other_units(name, kinds)
        self._refuse_nulls(name, field, kinds)
        readings = []
        for kind, own in zip(kinds, stored, strict=True):
            # A column that holds nothing is gathered like the others, which saves a locator.
            own = typed[0] if typed and own == Nothing() and field.default is None else own
            try:
                found = self.reading(name, own, _with_null_default(field, own))
            except BadValueError as error:
                raise SchemaError(
                    f"{place(kind.file, field=name)}: as a default, {error}"
                ) from None
            if found is None or getattr(found.gathered, "shape_feature", None):
                raise cannot_read_as(kind.file, name, own, field)
            readings.append(dataclasses.replace(found, field=field))
        return readings

    def stored_fields(
        self, name: str, wanted: Field | None, kinds: list[SameColumns]
    ) -> list[Field]:
        return [self.stored_field(name, wanted, kind) for kind in kinds]

    def stored_field(self, name: str, wanted: Field | None, kind: SameColumns) -> Field:
        """The type of a column in one kind of file, or Nothing if that has no values for it."""
        column = kind.columns.get(name)
        if column is None:
            is_elsewhere = any(name in other.columns for other in self.kinds)
            may_lack = is_elsewhere and (self.absent_is_null or not kind.records)
            if not may_lack and (wanted is None or wanted.default is None):
                if is_elsewhere:
                    raise _only_in_some_files(name, kind.file)
                raise unknown_field(name, kind.columns, kind.file)
            return Nothing()
        if column.field is None:
            raise SchemaError(
                f"{place(kind.file, field=name)}: ragbag cannot read the type "
                f"{column.type_name!r}. Leave the column out with fields=, cast it with pyarrow, "
                "or declare rb.Json() to get Python's own values."
            )
        return column.field

    def time_units(self) -> dict[str, str]:
        return {
            name: found[1].replace("day", "D")  # as NumPy calls it
            for kind in self.kinds
            for name, column in kind.columns.items()
            if kind.records and (found := TIME_TYPE.match(column.type_name))
        }

    def has_nulls(self, name: str) -> bool:
        return name in self._nulls

    def null_counts(self, name: str) -> list[tuple[str, int]]:
        """Each file that has nulls in a column, with their number at the depth that has most."""
        return [(file, max(nulls)) for file, nulls in self._nulls.get(name, ())]

    def _refuse_nulls(self, name: str, field: Field, kinds: list[SameColumns]) -> None:
        lacking = [(kind.file, Nulls(kind.records)) for kind in kinds if name not in kind.columns]
        found = self._nulls.get(name, []) + lacking
        counts = [(file, unfilled_nulls(field, nulls)) for file, nulls in found]
        if self.options.refuse_nulls and (total := sum(count for _, count in counts)):
            first = next(file for file, count in counts if count)
            are = "value is" if total == 1 else "values are"
            others = (
                "" if sum(count > 0 for _, count in counts) == 1 else ", here and in later files"
            )
            raise SchemaError(
                f"{place(first, field=name)}: {total:,} {are} missing (null){others}. "
                + default_needed(field)
                + _advice_if_nested(name)
            )


def _only_in_some_files(name: str, file: str) -> SchemaError:
    return SchemaError(
        f"{place(file, field=name)}: there is no such field in this file, though others have it. "
        f"Declare it with a default=, or leave it out, in fields=.{_advice_if_nested(name)}"
    )


def _advice_if_nested(name: str) -> str:
    column, is_member, _ = name.partition("/")
    return f" Or, if {column!r} is a nested column, declare it as rb.Json()." if is_member else ""


def unfilled_nulls(field: Field, nulls: Nulls) -> int:
    """How many of these nulls the field has no value for."""
    field = _with_null_default(field, field)
    if isinstance(field, List):
        inner, leaf = field.item.default is None and nulls.lists, leaf_of(field).default is None
        return (field.default is None and nulls.records) or inner or (leaf and nulls.items)
    return 0 if field.default is not None else nulls.records or nulls.lists or nulls.items


def _with_null_default(field: Field, stored: Field) -> Field:
    """Text, bytes and JSON read a null as None, and a float scalar as NaN."""
    leaf = leaf_of(field)
    if leaf.default is not None:
        return field
    if isinstance(leaf, Text | Bytes | Json):
        return with_leaf(field, leaf.replace(default=NULL_BYTES if leaf == Bytes() else NULL_TEXT))
    is_float = all(
        _is_float_scalar(each) for each in (field, stored if stored != Nothing() else field)
    )
    return field.replace(default=math.nan) if is_float else field


def _is_float_scalar(field: Field) -> bool:
    return isinstance(field, Tensor) and not field.shape and not is_integer(field.dtype)


def _widest(name: str, kinds: list[SameColumns], stored: list[Field]) -> Field:
    widest = None
    for kind, field in zip(kinds, stored, strict=True):
        if field != Nothing():
            wider = field if widest is None else widen_dtypes(widest, field)
            if wider is None:
                raise disagreement(kind.file, name, field, widest)
            widest = wider
    return widest or Nothing().storage


def _refuse_other_units(name: str, kinds: list[SameColumns]) -> None:
    """Times are read as counts of their own unit, which the field does not show."""
    units = [
        (k.file, c.type_name) for k in kinds if (c := k.columns.get(name)) and "[" in c.type_name
    ]
    for file, unit in units:
        if unit != units[0][1]:
            raise disagreement(file, name, unit, units[0][1])
