"""From a leaf of features.json, and the field that is wanted of it, to the features to read."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any

from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged
from ragbag.formats.tfds import unpack
from ragbag.formats.tfds.features import NONE, ZLIB, Leaf
from ragbag.formats.tfrecord.bind import Bound, Encoding
from ragbag.formats.tfrecord.infer import NATIVE_DTYPES
from ragbag.formats.tfrecord.kernels import example
from ragbag.formats.tfrecord.kernels.keys import FEATURE
from ragbag.reader.decode import Decoder, Reading, decoder, each_item
from ragbag.schema import Bytes, Field, List, Tensor, Text
from ragbag.schema.dtypes import is_integer
from ragbag.schema.fields import can_be_empty, leaf_of
from ragbag.schema.merge import in_dtype, reading_field
from ragbag.source import Request

SIZES = Tensor("int64", (None,), default=[])


@dataclasses.dataclass(frozen=True)
class Binding:
    field: Field
    parts: dict[str, Bound]
    """The columns to gather. The first has the field's own name."""

    join: Callable[[Batch, Request], Any] | None = None
    """Makes the field's column out of several parts."""


def bind_leaf(leaf: Leaf, field: Field) -> Binding | None:
    """None if `field` is not the leaf's own, or that in another dtype, shape or kind of bytes."""
    item, depth = leaf.item, len(leaf.lengths)
    if not isinstance(item, Tensor):
        return _bind_strings(leaf, field)
    if not isinstance(leaf_of(field), Tensor) or reading_field(leaf.field, field) is None:
        return None
    key = f"{leaf.name}/value" if item.needs_shapes else leaf.name
    kind = example.BYTES
    if leaf.encoding == NONE:
        kind = example.INT64S if is_integer(item.dtype) else example.FLOATS
    stored = in_dtype(item, NATIVE_DTYPES.get(kind, item.dtype))
    is_bit_cast = stored.dtype != item.dtype == "uint64"
    unpacked = item if is_bit_cast else stored
    first_step = unpack.as_unsigned if is_bit_cast else None

    is_one_array = depth == 0 or (depth == 1 and leaf.encoding == NONE)
    if is_one_array and leaf.encoding != ZLIB:  # the kernel can give it any shape and default
        assert isinstance(field, Tensor)
        if field.needs_shapes and not item.needs_shapes:
            return None
        gathered = in_dtype(field, stored.dtype)
        if gathered.default is None and can_be_empty(gathered) and leaf.encoding == NONE:
            gathered = gathered.replace(default=[])
        decode = _then(first_step, decoder(field, gathered.replace(dtype=unpacked.dtype)))
        return _bind_one(leaf, Reading(field, gathered, decode), key, kind)
    if _with_dtype(field, item) != leaf.field:
        return None

    finish = decoder(field, _lists(unpacked, depth))
    if leaf.encoding == NONE:
        flat = Tensor(stored.dtype, (None, *item.shape), default=[])
        return _bind_nested(leaf, field, Reading(flat, flat, first_step), key, kind, finish)
    flat_field = _lists(_zlib_bytes(item) if leaf.encoding == ZLIB else item, min(depth, 1))
    if leaf.encoding == ZLIB and item.needs_shapes:
        return _bind_nested(leaf, field, Reading(flat_field, flat_field), key, kind, finish)
    if leaf.encoding == ZLIB:
        first_step = functools.partial(unpack.inflate, item)
        first_step = functools.partial(each_item, first_step) if depth else first_step
    if depth < 2:
        return _bind_one(leaf, Reading(field, flat_field, _then(first_step, finish)), key, kind)
    return _bind_nested(leaf, field, Reading(flat_field, flat_field, first_step), key, kind, finish)


