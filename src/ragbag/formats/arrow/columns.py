"""From an Arrow schema to fields, each with the path of nodes that leads to its values.

Nodes are a batch's arrays in depth-first order. Binary data counts as two: offsets, then bytes.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.errors import SchemaError
from ragbag.formats.arrow.interchange.to_arrow import public_type
from ragbag.formats.arrow.kernels import levels
from ragbag.formats.arrow.media_columns import FILE_BYTES, FILE_PATH, PATH_SUFFIX
from ragbag.formats.arrow.notes import sampling_rates
from ragbag.formats.arrow.types import COMPRESSION_KEY, TYPE_KEY, arrow_type
from ragbag.limits import MAX_RANK
from ragbag.schema import Bytes, Field, Json, List, Tensor, Text
from ragbag.schema.fields import Nothing, leaf_of, shared_tensor, with_leaf
from ragbag.schema.notation import parse_field

CODECS = (None, "zstd", "lz4")
MAP = "map"
EXTENSION_NAME, EXTENSION_METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"


@dataclasses.dataclass(frozen=True)
class Step:
    """A level, before it has any one batch's buffers."""

    kind: int
    node: int
    width: int = 0
    is_list: bool = False
    rank: int = 0


@dataclasses.dataclass(frozen=True)
class ArrowColumn:
    field: Field | None
    """None if ragbag cannot read the type."""

    path: tuple[Step, ...]
    type_name: str = ""
    compression: str | None = None
    first_node: int = 0
    """Where the path's nodes count from, so that like columns can share one path."""

    @property
    def nodes(self) -> list[int]:
        return [self.first_node + step.node for step in self.path]


def columns_of(schema: Any) -> dict[str, ArrowColumn]:
    """Each field by name. A struct's members are fields of their own, named `struct/member`."""
    nodes, columns = _NodeCounter(), {}
    for arrow_field in schema:
        for name, column in _columns(arrow_field, nodes):
            if name in columns:
                raise SchemaError(f"two columns are named {name!r}. Rename one.")
            columns[name] = column
    if files := [name for name, column in columns.items() if column.type_name == FILE_BYTES]:
        for name, rate in sampling_rates(schema).items():
            if name in files:
                columns[name] = dataclasses.replace(columns[name], type_name=f"{FILE_BYTES}{rate}")
    return columns


class _NodeCounter:
    count = 0

    def next(self) -> int:
        self.count += 1
        return self.count - 1


def _columns(arrow_field: Any, nodes: _NodeCounter) -> Iterator[tuple[str, ArrowColumn]]:
    found = dict(_of_type(storage_type(arrow_field.type), nodes))
    if found.keys() == {"/bytes", "/path"}:  # how Hugging Face stores images and audio
        found = {
            "": dataclasses.replace(found["/bytes"], type_name=FILE_BYTES),
            PATH_SUFFIX: dataclasses.replace(found["/path"], type_name=FILE_PATH),
        }
    if (whole := _as_one(found)) and (told := _told(arrow_field, whole)):
        found = {"": told}
    return ((arrow_field.name + suffix, column) for suffix, column in found.items())


