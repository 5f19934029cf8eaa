"""Compressing each value alone, which keeps random access."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.blobs import Blobs
from ragbag.errors import SchemaError, UsageError, place
from ragbag.formats.arrow.columns import CODECS
from ragbag.schema import Bytes, Field, List, Schema, Tensor
from ragbag.schema.dtypes import Array
from ragbag.schema.fields import Nothing
from ragbag.schema.merge import unknown_field
from ragbag.storage.threads import in_parallel

MIN_PACKED_BYTES = 64
VALUES_PER_TASK = 64


def check_compression(compression: str | Mapping[str, str] | None, name: str) -> None:
    for codec in compression.values() if isinstance(compression, Mapping) else [compression]:
        if codec not in CODECS:
            raise UsageError(f"{place(name)}: Arrow compression is 'zstd' or 'lz4', not {codec!r}.")


def codecs_for(
    compression: str | Mapping[str, str] | None, schema: Schema, name: str
) -> dict[str, str]:
    """One codec for all means all the fields whose values can be large."""
    if not isinstance(compression, Mapping):
        return {
            field: compression for field in schema if compression and _can_be_large(schema[field])
        }
    for field in compression:
        if field not in schema and schema:
            raise unknown_field(field, schema, name)
        if isinstance(schema.get(field), List):
            raise SchemaError(f"{place(name, field=field)}: a List cannot be compressed.")
    typed = {name for name, field in schema.items() if field != Nothing()}
    return {field: codec for field, codec in compression.items() if codec and field in typed}


def _can_be_large(field: Field) -> bool:
    if isinstance(field, Tensor):
        return (
            bool(field.varying_axes) or field.fixed_size * field.dtype.itemsize > MIN_PACKED_BYTES
        )
    return not isinstance(field, List | Nothing)


def pack(column: Any, field: Field, codec_name: str) -> Blobs:
    """Each value as its size and shape in int64, then its data: raw, unless that is longer."""
    has_shape = isinstance(field, Tensor)

    def pack_values(values: list[Array]) -> list[bytes]:
        codec, packed = pa.Codec(codec_name), []
        for value in values:
            raw = value.reshape(-1).view(np.uint8).data
            words = (len(raw), *value.shape) if has_shape else (len(raw),)
            frame = codec.compress(raw) if len(raw) > MIN_PACKED_BYTES else raw
            body = frame if len(frame) < len(raw) else raw
            packed.append(b"".join([struct.pack(f"<{len(words)}q", *words), body]))
        return packed

    values = list(column if has_shape else column.data)
    tasks = [
        values[start : start + VALUES_PER_TASK] for start in range(0, len(values), VALUES_PER_TASK)
    ]
    parts = [part for packed in in_parallel(pack_values, tasks) for part in packed]
    return Blobs.joined(Bytes(), parts, None if has_shape else column.valid)
