"""Columns that are read as Python's own values, which a gather cannot give."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.columns import Batch
from ragbag.batch.ragged import offsets_of, row_holding
from ragbag.errors import BadValueError
from ragbag.formats.arrow.chains import ArrowShard
from ragbag.formats.arrow.kernels import items as kernels
from ragbag.formats.arrow.python_values import converter_for, node_count
from ragbag.kernels.memory import address_of, struct_row
from ragbag.reader.decode import Decoder
from ragbag.schema import Field, Json, Tensor
from ragbag.schema.dtypes import convert
from ragbag.schema.fields import NULL_TEXT
from ragbag.source import Request

BY_PYARROW = Json()
"""This very object stands for the stored or gathered field of such a column."""


class ShardColumn:
    """The top-level column that holds a field, in one shard."""

    def __init__(self, shard: ArrowShard, name: str) -> None:
        contents = self._contents = shard.contents
        self._starts = offsets_of(contents.rows)
        self._checked: dict[int, Any] = {}
        schema = contents.batch(0).schema
        holders = [each for each in schema.names if f"{name}/".startswith(f"{each}/")]
        self._name = max(holders, key=len, default=name)
        self.members = name[len(self._name) :].split("/")[1:]
        """The names of the struct members that lead from it to the field."""

        if holders:
            number = schema.get_field_index(self._name)
            first_node = sum(map(node_count, schema.types[:number]))
            # pyarrow has not checked the sizes of the buffers in ragbag's own files.
            self.converter = None if contents.sums else converter_for(schema[number].type)
        else:  # a JSON file may lack a key that the others have
            first_node, self.converter = 0, converter_for(pa.null())
        row = struct_row(
            kernels.COLUMN,
            base=address_of(contents.data),
            nodes=address_of(contents.nodes) + first_node * contents.nodes.strides[1],
            stride=contents.nodes.strides[0],
            starts=address_of(self._starts),
            batches=len(contents.rows),
        )
        self._table = np.array([row], kernels.COLUMN)
        self.address = address_of(self._table)

    def value(self, record: int) -> Any:
        """As pyarrow converts it."""
        batch = row_holding(self._starts, record)
        if batch not in self._checked:
            array = self._contents.batch(batch).column(self._name)
            array.validate(full=True)  # pyarrow trusts offsets
            self._checked[batch] = array
        return self._checked[batch][record - self._starts[batch]].as_py(maps_as_pydicts="strict")


def read_objects(
    name: str, field: Field, gathered: Batch, request: Request, records: Iterator[tuple[Any, int]]
) -> Any:
    pairs = list(records)  # which keeps their shards loaded
    columns = [shard.objects.get(name) or _column_of(shard, name) for shard, _ in pairs]
    values = _values(columns, [record for _, record in pairs])
    if "/" in name:
        values = [_member(v, column.members) for v, column in zip(values, columns, strict=True)]
    if isinstance(field, Tensor):
        return _floats(values, field)
    if field.default is None or field.default is NULL_TEXT:
        return values
    return [field.default if value is None else value for value in values]


def _column_of(shard: ArrowShard, name: str) -> ShardColumn:
    column = shard.objects[name] = ShardColumn(shard, name)
    return column


def _values(columns: list[ShardColumn], records: list[int]) -> list[Any]:
    """The value of one record in each column. The columns' types may differ."""
    addresses, numbers = np.array([column.address for column in columns]), np.array(records)
    rows = np.empty(len(records), kernels.ROW)
    kernels.find_rows(address_of(addresses), address_of(numbers), len(rows), address_of(rows))
    converters = [column.converter for column in columns]
    values = {}
    for converter in dict.fromkeys(converters):
        own = rows[[each is converter for each in converters]]
        values[converter] = iter(converter(own) if converter else _by_pyarrow(columns, records))
    return [next(values[converter]) for converter in converters]


def _by_pyarrow(columns: list[ShardColumn], records: list[int]) -> Iterator[Any]:
    """The values of the records whose columns have no converter."""
    for place, (column, record) in enumerate(zip(columns, records, strict=True)):
        try:
            if not column.converter:
                yield column.value(record)
        except (pa.ArrowException, ValueError, OverflowError, KeyError) as error:
            problem = f"pyarrow cannot make Python values of it ({str(error)!r})."
            raise BadValueError(problem, place) from None


def _member(value: Any, names: list[str]) -> Any:
    if not names or value is None:
        return value
    if isinstance(value, list):
        return [_member(item, names) for item in value]
    return _member(value.get(names[0]), names[1:])


def _floats(integers: list[int | None], field: Tensor) -> Any:
    is_null = np.array([value is None for value in integers], bool)
    floats = convert(np.array([value or 0 for value in integers]), field.dtype)
    floats[is_null] = np.nan if field.default is None else field.default_array()
    return floats


def as_lists(decode: Decoder | None, column: Any, request: Request) -> list[Any]:
    """A gathered column of arrays or lists, as Python's lists and numbers."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return list(map(plain, decode(column, request) if decode else column))
