"""What goes into the `transform=` of `rb.write`, and what is kept of what comes out."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ragbag.batch.blobs import Blobs
from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged
from ragbag.dataset.results import as_column
from ragbag.errors import SchemaError, place
from ragbag.schema import Field, Json
from ragbag.schema.media import Media
from ragbag.schema.merge import Declared
from ragbag.writing.encoders import make_encoder


def copied(record: Any) -> Any:
    """A record that can wait for its batch, though its maker may use the same arrays again."""
    if isinstance(record, Mapping):
        return {name: copied(value) for name, value in record.items()}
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
    if not isinstance(values, list):
        return values
    kinds = set(map(type, values))
    if len(kinds) == 1 and issubclass(kinds.pop(), bool | int | float | np.number | np.bool_):
        array = np.array(values)
        is_exact = not isinstance(values[0], int) or array.dtype.kind in "biu"
        return array if is_exact else values
    column = as_column(name, values)
    if isinstance(column, Ragged) and (column.shapes == column.shapes[0]).all():
        return column.values.reshape(len(column), *column.shapes[0])
    return column


def with_stored_values(
    transform: Callable[[Batch], Any], batch: Batch, fields: Declared, stored: Callable[[], Batch]
) -> Any:
    """The transform's result, in which the values that it passes on keep their field.

    Types are otherwise inferred, which would make pixels of a JPEG and a tensor of JSON numbers.
    Values are known again wherever they stand, so records may be dropped, repeated or reordered.
    `stored` gives the batch with its media still encoded.
    """
    kept = {name: field for name, field in fields.items() if field and _can_be_kept(field)}
    json_values = {name: copy.copy(batch[name]) for name in kept if isinstance(kept[name], Json)}
    media_rows = {
        name: {_digest(value): row for row, value in enumerate(batch[name])}
        for name in kept.keys() - json_values.keys()
    }
    result = transform(batch)
    if (
        kept
        and type(result) is list
        and result
        and all(_is_like(each, result[0]) for each in result)
    ):
        result = {name: [record[name] for record in result] for name in result[0]}
    if not isinstance(result, Mapping):
        return result
    result, files = dict(result), None
    for name in kept.keys() & result.keys():
        column = result[name]
        if not isinstance(column, list | np.ndarray | Ragged) or not getattr(column, "ndim", 1):
            continue
        if name in json_values:
            result[name] = _as_json(column, json_values[name], kept[name])
        elif None not in (rows := [media_rows[name].get(_digest(value)) for value in column]):
            files = files or stored()
            result[name] = Blobs.joined(kept[name], [files[name][row] for row in rows])
    return result


def _can_be_kept(field: Field) -> bool:
    """A picture that is read anew would get another crop, which boxes in the result do not fit."""
    is_repeatable = not (field.is_random or getattr(field, "report", False))
    return isinstance(field, Json) or (isinstance(field, Media) and is_repeatable)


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
