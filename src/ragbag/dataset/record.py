"""One record, as `ds[i]` gives it."""

from __future__ import annotations

from typing import Any, TypeAlias

from ragbag.batch.columns import Batch, first_row
from ragbag.batch.nested import Nested, rows_of
from ragbag.batch.ragged import Ragged
from ragbag.schema import Shape

Forms: TypeAlias = dict[str, Shape | type[list[Any]] | type[Nested]]
"""How the fields that are not plain arrays were batched: a Ragged's record shape, or a type."""


class Record(dict[str, Any]):
    """A dict that remembers how its fields batch, so that torch's collate can do the same."""

    __slots__ = ("forms",)
    forms: Forms

    def copy(self) -> Record:
        record = Record(self)
        record.forms = getattr(self, "forms", {})
        return record


def forms_of(batch: Batch) -> Forms:
    forms: Forms = {}
    for name, column in batch.items():
        kind = type(column)
        if kind is Ragged:
            forms[name] = column.record_shape
        elif kind is list or kind is Nested:
            forms[name] = kind
    return forms


def only_record(batch: Batch) -> Record:
    record = Record({name: first_row(column) for name, column in batch.items()})
    record.forms = forms_of(batch)
    return record


def records_of(batch: Batch, count: int) -> list[Record]:
    forms = forms_of(batch)
    records = [Record() for _ in range(count)]
    for record in records:
        record.forms = forms
    for name, column in batch.items():
        for record, value in zip(records, rows_of(column), strict=True):
            record[name] = value
    return records
