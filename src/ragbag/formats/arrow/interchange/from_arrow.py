"""From Arrow arrays in memory to flat columns, sharing their memory where possible."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.blobs import Blobs
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError
from ragbag.formats.arrow.types import stored_dtype
from ragbag.schema import Bytes, Field, Json, List, Tensor, Text
from ragbag.schema.dtypes import Array, Int64Array, convert

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())


class NotFlatError(Exception):
    """The array has structs, or nulls where a flat column has no place for them."""


def flat_column(array: Any, field: Field | None = None) -> Any:
    """The array as a flat column. Give `field` only if ragbag chose the array's type for it."""
    if isinstance(array.type, pa.JsonType):
        field = Json()
    if isinstance(array.type, pa.FixedShapeTensorType) and len(array) and not array.null_count:
        numbers(array.storage.flatten())  # to refuse nulls
        return array.to_numpy_ndarray()
    array = plain(array)
    kind = array.type
    if isinstance(field, Tensor) or is_tensor_struct(kind):
        return _tensors_of(array, field if isinstance(field, Tensor) else None)
    if pa.types.is_null(kind):
        return Blobs.nulls(len(array))
    if is_media_struct(kind):
        return _media(array, field)
    if kind in _TEXTS:
        return _blobs(array, pa.large_string(), field or Text())
    if kind in _BINARIES or pa.types.is_fixed_size_binary(kind):
        return _blobs(array, pa.large_binary(), field or Bytes())
    if not isinstance(kind, _LISTS):
        return numbers(array)
    if field is None and (tensors := _stacked(array)) is not None:
        return tensors
    items, offsets = _unnested(array)
    if pa.types.is_null(items.type) and len(items):
        raise NotFlatError
    return Nested(flat_column(items, field.item if isinstance(field, List) else None), offsets)


def plain(array: Any) -> Any:
    """The same values with no extension type, dictionary or run-end encoding at the top."""
    if isinstance(array.type, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if isinstance(array, pa.ExtensionArray):
        if "variable_shape_tensor" in str(array.type) and "permutation" in str(array.type):
            raise BadValueError("its tensors have permuted axes. Give them as NumPy arrays.")
        return plain(array.storage)
    if pa.types.is_run_end_encoded(array.type):
        from pyarrow import compute

        return plain(compute.run_end_decode(array))
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        if pa.types.is_string_view(values.type):  # which Polars has, and pyarrow cannot look up
            values = values.cast(pa.large_string())
        return plain(values.take(array.indices))
    return array


def is_media_struct(kind: Any) -> bool:
    """Whether it is how Hugging Face stores pictures and sounds."""
    return pa.types.is_struct(kind) and sorted(kind.names) == ["bytes", "path"]


def is_tensor_struct(kind: Any) -> bool:
    """Whether it is flat data with its shape, as in Arrow's variable-shape tensors."""
    if not pa.types.is_struct(kind) or kind.names != ["data", "shape"]:
        return False
    data, shape = kind[0].type, kind[1].type
    is_shape = pa.types.is_fixed_size_list(shape) and pa.types.is_integer(shape.value_type)
    return is_shape and isinstance(data, _LISTS) and pa.types.is_primitive(data.value_type)


def numbers(array: Any) -> Array:
    """Times and dates become counts of their own unit, as they do in files that ragbag reads."""
    kind, types = array.type, pa.types
    if array.null_count or types.is_nested(kind):
        raise NotFlatError
    if types.is_temporal(kind) and not types.is_interval(kind):
        array = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        raise BadValueError(
            f"ragbag has no field for Arrow's {str(kind)!r}. Cast the column, or leave it out."
        )
    values: Array = array.to_numpy(zero_copy_only=False)
    return values


def _media(array: Any, field: Field | None) -> Any:
    members = dict(zip(array.type.names, array.flatten(), strict=True))
    lacks_bytes, lacks_path = (
        members[name].is_null().to_numpy(zero_copy_only=False) for name in ("bytes", "path")
    )
    if (is_path := lacks_bytes & ~lacks_path).any():
        raise BadValueError(
            "it holds a file's path, and not its bytes. Write the Hugging Face dataset itself, "
            "which reads the files.",
            int(is_path.argmax()),
        )
    return flat_column(members["bytes"], field)


def _blobs(array: Any, large: Any, field: Field) -> Blobs:
    # Casting a slice of a plain array would take as long as for all that comes before it.
    is_small, valid = array.type in (pa.string(), pa.binary()), None
    array = array if is_small else array.cast(large)
    if array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        # A null may hide bytes, which must not leak into the file.
        array = array.fill_null(pa.scalar("", array.type))
    if not len(array):
        return Blobs.joined(field, [])
    _, bounds, data = array.buffers()
    offsets = np.frombuffer(bounds, "i4" if is_small else "i8", array.offset + len(array) + 1)
    offsets = offsets[array.offset :].astype(np.int64)
    return Blobs.of(field, (data or b"")[offsets[0] : offsets[-1]], offsets - offsets[0], valid)


def _unnested(array: Any) -> tuple[Any, Int64Array]:
    """The items of all the lists, and where each list begins among them."""
    if array.null_count:
        raise NotFlatError
    if pa.types.is_fixed_size_list(array.type):
        return array.flatten(), np.arange(len(array) + 1) * array.type.list_size
    return array.flatten(), offsets_of(array.value_lengths().to_numpy())


def _tensors_of(array: Any, field: Tensor | None) -> Any:
    """Tensors whose shapes are stored beside them, or follow from the field."""
    count, shapes = len(array), None
    if pa.types.is_struct(array.type):
        array, sizes = array.flatten()
        shapes = numbers(_unnested(sizes)[0]).astype(np.int64).reshape(count, sizes.type.list_size)
    offsets = np.arange(count + 1)
    while isinstance(array.type, _LISTS):
        array, bounds = _unnested(array)
        offsets = bounds[offsets]
    values = numbers(array)
    if field is None:
        return Ragged(values, offsets, shapes)
    if values.dtype == stored_dtype(field.dtype):
        offsets = offsets * values.itemsize // field.dtype.itemsize
        values = values.view(field.dtype)
    values = convert(values, field.dtype)
    if field.varying_axes:
        return Ragged(values, offsets, shapes, record_shape=field.shape)
    if (np.diff(offsets) != field.fixed_size).any():
        raise NotFlatError
    return values.reshape(count, *field.shape)


def _stacked(array: Any) -> Any:
    """Lists of numbers as one array or a Ragged. None unless each record's lists make an array."""
    count, sizes = len(array), []
    offsets = np.arange(count + 1)
    while isinstance(array.type, _LISTS):
        fixed = getattr(array.type, "list_size", None)
        array, bounds = _unnested(array)
        array, lengths, lists = plain(array), np.diff(bounds), np.diff(offsets)
        has_lists = lists > 0
        if fixed is None and not has_lists.any():
            return None  # nothing shows the size of this axis
        # An empty record shows no size for its inner axes, so it takes that of the first list.
        size = np.full(count, lengths[0] if fixed is None else fixed)
        size[has_lists] = lengths[offsets[:-1][has_lists]]
        if (np.repeat(size, lists) != lengths).any():
            return None
        sizes.append(size)
        offsets = bounds[offsets]
    if not pa.types.is_primitive(array.type) or pa.types.is_null(array.type) or not count:
        return None
    shape: list[Any] = [int(size[0]) if (size == size[0]).all() else None for size in sizes]
    if None not in shape:
        return numbers(array).reshape(count, *shape)
    return Ragged.unchecked(numbers(array), offsets, np.stack(sizes, 1), tuple(shape))
