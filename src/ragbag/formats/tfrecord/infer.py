"""The schema that TFRecords have, from their tags or else from how their features are used."""

from __future__ import annotations

import numpy as np

from ragbag.errors import SchemaError, place
from ragbag.formats.tfrecord.feature_stats import KIND_NAMES, FeatureStats, Key, Usage
from ragbag.formats.tfrecord.kernels import example
from ragbag.formats.tfrecord.kernels.keys import FEATURE, FEATURE_LIST
from ragbag.formats.tfrecord.kernels.tensor_proto import PROTO_DTYPES, STRINGS
from ragbag.formats.tfrecord.tag import LIST_SUFFIX, TAG_NAME
from ragbag.schema import Bytes, Field, List, Tensor
from ragbag.schema.dtypes import ITEMSIZES, DType, dtypes_that_fit
from ragbag.schema.fields import shared_tensor

NATIVE_DTYPES: dict[int, DType] = {
    example.FLOATS: np.dtype(np.float32),
    example.INT64S: np.dtype(np.int64),
}
NATIVE_KINDS = {dtype: kind for kind, dtype in NATIVE_DTYPES.items()}


def field_keys(stats: FeatureStats) -> dict[str, Key]:
    """Each field's name, in the order first met, and the key that holds it."""
    names = {}
    for key in stats.usages:
        name, space = key
        if space == FEATURE_LIST and (name, FEATURE) in stats.usages:
            name += LIST_SUFFIX
            while (name, FEATURE) in stats.usages or (name, FEATURE_LIST) in stats.usages:
                name += LIST_SUFFIX
        if not name.startswith(TAG_NAME):
            names[name] = key
    return names


def check_one_kind(name: str, usage: Usage) -> None:
    if len(usage.first_records) > 1:
        (kind, first), (other_kind, other) = list(usage.first_records.items())[:2]
        raise SchemaError(
            f"{place(*other, name)}: it holds {KIND_NAMES[other_kind]} values, but "
            f"{KIND_NAMES[kind]} values in {place(*first)}. Leave it out with fields=, or open "
            "the files apart."
        )


def inferred_field(usage: Usage, space: int, records: int) -> Field:
    """The field of a key that no tag describes."""
    is_always_there = not usage.kindless and (space == FEATURE_LIST or usage.present == records)
    count = usage.max_count if is_always_there and usage.min_count == usage.max_count else None
    field: Field
    if usage.kind in NATIVE_DTYPES:
        field = shared_tensor(NATIVE_DTYPES[usage.kind], () if count == 1 else (count or None,))
    else:
        field = Bytes() if count == 1 else List(Bytes())
    if space == FEATURE:
        return field
    if isinstance(field, Tensor) and not field.varying_axes:
        return field.replace(shape=(None, *field.shape), steps=True)
    return List(field, steps=True)


def proto_field(usage: Usage) -> Field | None:
    """The field of values that are all serialized tensors of one dtype and rank."""
    if not usage.is_proto or usage.shape is None:
        return None
    if usage.proto_dtype == STRINGS:
        return List(Bytes()) if usage.shape else Bytes()
    return Tensor(PROTO_DTYPES[usage.proto_dtype], usage.shape)


def declarations_that_fit(name: str, usage: Usage, stats: FeatureStats) -> list[Field]:
    """What a feature of undeclared bytes could be, the surest first."""
    if found := proto_field(usage):
        return [found]
    size = usage.max_size if usage.min_size == usage.max_size else None
    stem = name.rpartition("/")[0]
    for shape_name in (
        f"{name}/shape",
        f"{name}_shape",
        f"{stem}/shape",
        name.replace("arr", "shape"),
    ):
        shapes = stats.usages.get((shape_name, FEATURE))
        if shapes and shapes.kind == example.INT64S and shapes.shape is not None:
            known = Tensor("uint8", shapes.shape)
            elements = None if known.varying_axes else known.fixed_size
            if fitting := dtypes_that_fit(size or usage.size_bits, elements):
                return [Tensor(dtype, shape_name) for dtype in fitting]
    return [
        Tensor(dtype, (size and size // ITEMSIZES[dtype],))
        for dtype in dtypes_that_fit(usage.size_bits)
    ]
