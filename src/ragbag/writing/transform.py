"""What goes into the `transform=` of `rb.write`, and what is kept of what comes out."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ragbag.batch.blobs import Blobs
from ragbag.batch.ragged import Ragged
from ragbag.dataset.deferred import Deferred, value_of
from ragbag.dataset.results import column_of_values
from ragbag.errors import SchemaError, place
from ragbag.schema import Field, Json
from ragbag.schema.merge import Declared
from ragbag.writing.encoders import make_encoder


def copied(record: Any) -> Any:
    """A record that can wait for its batch, though its maker may use the same arrays again."""
    if isinstance(record, Mapping):
        return {name: copied(value) for name, value in record.items()}
    if isinstance(record, tuple):
        return getattr(record, "_make", tuple)(map(copied, record))
    return record.copy() if isinstance(record, np.ndarray | list) else record


def batch_of_records(records: Iterable[Any], start: int) -> Any:
    """Dicts as one batch, in which numbers and arrays are joined. Other records stay a list."""
    rows = [record._asdict() if hasattr(record, "_asdict") else record for record in records]
    if not all(isinstance(row, Mapping) for row in rows):
        return rows
    for number, row in enumerate(rows):
        for name in row.keys() ^ rows[0].keys():
            raise SchemaError(
                f"{place(None, start + number, name)}: only some records have it, so they do not "
                "make a batch for the transform. Give every record the same fields."
            )
    return {name: joined(name, [row[name] for row in rows]) for name in rows[0]}


def joined(name: str, values: Any) -> Any:
    """A list of numbers or of arrays as one array or Ragged. Any other column stays as it is."""
    if not isinstance(values, list) or not values or isinstance(values[0], list):
        return values
    column = column_of_values(name, values)
    if isinstance(column, Ragged) and (column.shapes == column.shapes[0]).all():
        return column.values.reshape(len(column), *column.shapes[0])
    return column


def with_stored_values(result: Any, given: dict[str, Deferred], fields: Declared) -> Any:
    """A transform's result, in which the values that it passes on keep their field.

    Types are otherwise inferred, which would make pixels of a JPEG and a tensor of JSON numbers.
    Values are known again wherever they stand, so records may be dropped, repeated or reordered.
    """
    kept = {
        name: field
        for name, field in fields.items()
        if field and (isinstance(field, Json) or given[name].has_stored_form())
    }
    is_records = type(result) is list and result and all(_is_like(r, result[0]) for r in result)
    if kept and is_records:
        result = {name: [record[name] for record in result] for name in result[0]}
    if not isinstance(result, Mapping):
        return result
    return {
        name: _as_stored(column, given[name], kept[name]) if name in kept else value_of(column)
        for name, column in result.items()
    }


def _as_stored(column: Any, given: Deferred, field: Field) -> Any:
    if column is given and given.read_stored:
        return Blobs.joined(field, given.read_stored())
    column = value_of(column)
    rank: int = getattr(column, "ndim", 1)
    is_column = isinstance(column, list | np.ndarray | Ragged) and rank > 0
    if not (is_column and given.is_read):
        return column
    if given.read_stored is None:
        return _as_json(column, given.column, field)
    known = {_digest(value): row for row, value in enumerate(given.column)}
    if None in (rows := [known.get(_digest(value)) for value in column]):
        return column
    files = given.read_stored()
    return Blobs.joined(field, [files[row] for row in rows])


def _is_like(record: Any, first: Any) -> bool:
    return type(record) is dict and record.keys() == first.keys()


def _as_json(column: Any, given: list[Any], field: Field) -> Any:
    if not isinstance(column, list) or not set(map(id, column)) <= set(map(id, given)):
        return column
    try:
        return make_encoder(field, declared=True).convert(column)[0]
    except SchemaError:  # the writer will say where
        return column


def _digest(value: Any) -> tuple[Any, ...] | None:
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return None
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return value.dtype, value.shape, hashlib.sha256(data.data).digest()
