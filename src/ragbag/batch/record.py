"""One record, as `ds[i]` gives it."""

from __future__ import annotations

from typing import Any, TypeAlias

from ragbag.batch.columns import Batch
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged
from ragbag.schema import Shape

Form: TypeAlias = "Shape | type[list[Any]] | list[Any] | None"
"""How a field batches: as a Ragged of this record shape, as a list, or as a plain array (None).

A Nested's form is a list of its items' form and their dtype and shape, as an empty array.
"""


class Record(dict[str, Any]):
    """A dict that remembers how its fields batch, so that torch's collate can do the same."""

    __slots__ = ("forms",)
    forms: dict[str, Form]

    def copy(self) -> Record:
        record = Record(self)
        record.forms = getattr(self, "forms", {})
        return record


def form_of(column: Any) -> Form:
    kind = type(column)
    if kind is Ragged:
        shape: Shape = column.record_shape
        return shape
    if kind is Nested:
        items = column.items
        values = items.values if type(items) is Ragged else items
        return [form_of(items), None if type(items) is Nested else values[:0].copy()]
    return list if kind is list else None


def only_record(batch: Batch) -> Record:
    return records_of(batch, 1)[0]


def records_of(batch: Batch, count: int) -> list[Record]:
    """The rows of a batch. A scalar is a NumPy scalar, as `array[i]` is."""
    forms = {name: form_of(column) for name, column in batch.items()}
    records = [Record() for _ in range(count)]
    for record in records:
        record.forms = forms
    for name, column in batch.items():
        for record, value in zip(records, column, strict=True):
            record[name] = value
    return records
