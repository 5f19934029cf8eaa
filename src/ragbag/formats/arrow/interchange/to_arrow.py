"""Fields and flat columns as other libraries expect them: tensors as lists within lists.

ragbag's own Arrow files keep each tensor flat, which is quicker to read. These types are for
Parquet files and for Arrow's stream protocol.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.blobs import Blobs
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import SchemaError
from ragbag.formats.arrow.types import (
    MAX_FIXED_LIST,
    METADATA_KEY,
    TYPE_KEY,
    arrow_array,
    arrow_type,
    stored_dtype,
)
from ragbag.schema import Field, Json, List, Schema, Tensor
from ragbag.schema.dtypes import as_bits, is_ml_dtype
from ragbag.schema.fields import leaf_of, with_leaf
from ragbag.schema.media import Media
from ragbag.schema.notation import format_field, parse_field

HUGGING_FACE_KEY = b"huggingface"
MEDIA_STRUCT = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def public_type(field: Field) -> Any:
    if isinstance(field, List):
        return pa.large_list(public_type(field.item))
    if isinstance(field, Media):
        return MEDIA_STRUCT
    if isinstance(field, Json):
        return pa.json_()
    if not _is_nested(field):
        return arrow_type(field)
    assert isinstance(field, Tensor)
    kind = pa.bool_() if field.dtype == bool else pa.from_numpy_dtype(stored_dtype(field.dtype))
    for size in reversed(field.shape):
        is_fixed = size is not None and 0 < size <= MAX_FIXED_LIST
        kind = pa.list_(kind, size) if is_fixed else pa.large_list(kind)
    return kind


def _is_nested(field: Field) -> bool:
    """Lists would lose the sizes that follow an empty axis, and have no axis for complex pairs."""
    return isinstance(field, Tensor) and not field.needs_shapes and field.dtype.kind != "c"


def with_float32(field: Field) -> Field:
    """The field with float32, which holds all their values, for the floats that Arrow lacks."""
    leaf = leaf_of(field)
    if isinstance(leaf, Tensor) and is_ml_dtype(leaf.dtype):
        return with_leaf(field, Tensor("float32", leaf.shape))
    return field


def with_small_offsets(kind: Any) -> Any:
    """The type with 32-bit offsets, which is what readers of Parquet usually give."""
    if pa.types.is_large_list(kind) or pa.types.is_list(kind):
        return pa.list_(with_small_offsets(kind.value_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(with_small_offsets(kind.value_type), kind.list_size)
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, with_small_offsets(member.type)) for member in kind])
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    is_binary = pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
    return pa.binary() if is_binary else kind


def noted_field(arrow_field: Any) -> Field | None:
    """The field that ragbag noted on a column, unless another tool has changed its type since."""
    try:
        field = parse_field((arrow_field.metadata or {})[TYPE_KEY].decode())
    except (KeyError, UnicodeDecodeError, SchemaError):
        return None
    kinds = arrow_type(field), public_type(field), public_type(with_float32(field))
    return field if with_small_offsets(arrow_field.type) in map(with_small_offsets, kinds) else None


def noted_metadata(arrow_schema: Any) -> dict[str, Any]:
    """The user's metadata that ragbag noted on a schema."""
    try:
        return dict(json.loads((arrow_schema.metadata or {})[METADATA_KEY]))
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}


def public_schema(schema: Schema, types: Mapping[str, Any], metadata: Mapping[str, Any]) -> Any:
    """Columns of these types, with notes of their fields for ragbag and for Hugging Face."""
    notes = {METADATA_KEY: json.dumps(metadata)} if metadata else {}
    features = {name: _feature(field, types[name]) for name, field in schema.items()}
    features |= _class_labels(schema, metadata.get("class_names"))
    if features := {name: feature for name, feature in features.items() if feature}:
        notes[HUGGING_FACE_KEY] = json.dumps({"info": {"features": features}})
    fields = [
        pa.field(name, types[name], metadata={TYPE_KEY: format_field(field)})
        for name, field in schema.items()
    ]
    return pa.schema(fields, notes or None)


def _class_labels(schema: Schema, class_names: Any) -> dict[str, Any]:
    """Hugging Face takes only int64 for a class, and refuses names that repeat."""
    return {
        name: {"_type": "ClassLabel", "names": names}
        for name, names in (class_names.items() if isinstance(class_names, dict) else ())
        if schema.get(name) == Tensor("int64")
        and isinstance(names, list)
        and len(set(map(str, names))) == len(names)
    }


def _feature(field: Field, kind: Any) -> dict[str, Any] | None:
    """Hugging Face's description of a column, where its type alone does not say what it holds."""
    if isinstance(field, List):
        item = _feature(field.item, kind.value_type)
        name = "LargeList" if pa.types.is_large_list(kind) else "List"
        return item and {"_type": name, "feature": item}
    return {"_type": type(field).__name__} if isinstance(field, Media) else None


def public_array(field: Field, column: Any) -> Any:
    """A flat column as an array of `public_type(field)`."""
    kind = public_type(field)
    if isinstance(field, List):
        return pa.LargeListArray.from_arrays(column.offsets, public_array(field.item, column.items))
    if isinstance(field, Media | Json):
        return _blobs(field, column)
    if not _is_nested(field):
        return arrow_array(kind, column)
    return _nested_lists(kind, column)


def _blobs(field: Field, column: Blobs) -> Any:
    stored = arrow_array(arrow_type(field), column)
    stored = stored.cast(with_small_offsets(stored.type))
    if isinstance(field, Json):
        return pa.ExtensionArray.from_storage(pa.json_(), stored)
    members = [stored, pa.nulls(len(stored), pa.string())]
    return pa.StructArray.from_arrays(members, fields=list(MEDIA_STRUCT))


def _nested_lists(kind: Any, column: Any) -> Any:
    if isinstance(column, Ragged):
        values, shapes = column.values, column.shapes
    else:
        values, shapes = column.reshape(-1), np.tile(column.shape[1:], (len(column), 1))
    kinds = [kind]
    while not pa.types.is_primitive(kinds[-1]):
        kinds.append(kinds[-1].value_type)
    array = pa.array(as_bits(values), kinds.pop())
    for axis, level in reversed(list(enumerate(kinds))):
        if pa.types.is_fixed_size_list(level):
            array = pa.FixedSizeListArray.from_arrays(array, level.list_size)
        else:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
            array = pa.LargeListArray.from_arrays(offsets_of(lengths), array)
    return array
