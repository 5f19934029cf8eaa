"""Compressing each value alone, which keeps random access."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch import allowance, buffers
from ragbag.batch.blobs import Blobs
from ragbag.batch.gather import Gather
from ragbag.errors import LimitError, SchemaError, UsageError, place
from ragbag.formats.arrow.columns import CODECS
from ragbag.formats.arrow.kernels.general import put_unpacked
from ragbag.formats.arrow.kernels.levels import OUT_OF_BOUNDS
from ragbag.kernels.memory import address_of
from ragbag.kernels.ragged import join_spans
from ragbag.schema import Bytes, Field, List, Schema, Tensor
from ragbag.schema.dtypes import UINT8, Array
from ragbag.schema.fields import Nothing
from ragbag.schema.merge import unknown_field
from ragbag.storage.threads import in_parallel

MIN_PACKED_BYTES = 64
VALUES_PER_TASK = 16
THREADED_VALUE_BYTES = 2**14
"""A smaller value takes less time to compress than the GIL takes to pass between threads."""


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
    is_large = sum(value.nbytes for value in values) >= THREADED_VALUE_BYTES * len(values)
    step = VALUES_PER_TASK if is_large else len(values)
    tasks = [values[start : start + step] for start in range(0, len(values), step)]
    parts = [part for packed in in_parallel(pack_values, tasks) for part in packed]
    return Blobs.joined(Bytes(), parts, None if has_shape else column.valid)


def unpack(gather: Gather, column: int, packed: Array) -> int:
    """Decompress the values that `packed` notes, put them, and return a status."""
    is_compressed = (packed["size"] != packed["raw_size"]) & (not gather.is_measuring)
    for codec in set(packed["codec"][is_compressed].tolist()):
        rows = np.flatnonzero(is_compressed & (packed["codec"] == codec))
        sizes = packed["raw_size"][rows]
        allowance.charge(int(sizes.sum()))
        raw = _decompressed(packed[rows])
        if raw is None:
            for row in rows:
                if _decompressed(packed[row : row + 1]) is None:
                    gather.blame(int(packed["position"][row]))
                    return OUT_OF_BOUNDS
            raise LimitError(f"these values take {sizes.sum()} bytes. Read fewer records at once.")
        gather.held.append(raw)
        packed["address"][rows] = address_of(raw) + sizes.cumsum() - sizes
    return put_unpacked(gather.address, column, address_of(packed), len(packed))


def _decompressed(packed: Array) -> Array | None:
    """Values of one codec, end to end, or None if any is damaged or memory runs out.

    Frames may follow one another, so one call takes them all. pyarrow lets go of the GIL in each
    call, and with a call for each value two threads would be slower than one.
    """
    spans, size = np.stack([packed["address"], packed["size"]], 1), int(packed["raw_size"].sum())
    frames = buffers.empty((int(packed["size"].sum()),), UINT8, is_scratch=True)
    join_spans(address_of(spans), len(spans), address_of(frames))
    codec = CODECS[packed["codec"][0]]
    try:
        if codec == "zstd":
            raw = pa.decompress(pa.py_buffer(frames), size, codec)
        else:  # `decompress` takes only one LZ4 frame, and does not say if that falls short
            stream = pa.CompressedInputStream(pa.BufferReader(pa.py_buffer(frames)), codec)
            raw = stream.read_buffer(size + 1)
    except (pa.ArrowException, OSError):
        return None
    return np.frombuffer(raw, UINT8) if raw.size == size else None
