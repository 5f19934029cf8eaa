"""Batches with their dictionaries looked up, which is the form that the kernels read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa


def plain_batches(schema: Any, batches: Iterable[Any], *, check: bool = True) -> Iterator[Any]:
    """With `check`, each batch is validated in full, as one that pyarrow did not build must be."""
    plain = plain_schema(schema)
    # pyarrow cannot look values up in a dictionary of views, which is what Polars writes.
    no_views = plain_schema(schema, lambda kind, values: pa.dictionary(kind.index_type, values))
    dictionaries: dict[int, tuple[Any, Any]] = {}

    def plain_column(number: int, column: Any) -> Any:
        kind = plain[number].type
        if not pa.types.is_dictionary(column.type):
            column.validate(full=check)
            return column if column.type == kind else column.cast(no_views[number].type).cast(kind)
        # Batches share a dictionary, which may be far larger than any of them.
        if number not in dictionaries or _place_of(dictionaries[number][0]) != _place_of(column):
            column.dictionary.validate(full=check)
            dictionaries[number] = column, column.dictionary.cast(kind)
        column.indices.validate(full=check)
        return dictionaries[number][1].take(column.indices)

    is_plain = plain == schema
    for batch in batches:
        if check or not is_plain:
            batch.validate()
            columns = list(itertools.starmap(plain_column, enumerate(batch.columns)))
        yield batch if is_plain else pa.record_batch(columns, plain)


def _place_of(column: Any) -> list[int]:
    """What tells a dictionary from others, for as long as its column is alive."""
    values = column.dictionary
    return [len(values), values.offset, *(each.address for each in values.buffers() if each)]


def plain_schema(
    schema: Any, replace: Callable[[Any, Any], Any] = lambda dictionary, values: values
) -> Any:
    """The schema with each dictionary type replaced, by default with the type of its values."""

    def plain(field: Any) -> Any:
        kind, types = field.type, pa.types
        if isinstance(kind, pa.BaseExtensionType):
            storage = plain(field.with_type(kind.storage_type))
            return field if storage.type == kind.storage_type else storage
        if types.is_dictionary(kind):
            values = plain(pa.field("", kind.value_type)).type
            values = pa.large_string() if types.is_string_view(values) else values
            return field.with_type(replace(kind, values))
        if types.is_struct(kind):
            return field.with_type(pa.struct([plain(member) for member in kind]))
        if types.is_fixed_size_list(kind):
            return field.with_type(pa.list_(plain(kind.value_field), kind.list_size))
        if types.is_list(kind) or types.is_large_list(kind):
            make = pa.list_ if types.is_list(kind) else pa.large_list
            return field.with_type(make(plain(kind.value_field)))
        return field

    return pa.schema(map(plain, schema), schema.metadata)
