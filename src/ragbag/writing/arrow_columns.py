"""What another library's Arrow column is written as, given the field that the user declared."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.ragged import offsets_of
from ragbag.errors import BadValueError, SchemaError
from ragbag.formats.arrow.columns import storage_type
from ragbag.formats.arrow.interchange.from_arrow import (
    NotFlatError,
    flat_column,
    is_media_struct,
    is_tensor_struct,
    numbers,
    plain,
)
from ragbag.formats.arrow.interchange.to_arrow import noted_field
from ragbag.formats.arrow.pandas_index import range_index_of
from ragbag.formats.arrow.plain import plain_schema
from ragbag.schema import Field, Json, Tensor
from ragbag.schema.dtypes import Array, convert
from ragbag.schema.fields import leaf_of
from ragbag.writing.encoders import make_encoder

UNNAMED_PANDAS_INDEX = "__index_level_"


def reader_of(frame: Any) -> Any:
    """The batches of anything that has `__arrow_c_stream__`."""
    if isinstance(frame, pa.RecordBatchReader):  # whose errors then keep their types
        return frame
    try:
        return pa.RecordBatchReader.from_stream(frame)
    except pa.ArrowInvalid as error:
        raise SchemaError(
            f"pyarrow cannot take the type of one of the frame's columns ({str(error)!r}). Cast "
            "that column, or leave it out."
        ) from None


def with_range_index(table: Any) -> Any:
    """A pyarrow table or batch, with a column for a named index of which pandas kept the range."""
    if index := range_index_of(table.schema, len(table)):
        return table.append_column(index.name, pa.array(index.values(0, len(table))))
    return table


def columns_of_table(table: Any) -> list[tuple[str, Any]]:
    """A pyarrow table's columns with their names. Those that ragbag made get their fields back."""
    table, columns = with_range_index(table), []
    for arrow_field, column in zip(table.schema, table.columns, strict=True):
        name = arrow_field.name
        if field := noted_field(arrow_field):
            with contextlib.suppress(NotFlatError, SchemaError):  # another tool has changed it
                column = flat_column(_one_array(column), field)
            columns.append((name, column))
        elif not name.startswith(UNNAMED_PANDAS_INDEX):
            columns += _split_structs(name, column)
    return columns


def _split_structs(name: str, column: Any) -> list[tuple[str, Any]]:
    """Structs that JSON cannot hold become a column for each member, named `struct/member`."""
    if not _holds(column.type, _is_record) or _is_json_type(column.type):
        return [(name, column)]
    array = plain(_one_array(column))
    if pa.types.is_struct(array.type):
        members = zip(array.type.names, array.flatten(), strict=True)
        return [pair for key, each in members for pair in _split_structs(f"{name}/{key}", each)]
    if pa.types.is_map(array.type):
        return [(name, array)]
    offsets = offsets_of(array.value_lengths().fill_null(0).to_numpy())
    return [
        (key, pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null()))
        for key, items in _split_structs(name, array.flatten())
    ]


def _is_json_type(kind: Any) -> bool:
    kind, types = storage_type(kind), pa.types
    if types.is_dictionary(kind):
        return _is_json_type(kind.value_type)
    if types.is_nested(kind):
        return all(_is_json_type(kind.field(number).type) for number in range(kind.num_fields))
    return "string" in str(kind) or (types.is_primitive(kind) and not types.is_temporal(kind))


def column_of_array(series: Any, declared: Field | None) -> Any:
    """A flat column or, where only an encoder can judge the values, a list of them."""
    array = _one_array(series)
    is_json = declared is not None and isinstance(leaf_of(declared), Json)
    if declared is None and _holds(array.type, _is_record):
        return make_encoder(Json(), declared=True).convert(_python_values(array))[0]
    if is_json and not _holds(array.type, lambda kind: isinstance(kind, pa.JsonType)):
        return _python_values(array)
    with contextlib.suppress(NotFlatError):
        return flat_column(array)
    array = plain(array)
    if pa.types.is_primitive(array.type):
        return _without_nulls(array, declared)
    if declared is None:
        raise BadValueError(
            "it has nulls among its lists or their numbers. Declare it as rb.Json(), or with a "
            "default= if only whole lists are missing.",
            _first_null(array),
        )
    return _python_values(array)


def _one_array(series: Any) -> Any:
    array = series
    if not isinstance(array, pa.Array):
        array = (
            pa.chunked_array(series) if hasattr(series, "__arrow_c_stream__") else pa.array(series)
        )
    if not isinstance(array, pa.ChunkedArray):
        return array
    if array.num_chunks < 2:
        return array.chunk(0) if array.num_chunks else pa.nulls(0, array.type)
    kind = _roomy(array.type)
    return (array if kind == array.type else array.cast(kind)).combine_chunks()


def _roomy(kind: Any) -> Any:
    """A type for chunks that together may pass 2 GiB, or the range of their dictionary indices."""
    if kind in (pa.string(), pa.binary()):
        return pa.large_string() if kind == pa.string() else pa.large_binary()
    schema = plain_schema(pa.schema([("", kind)]), lambda _, items: pa.dictionary("int32", items))
    return schema[0].type


def _holds(kind: Any, is_wanted: Any) -> bool:
    """Whether the type, or that of the items of its lists, is a wanted one."""
    if is_wanted(kind):
        return True
    return hasattr(kind, "value_type") and _holds(kind.value_type, is_wanted)


def _is_record(kind: Any) -> bool:
    kind = storage_type(kind)
    is_struct = pa.types.is_struct(kind) and not (is_media_struct(kind) or is_tensor_struct(kind))
    return is_struct or pa.types.is_map(kind)


def _python_values(array: Any) -> list[Any]:
    try:  # the option for maps makes pyarrow ten times as slow
        return list(array.to_pylist(maps_as_pydicts="strict" if _has_maps(array.type) else None))
    except KeyError as error:
        raise BadValueError(f"a map cannot be a dict: {error}") from None


def _has_maps(kind: Any) -> bool:
    kind = storage_type(kind)
    members = (kind.field(number).type for number in range(kind.num_fields))
    return pa.types.is_map(kind) or any(map(_has_maps, members))


def _first_null(array: Any) -> int:
    """The first row that is null, or 0 if the nulls lie deeper."""
    return int(np.argmax(array.is_null().to_numpy(zero_copy_only=False)))


def _without_nulls(array: Any, declared: Field | None) -> Array:
    """Nulls become the default or, among floats, NaN: as when ragbag reads them from a file."""
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    present = numbers(array.drop_null())
    values = np.zeros(len(array), present.dtype)
    values[~is_null] = present
    if isinstance(declared, Tensor) and declared.default is not None and not declared.shape:
        values = convert(values, declared.dtype)
        values[is_null] = declared.default_array()
    elif values.dtype.kind == "f":
        values[is_null] = np.nan
    else:
        raise BadValueError(
            f"it is null, and {values.dtype} has no nulls. Declare a default in fields=, such as "
            f"{Tensor(values.dtype, default=0)}, or fill the nulls first.",
            _first_null(array),
        )
    return values
