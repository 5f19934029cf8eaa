"""Python's dicts, lists, strings and numbers for rows that are scattered over Arrow arrays.

pyarrow converts such rows one by one. Here each part of the type is converted for all the rows at
once, which is several times as fast.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ragbag.batch.columns import split_column
from ragbag.batch.objects import make_objects
from ragbag.errors import BadValueError
from ragbag.formats.arrow.columns import offset_width, storage_type
from ragbag.formats.arrow.kernels import items as kernels
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.schema.dtypes import Array, Int64Array

Converter: TypeAlias = Callable[[Array], list[Any]]
"""From an array of `kernels.ROW` to their values."""


def node_count(kind: Any) -> int:
    """How many nodes a column of this type has, as `nodes_of` counts them."""
    kind, types = storage_type(kind), pa.types
    if types.is_struct(kind):
        return 1 + sum(node_count(member.type) for member in kind)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return 1 + node_count(kind.value_type)
    return 2 if offset_width(kind) else 1


def converter_for(kind: Any) -> Converter | None:
    """The same object for equal types. None if only pyarrow can convert a part, such as a date."""
    return _cached_converter(pa.schema([("", kind)]).serialize().to_pybytes())


@functools.lru_cache(maxsize=256)
def _cached_converter(serialized_schema: bytes) -> Converter | None:
    """Types that Python code defines need not be hashable, so the key is a schema's bytes."""
    try:
        return _converter(pa.ipc.read_schema(pa.py_buffer(serialized_schema))[0].type, 0)
    except NotImplementedError:
        return None


def _converter(kind: Any, node: int) -> Converter:
    types = pa.types
    convert: Converter
    if types.is_null(kind):
        return lambda rows: [None] * len(rows)
    if types.is_struct(kind):
        members, following = {}, node + 1
        for member in kind:
            members[member.name] = _converter(member.type, following)
            following += node_count(member.type)
        convert = functools.partial(_dicts, members)
    elif types.is_list(kind) or types.is_large_list(kind):
        items = _converter(kind.value_type, node + 1)
        convert = functools.partial(_lists, items, node, 4 if types.is_list(kind) else 8)
    elif width := offset_width(kind):
        is_text = types.is_string(kind) or types.is_large_string(kind)
        convert = functools.partial(_strings, is_text, node, width)
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        convert = functools.partial(_numbers, kind, node)
    else:
        raise NotImplementedError
    return functools.partial(_with_nulls, convert, node)


def _with_nulls(convert: Converter, node: int, rows: Array) -> list[Any]:
    is_valid = np.empty(len(rows), bool)
    if not kernels.find_nulls(address_of(rows), len(rows), node, address_of(is_valid)):
        return convert(rows)
    values = iter(convert(rows[is_valid]))
    return [next(values) if has_value else None for has_value in is_valid.tolist()]


def _dicts(members: dict[str, Converter], rows: Array) -> list[Any]:
    dicts: list[dict[str, Any]] = [{} for _ in range(len(rows))]
    for name, convert in members.items():
        for each, value in zip(dicts, convert(rows), strict=True):
            each[name] = value
    return dicts


def _lists(convert_items: Converter, node: int, width: int, rows: Array) -> list[Any]:
    ranges, total = _ranges(node, width, rows, of_bytes=False)
    items, ends = np.empty(total, kernels.ROW), np.empty(len(rows), np.int64)
    kernels.list_items(
        address_of(rows), len(rows), address_of(ranges), address_of(items), address_of(ends)
    )
    return split_column(convert_items(items), [0, *ends.tolist()])


def _strings(is_text: bool, node: int, width: int, rows: Array) -> list[Any]:
    values, entry = make_objects(_ranges(node, width, rows, of_bytes=True)[0], is_text=is_text)
    if entry is not None:
        raise BadValueError("it has text that is not UTF-8.", int(rows["place"][entry]))
    return values


def _ranges(node: int, width: int, rows: Array, *, of_bytes: bool) -> tuple[Int64Array, int]:
    ranges = np.empty((len(rows), 2), np.int64)
    status, result = kernels.read_ranges(
        address_of(rows), len(rows), node, width, of_bytes, address_of(ranges)
    )
    if status != OK:
        raise BadValueError("its offsets are damaged. Fetch or write the file again.", result)
    return ranges, result


def _numbers(kind: Any, node: int, rows: Array) -> list[Any]:
    values = np.empty(len(rows), kind.to_pandas_dtype())
    kernels.read_numbers(address_of(rows), len(rows), node, kind.bit_width, address_of(values))
    return list(values.tolist())
