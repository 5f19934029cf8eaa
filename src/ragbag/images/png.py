"""The samples of a PNG, exactly as they are stored.

Pillow holds the GIL for most of a small file's time, keeps 16 bits only for grey, and rescales
samples of fewer than 8 bits.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from ragbag.images.kernels.unfilter import unfilter
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array

MAGIC = b"\x89PNG\r\n\x1a\n"
GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
CHANNELS = {GREY: 1, PALETTE: 1, GREY_ALPHA: 2, RGB: 3, RGBA: 4}
DEPTHS = {GREY: (1, 2, 4, 8, 16), PALETTE: (1, 2, 4, 8)}
"""The other colour types have 8 or 16 bits."""

ADAM7 = (
    *((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4)),
    *((2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)),
)
"""The passes of an interlaced file: the first row and column, and the steps down and across."""

_START = MAGIC + b"\0\0\0\x0dIHDR"
_HEADER, _CHUNK = struct.Struct(">IIBBHB"), struct.Struct(">I4s")
_NOTE_KEYS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


class PngHeader(NamedTuple):
    width: int
    height: int
    depth: int
    colour_type: int
    methods: int
    is_interlaced: int


def header_of(data: bytes) -> PngHeader | None:
    """None unless `data` begins as a valid PNG."""
    if not data.startswith(_START) or len(data) < len(_START) + _HEADER.size:
        return None
    header = PngHeader(*_HEADER.unpack_from(data, len(_START)))
    is_known = header.colour_type in CHANNELS and not header.methods and header.is_interlaced < 2
    return header if is_known and header.depth in DEPTHS.get(header.colour_type, (8, 16)) else None


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's kind, and where its content starts and stops."""
    start, kind = len(MAGIC), b""
    while start + _CHUNK.size <= len(data) and kind != b"IEND":
        size, kind = _CHUNK.unpack_from(data, start)
        start += _CHUNK.size
        yield kind, start, start + size
        start += size + 4  # past the chunk's checksum, since the pixels have zlib's own


def has_notes(data: bytes) -> bool:
    """Whether there is a chunk of EXIF or XMP, which may give an orientation."""
    return any(kind == b"eXIf" or data.startswith(_NOTE_KEYS, at) for kind, at, _ in _chunks(data))


def transparent_colour(data: bytes, header: PngHeader) -> Array | None:
    """The samples that stand for a transparent pixel, in a grey or RGB file that has such."""
    if header.colour_type in (GREY, RGB):
        for kind, start, stop in _chunks(data):
            if kind == b"tRNS" and len(data[start:stop]) == 2 * CHANNELS[header.colour_type]:
                return np.frombuffer(data[start:stop], ">u2")
    return None


def samples_of(data: bytes, header: PngHeader) -> Array | None:
    """`(height, width, channels)` of uint8 or uint16. None if the pixels are damaged."""
    channels = CHANNELS[header.colour_type]
    samples = np.empty((header.height, header.width, channels), "u2" if header.depth > 8 else "u1")
    passes = [samples]
    if header.is_interlaced:
        passes = [samples[top::down, left::across] for top, left, down, across in ADAM7]
        passes = [part for part in passes if part.size]
    row_sizes = [-(-part[0].size * header.depth // 8) for part in passes]
    sizes = [len(part) * (1 + size) for part, size in zip(passes, row_sizes, strict=True)]
    coded = b"".join([data[start:stop] for kind, start, stop in _chunks(data) if kind == b"IDAT"])
    inflater = isal_zlib.decompressobj()
    try:
        filtered = np.frombuffer(inflater.decompress(coded, sum(sizes) + 1), np.uint8)
    except (isal_zlib.error, OverflowError):  # type: ignore[misc]
        return None
    if len(filtered) != sum(sizes) or not inflater.eof:
        return None

    pixel_bytes = max(1, channels * header.depth // 8)
    is_direct = header.depth == 8 and not header.is_interlaced
    for part, row_bytes, size in zip(passes, row_sizes, sizes, strict=True):
        rows = part if is_direct else np.empty((len(part), row_bytes), np.uint8)
        if unfilter(address_of(rows), address_of(filtered), len(part), row_bytes, pixel_bytes):
            return None
        if not is_direct:
            part[...] = _unpacked(rows, header.depth)[:, : part[0].size].reshape(part.shape)
        filtered = filtered[size:]
    return samples


def _unpacked(rows: Array, depth: int) -> Array:
    if depth >= 8:
        return rows.view(">u2") if depth == 16 else rows
    shifts = np.arange(8 - depth, -1, -depth, dtype=np.uint8)
    samples: Array = rows[..., None] >> shifts & 2**depth - 1
    return samples.reshape(len(rows), -1)
