"""Columns from JSON objects, by pyarrow's reader or from Python's values. Both give the same."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ragbag.formats.text import column_types as types
from ragbag.formats.text.column_types import BOOL, FLOAT, INTEGER, JSON, NULL, TEXT, UNSIGNED, Types
from ragbag.limits import MAX_NESTING

SEPARATOR = "/"
"""As in Arrow files, the field `meta/url` is the member `url` of the object `meta`."""


class _UnsureError(Exception):
    """pyarrow's values may not be those that were written."""


def by_pyarrow(
    read: Callable[[Types], Any],
    count: int,
    names: list[str] | None,
    settled: Types,
    texts: Collection[str],
) -> dict[str, Any] | None:
    """The columns of `count` records, or None if pyarrow cannot be trusted with these records.

    `names` are the chosen fields, if any are, and `texts` are those that are declared as text. A
    column that is to be kept as it was written is None.
    """
    try:
        # It takes strings that look like dates for timestamps, unless it is told their type.
        table = read({n: k for n, k in settled.items() if types.leaf_type(k) == TEXT})
        told = {field.name: _without_times(field.type) for field in table.schema}
        columns = _columns(table, names, settled)
        if any(each is not None and _has_times(each.type) for each in columns.values()):
            columns = _columns(read(told), names, settled)
        for name, column in columns.items():
            if column is not None:
                _check(column, is_text=name in texts)
    except (pa.ArrowException, _UnsureError):
        return None
    return columns if table.num_rows == count else None


def read(text: Any, block_bytes: int, told: Types) -> Any:
    """A table in which the columns that are `told` have those types, and the rest are inferred."""
    schema = pa.schema({name: kind for name, kind in told.items() if SEPARATOR not in name})
    return pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=block_bytes),
        pyarrow.json.ParseOptions(explicit_schema=schema),
    )


def _columns(table: Any, names: list[str] | None, settled: Types) -> dict[str, Any]:
    keys = dict(zip(table.column_names, table.columns, strict=True))
    columns: dict[str, Any] = {}
    for name in names or keys:
        column = keys[name] if name in keys else _member(keys, name)
        if column is None:
            continue
        if settled.get(name) == JSON or not _is_plain(column.type):
            if name not in keys:
                raise _UnsureError
            columns[name] = None
        else:
            columns[name] = types.one_array(column)
    return columns


def _member(keys: dict[str, Any], name: str) -> Any:
    """The column of a field such as `meta/url`, or None if no record has its first key."""
    first, *rest = name.split(SEPARATOR)
    if first not in keys:
        return None
    column = keys[first]
    for key in rest:
        if not pa.types.is_struct(column.type) or column.type.get_field_index(key) < 0:
            raise _UnsureError
        column = pc.struct_field(column, [key])
    return column


def _is_plain(kind: Any) -> bool:
    """Whether the type has a field of its own, so that its values need not be kept as JSON."""
    depth = 0
    while pa.types.is_list(kind):
        kind, depth = kind.value_type, depth + 1
    return depth <= MAX_NESTING and not pa.types.is_struct(kind)


def _has_times(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(types.leaf_type(kind)))


def _without_times(kind: Any) -> Any:
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({member.name: _without_times(member.type) for member in kind})
    return TEXT if pa.types.is_timestamp(kind) else kind


def _check(column: Any, *, is_text: bool) -> None:
    column.validate(full=True)
    if is_text and column.type in types.NUMBERS:
        raise _UnsureError
    if types.leaf_type(column.type) == FLOAT:  # which is also what it makes of large integers
        largest = pc.max(pc.abs(types.leaves(column))).as_py()
        if largest is not None and largest >= types.EXACT_FLOATS:
            raise _UnsureError


def values_of(objects: list[dict[str, Any]], name: str) -> list[Any] | None:
    """Each record's value for a field. None if no record has it."""
    if any(name in each for each in objects):
        return [each.get(name) for each in objects]
    path = name.split(SEPARATOR)
    values = [_at(each, path) for each in objects]
    return values if any(value is not None for value in values) else None


def _at(value: Any, path: list[str]) -> Any:
    if not path:
        return value
    if isinstance(value, list):
        return [_at(item, path) for item in value]
    return _at(value.get(path[0]), path[1:]) if isinstance(value, dict) else None


def type_of(values: list[Any], depth: int = 0) -> Any:
    """The type that holds all of these exactly."""
    present = [value for value in values if value is not None]
    classes = frozenset(map(type, present))
    if classes == {list} and depth < MAX_NESTING:
        item = type_of(list(itertools.chain.from_iterable(present)), depth + 1)
        return JSON if item == JSON else pa.list_(item)
    if classes == {int}:
        least, most = min(present), max(present)
        if least >= -(2**63) and most < 2**63:
            return INTEGER
        return UNSIGNED if least >= 0 and most < 2**64 else JSON
    if classes == {int, float}:
        largest = max(abs(value) for value in present if isinstance(value, int))
        return FLOAT if largest <= types.EXACT_FLOATS else JSON
    return _SIMPLE_TYPES.get(classes, JSON)


_SIMPLE_TYPES: dict[frozenset[type], Any] = {
    frozenset(): NULL,
    frozenset([bool]): BOOL,
    frozenset([float]): FLOAT,
    frozenset([str]): TEXT,
}


def first_not_numbers(values: list[Any]) -> int:
    """The first value that is not numbers, or that does not go with those before it."""
    kind = NULL
    for row, value in enumerate(values):
        kind = types.common_type(kind, type_of([value]))
        if kind is None or types.leaf_type(kind) in (TEXT, JSON):
            return row
    return 0


def number_as_text(value: Any) -> Any:
    return json.dumps(value) if type(value) in (int, float) else value


def is_broken_text(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False
