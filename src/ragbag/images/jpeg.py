"""The usual JPEGs, decoded by libjpeg-turbo straight into ragbag's memory."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from ragbag.images.kernels import markers
from ragbag.images.pillow import damaged, library
from ragbag.schema.dtypes import Array

MAGIC = b"\xff\xd8\xff"
BLOCK_SIDE = 8
REDUCTIONS = (8, 4, 2)
"""The others that libjpeg offers, such as 8/6, are slower than decoding at full size."""

_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}


class Frame(NamedTuple):
    height: int
    width: int
    has_notes: bool
    """Whether there is a segment of EXIF or XMP, which may give an orientation."""


def usual_frame(data: bytes) -> Frame | None:
    """The header of an 8-bit grey or colour JPEG that is coded by DCT. None for any other file.

    Only for these is the size of libjpeg's output known: asked to reduce a lossless JPEG, it writes
    the full size. Stray bytes give None too, since libjpeg might find another frame among them.
    """
    start, size, has_notes = len(MAGIC) - 1, None, False
    while data.startswith(MAGIC) and start + _SEGMENT.size + _FRAME.size <= len(data):
        marker, kind, length = _SEGMENT.unpack_from(data, start)
        if marker != markers.MARKER or length < 2:
            break
        if kind == markers.START_OF_SCAN:
            return size and Frame(*size, has_notes)
        if kind in markers.DCT_FRAMES and not size:
            bits, height, width, components = _FRAME.unpack_from(data, start + _SEGMENT.size)
            if bits != 8 or components not in (1, 3) or not height * width:
                break
            size = height, width
        elif kind not in markers.TABLES_AND_NOTES:
            break
        has_notes |= kind == markers.EXIF_OR_XMP
        start += 2 + length
    return None


def reduced_size(size: tuple[int, int], factor: int) -> tuple[int, int]:
    return -(-size[0] // factor), -(-size[1] // factor)


def decode(
    data: Any,
    size: tuple[int, int],
    channels: int,
    out: Array,
    factor: int = 1,
    *,
    smooth_colour: bool = True,
) -> Array | None:
    """Decode a file with a usual frame of `size` into the bytes `out`, `factor` times smaller.

    None leaves the file to Pillow.
    """
    height, width = reduced_size(size, factor)
    if channels not in _COLORSPACES or height * width * channels > len(out):
        return None
    least = {"min_height": height, "min_width": width} if factor > 1 else {}
    try:
        pixels: Array = library("simplejpeg").decode_jpeg(
            data, _COLORSPACES[channels], fastupsample=not smooth_colour, buffer=out, **least
        )
    except (ValueError, KeyError) as error:
        # Stray bytes between segments are common and harmless. Pillow would hide worse, as grey.
        if "Corrupt JPEG" in str(error) and "extraneous" not in str(error):
            raise damaged(error) from None
        return None
    return pixels if pixels.shape == (height, width, channels) else None
