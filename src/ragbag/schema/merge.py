"""Reconciling fields: between files, and between what is stored and what the user declares."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from ragbag.errors import LimitError, SchemaError, place
from ragbag.limits import MAX_FIELDS
from ragbag.schema.dtypes import DType, common_dtype
from ragbag.schema.fields import (
    UNTYPED,
    Bytes,
    Field,
    Json,
    List,
    Nothing,
    Tensor,
    Text,
    can_be_empty,
    leaf_of,
    with_leaf,
)
from ragbag.schema.image import Image, channels_for_both

FieldsArgument: TypeAlias = Mapping[str, Field | None] | Sequence[str] | None
Declared: TypeAlias = dict[str, Field | None]
"""The fields that a user asked for, in order. None means as stored, or as the records say."""

NAMES_SHOWN = 20
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_fields(fields: FieldsArgument) -> Declared | None:
    """Check a `fields=` argument and give it one form."""
    if fields is None:
        return None
    if isinstance(fields, Mapping):
        declared = dict(fields)
    else:
        names = [fields] if isinstance(fields, str) else fields
        if isinstance(names, set | frozenset) or not isinstance(names, Iterable):
            raise SchemaError(
                f"fields= takes names in a list, or a dict such as {{'x': None}}, not {fields!r}."
            )
        check_names(names := list(names))
        declared = dict.fromkeys(names)
    if not declared:
        raise SchemaError("fields= is empty. Name at least one field, or leave it out.")
    check_names(declared)
    for name, field in declared.items():
        if field is not None and not isinstance(field, Field):
            raise SchemaError(
                f"{place(field=name)}: {field!r} is not a field. Use rb.Tensor(dtype, shape), "
                "rb.Bytes(), rb.Text(), or None for the type that the data has."
            )
    return declared


def check_names(names: Iterable[object]) -> None:
    for count, name in enumerate(names, 1):
        if not isinstance(name, str) or _SURROGATE.search(name):
            raise SchemaError(f"field names must be strings of valid Unicode, not {name!r}.")
        if count > MAX_FIELDS:
            raise LimitError(f"there are more fields than the limit of {MAX_FIELDS}.")


def unknown_field(name: str, known: Iterable[str], file: object = None) -> SchemaError:
    names = list(known)
    shown = ", ".join(map(repr, names[:NAMES_SHOWN])) or "none"
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return SchemaError(
        f"{place(file, field=name)}: there is no such field; the data has {shown}{more}. "
        "Correct the name, or declare the field with a default=."
    )


def widen(first: Field, second: Field) -> Field | None:
    """The narrowest field that holds the values of both, or None if there is none."""
    if second in (UNTYPED, Nothing()) and first != Nothing():
        first, second = second, first
    if first == Nothing() and isinstance(second, Bytes | Text | Json):  # nulls alone so far
        return second
    if first == UNTYPED and isinstance(second, Tensor):
        return second.replace(shape=(None, *second.shape[1:])) if second.shape else None
    if first == UNTYPED and isinstance(second, List):
        return second
    if isinstance(first, List) and isinstance(second, List):
        item = widen(first.item, second.item)
        is_alike = item is not None and first.replace(item=item) == second.replace(item=item)
        return first.replace(item=item) if is_alike else None
    if isinstance(first, Tensor) and isinstance(second, Tensor) and first != second:
        if first.dtype != second.dtype or len(first.shape) != len(second.shape):
            return None
        pairs = zip(first.shape, second.shape, strict=True)
        return first.replace(shape=[mine if mine == theirs else None for mine, theirs in pairs])
    if isinstance(first, Image) and isinstance(second, Image) and first.dtype == second.dtype:
        channels = channels_for_both(first.channels, second.channels)
        first, second = (image.replace(channels=channels) for image in (first, second))
    return first if first == second else None


def widen_dtypes(first: Field, second: Field) -> Field | None:
    """`widen`, for values that will be converted, if each of them can be exactly."""
    mine, theirs = leaf_of(first), leaf_of(second)
    if isinstance(mine, Tensor) and isinstance(theirs, Tensor) and mine.dtype != theirs.dtype:
        dtype = common_dtype(mine.dtype, theirs.dtype)
        first = with_leaf(first, mine.replace(dtype=dtype))
        second = with_leaf(second, theirs.replace(dtype=dtype))
    return widen(first, second)


def reading_field(stored: Field, wanted: Field) -> Field | None:
    """What to gather so as to deliver `wanted` from `stored`, or None if that cannot be done.

    A tensor is gathered in its stored dtype and wanted shape, and converted afterwards.
    """
    if stored == UNTYPED:
        return wanted.storage if can_be_empty(wanted) else None
    stored, wanted = stored.storage, wanted.storage
    if isinstance(stored, List) and isinstance(wanted, List):
        item = reading_field(stored.item, wanted.item)
        return None if item is None else wanted.replace(item=item)
    if isinstance(stored, Text) and isinstance(wanted, Tensor) and wanted.dtype != "uint8":
        return None  # digits are not raw numbers
    if isinstance(stored, Bytes | Text):
        return None if isinstance(wanted, List) else wanted
    if not (isinstance(stored, Tensor) and isinstance(wanted, Tensor)):
        return None
    if len(stored.shape) > 1:  # a flat list may take any shape; an array keeps its axes
        pairs = zip(stored.shape, wanted.shape, strict=False)
        clash = any(None not in pair and pair[0] != pair[1] for pair in pairs)
        if clash or len(stored.shape) != len(wanted.shape):
            return None
    return in_dtype(wanted, stored.dtype)


def in_dtype(field: Tensor, dtype: DType) -> Tensor:
    """The field before its conversion from `dtype`, with a default that converts exactly."""
    default = None if field.default is None else field.default_array()
    return field.replace(dtype=dtype, default=default)


def default_needed(field: Field) -> str:
    declared = repr(field.replace(default=None))[:-1].removesuffix("(")
    example = f"{declared}{', ' if '(' in declared else '('}default=...)"
    return f"To fill it, declare {example} in fields=."


def cannot_read_as(file: object, name: str, stored: Field, wanted: Field) -> SchemaError:
    return SchemaError(
        f"{place(file, field=name)}: it is stored as {stored}, which cannot be read as {wanted}. "
        "Read it as it is stored, and change it with ds.map()."
    )


def disagreement(file: object, name: str, field: object, earlier: object) -> SchemaError:
    return SchemaError(
        f"{place(file, field=name)}: it is {field} here, but {earlier} in earlier records. "
        "Open these files apart, or leave the field out with fields=."
    )