def storage_type(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _of_type(kind: Any, nodes: _NodeCounter) -> Iterator[tuple[str, ArrowColumn]]:
    """The columns that the type alone implies, each with the suffix for its name."""
    node, types = nodes.next(), pa.types
    if types.is_struct(kind):
        if len({member.name for member in kind}) < kind.num_fields:
            raise SchemaError(f"two members of {str(kind)!r} have one name. Rename one.")
        for member in kind:
            for name, column in _columns(member, nodes):
                yield f"/{name}", _under(Step(levels.REPEAT, node, 1), column, column.field)
    elif types.is_fixed_size_list(kind) or types.is_large_list(kind) or types.is_list(kind):
        size = kind.list_size if types.is_fixed_size_list(kind) else None
        step = Step(levels.OFFSETS, node, 8 if types.is_large_list(kind) else 4, is_list=True)
        if size is not None:
            step = Step(levels.REPEAT, node, size, is_list=True)
        for suffix, column in _columns(kind.value_field.with_name(""), nodes):
            yield suffix, _under(step, column, _list_of(column, size))
    elif width := offset_width(kind):
        path = Step(levels.OFFSETS, node, width), Step(levels.VALUES, nodes.next(), 1)
        yield "", ArrowColumn(Text() if "string" in str(kind) else Bytes(), path)
    elif is_view(kind):
        yield (
            "",
            ArrowColumn(
                Text() if "string" in str(kind) else Bytes(), (Step(levels.VIEWS, node, 16),)
            ),
        )
    elif types.is_map(kind):
        yield "", ArrowColumn(Json(), (Step(levels.VALUES, node),), MAP)
    elif types.is_null(kind):
        yield "", ArrowColumn(Nothing(), (Step(levels.ABSENT, node),))
    elif types.is_boolean(kind):
        yield "", ArrowColumn(Tensor("bool"), (Step(levels.BITS, node, 1),))
    else:
        field = _primitive_field(kind)
        yield (
            "",
            ArrowColumn(
                field, (Step(levels.VALUES, node, kind.byte_width if field else 0),), str(kind)
            ),
        )


def offset_width(kind: Any) -> int:
    """For binary and string types with offsets; otherwise 0."""
    if pa.types.is_large_binary(kind) or pa.types.is_large_string(kind):
        return 8
    return 4 if pa.types.is_binary(kind) or pa.types.is_string(kind) else 0


def is_view(kind: Any) -> bool:
    return bool(pa.types.is_binary_view(kind) or pa.types.is_string_view(kind))


def _primitive_field(kind: Any) -> Field | None:
    types = pa.types
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return shared_tensor(f"{letter}{kind.byte_width}")
    if types.is_temporal(kind) and not types.is_interval(kind):  # as counts of their own unit
        return shared_tensor(f"i{kind.byte_width}")
    return Bytes() if types.is_fixed_size_binary(kind) else None


def _under(step: Step, column: ArrowColumn, field: Field | None) -> ArrowColumn:
    return dataclasses.replace(column, field=field, path=(step, *column.path))


def _list_of(item: ArrowColumn, size: int | None) -> Field | None:
    if isinstance(item.field, Tensor) and not item.field.varying_axes:
        return item.field.replace(shape=(size, *item.field.shape))
    return item.field and List(item.field)


def _as_one(found: dict[str, ArrowColumn]) -> ArrowColumn | None:
    """The only column or, for a struct of flat data and its shape, the two as one."""
    if found.keys() != {"/data", "/shape"}:
        return found.get("")
    data, shape = found["/data"], found["/shape"]
    values, sizes = data.field and leaf_of(data.field), shape.field and leaf_of(shape.field)
    kinds = [step.kind for step in (*data.path[-2:], *shape.path[-2:])]
    if kinds != [levels.OFFSETS, levels.VALUES, levels.REPEAT, levels.VALUES]:
        return None
    rank, above = shape.path[-2].width, data.path[:-2]
    if not (isinstance(values, Tensor) and isinstance(sizes, Tensor)) or above != shape.path[:-2]:
        return None
    if sizes.dtype not in (np.int32, np.int64) or not 0 < rank <= MAX_RANK:
        return None
    step = Step(levels.SHAPES, shape.path[-1].node, sizes.dtype.itemsize, rank=rank)
    field = with_leaf(data.field or values, values.replace(shape=(None,) * rank))
    return ArrowColumn(field, (*above, step, *data.path[-2:]))


def _told(arrow_field: Any, column: ArrowColumn) -> ArrowColumn | None:
    """The column with the field that its metadata gives, if that still fits its type."""
    metadata = arrow_field.metadata or {}
    try:
        if TYPE_KEY in metadata:
            return _told_by_ragbag(metadata, column)
        if _is_permuted(arrow_field):
            return ArrowColumn(None, column.path, "tensor with permuted axes")
        shape = _extension_shape(arrow_field, metadata)
    except (ValueError, TypeError, LookupError):
        return None
    leaf = column.field and leaf_of(column.field)
    if shape is None or not isinstance(leaf, Tensor):
        return None
    return dataclasses.replace(column, field=leaf.replace(shape=shape or leaf.shape))


def _is_permuted(arrow_field: Any) -> bool:
    """pyarrow has no attribute for this in a variable-shape tensor, but prints it for both."""
    order = re.search(r"permutation=(\[[0-9,]*\])", str(arrow_field.type))
    return bool(order and (axes := json.loads(order[1])) != sorted(axes))


def _extension_shape(arrow_field: Any, metadata: dict[bytes, bytes]) -> list[int | None] | None:
    """The shape that a tensor extension type gives; empty if each row gives its own."""
    kind = arrow_field.type
    name = getattr(kind, "extension_name", None) or metadata.get(EXTENSION_NAME, b"").decode()
    if name == "arrow.fixed_shape_tensor":
        return list(kind.shape)
    if name == "arrow.variable_shape_tensor":
        return []
    if name.startswith("datasets.features.features.Array"):
        return list(getattr(kind, "shape", None) or json.loads(metadata[EXTENSION_METADATA])[0])
    return None


def _told_by_ragbag(metadata: dict[bytes, bytes], column: ArrowColumn) -> ArrowColumn | None:
    field = parse_field(metadata[TYPE_KEY].decode())
    if COMPRESSION_KEY in metadata:
        compression = CODECS[CODECS.index(metadata[COMPRESSION_KEY].decode())]
        is_packed = column.field == Bytes() and not isinstance(field, List)
        return ArrowColumn(field, column.path, compression=compression) if is_packed else None
    # Another tool may have rewritten the file, and changed the column but not its metadata.
    for kind in (arrow_type(field), public_type(field)):
        written = _as_one(dict(_of_type(storage_type(kind), _NodeCounter())))
        if written and written.field == column.field:
            return dataclasses.replace(column, field=field)
    return None