def _bind_strings(leaf: Leaf, field: Field) -> Binding | None:
    """Text, images and bytes are all bytes values, and may be declared as one another."""
    item, depth = leaf_of(field.storage), len(leaf.lengths)
    nesting = depth + len(leaf.string_shape)
    if not isinstance(item, Bytes | Text) or field.storage != _lists(item, nesting):
        return None
    finish, gathered = decoder(field, field.storage), _lists(item, min(nesting, 1))
    rows: Any = leaf.string_shape if depth else leaf.string_shape[1:]
    nest = functools.partial(unpack.nest_strings, rows) if rows else None
    if depth < 2:
        reading = Reading(field, gathered, _then(nest, finish))
        return _bind_one(leaf, reading, leaf.name, example.BYTES)
    reading = Reading(gathered, gathered, nest)
    return _bind_nested(leaf, field, reading, leaf.name, example.BYTES, finish)


def _bind_one(leaf: Leaf, reading: Reading, key: str, kind: int) -> Binding:
    return Binding(reading.field, {leaf.name: _part(leaf, reading, key, kind)})


def _bind_nested(
    leaf: Leaf, field: Field, flat: Reading, key: str, kind: int, finish: Decoder | None
) -> Binding:
    """For a value whose row lengths, or whose shape once inflated, lie in other features."""
    item, depth = leaf.item, len(leaf.lengths)
    levels = {
        f"{leaf.name}: row lengths {level}": f"{key}/ragged_row_lengths_{level}"
        for level in range(depth - 1)
    }
    inflated = item if isinstance(item, Tensor) and item.needs_shapes else None
    inflated = inflated if leaf.encoding == ZLIB else None
    shapes = f"{leaf.name}: shapes"
    sizes = levels | ({shapes: _flat_key(leaf, f"{leaf.name}/shape")} if inflated else {})
    parts = {leaf.name: _part(leaf, flat, key, kind)}
    for name, sizes_key in sizes.items():
        reading = Reading(SIZES, SIZES, unpack.checked_sizes)
        parts[name] = Bound((sizes_key, FEATURE), reading, Encoding(example.INT64S))

    def join(batch: Batch, request: Request) -> Any:
        column = batch[leaf.name]
        if inflated:
            column = _inflate_shaped(inflated, column, batch[shapes], request, depth)
        if levels:
            column = unpack.regroup(column, [batch[name] for name in levels])
        return finish(column, request) if finish else column

    return Binding(field, parts, join)


def _inflate_shaped(item: Tensor, column: Any, sizes: Ragged, request: Request, depth: int) -> Any:
    lists, rank = column if depth else [[value] for value in column], len(item.shape)
    unpack.check_counts(rank * unpack.items_and_offsets(lists)[1], sizes.offsets, "its shapes")
    inflate = functools.partial(unpack.inflate, item, shapes=sizes.values.reshape(-1, rank))
    return each_item(inflate, column, request) if depth else inflate(column, request)


def _part(leaf: Leaf, reading: Reading, key: str, kind: int) -> Bound:
    has_shapes = isinstance(leaf_of(reading.gathered), Tensor) and key != leaf.name
    shapes = _flat_key(leaf, f"{leaf.name}/shape") if has_shapes else None
    return Bound((_flat_key(leaf, key), FEATURE), reading, Encoding(kind, shape_feature=shapes))


def _flat_key(leaf: Leaf, key: str) -> str:
    return f"{key}/ragged_flat_values" if len(leaf.lengths) > 1 else key


def _zlib_bytes(item: Tensor) -> Bytes:
    default = None if item.default is None else zlib.compress(item.default_array().tobytes())
    return Bytes(default=default)


def _lists(item: Field, depth: int) -> Field:
    return List(_lists(item, depth - 1)) if depth else item


def _with_dtype(field: Field, like: Tensor) -> Field:
    if isinstance(field, List):
        return field.replace(item=_with_dtype(field.item, like))
    return field.replace(dtype=like.dtype, default=None)


def _then(first: Decoder | None, second: Decoder | None) -> Decoder | None:
    if first is None or second is None:
        return first or second
    return lambda column, request: second(first(column, request), request)
