"""The Arrow types that text gives, and the one type that holds the values of two."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ragbag.schema import Field, Tensor
from ragbag.schema.fields import leaf_of

Types: TypeAlias = dict[str, Any]
"""The Arrow type of each column, by its name."""

NULL, BOOL, TEXT = pa.null(), pa.bool_(), pa.string()
INTEGER, UNSIGNED, FLOAT = pa.int64(), pa.uint64(), pa.float64()
JSON = pa.large_string()
"""Each value is kept as it was written. Nothing else has this type, so it needs no other mark."""

PARSED_DTYPES = np.typecodes["AllInteger"] + "efd"

EXACT_FLOATS = 2**53
"""A float64 holds every integer up to this."""

NUMBERS = (INTEGER, UNSIGNED, FLOAT)
"""From the narrowest. Whether the values really fit a wider one shows when they are cast."""


def common_type(one: Any, other: Any) -> Any:
    """The type that holds the values of both, or None if there is no such type."""
    if one == other or NULL in (one, other):
        return other if one == NULL else one
    if one in NUMBERS and other in NUMBERS:
        return max(one, other, key=NUMBERS.index)
    if pa.types.is_list(one) and pa.types.is_list(other):
        item = common_type(one.value_type, other.value_type)
        return None if item is None else pa.list_(item)
    return None


def leaf_type(kind: Any) -> Any:
    return leaf_type(kind.value_type) if pa.types.is_list(kind) else kind


def with_leaf_type(kind: Any, leaf: Any) -> Any:
    return pa.list_(with_leaf_type(kind.value_type, leaf)) if pa.types.is_list(kind) else leaf


def leaves(column: Any) -> Any:
    return leaves(column.flatten()) if pa.types.is_list(column.type) else column


def one_array(column: Any) -> Any:
    """A table's column as one array. pyarrow would copy even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def declared_number(field: Field | None) -> Any:
    """The type of a declared Tensor's values, if it is one that text can be parsed as."""
    leaf = field and leaf_of(field)
    if not isinstance(leaf, Tensor) or leaf.dtype.char not in PARSED_DTYPES:
        return None
    return pa.from_numpy_dtype(leaf.dtype)
