"""The usual JPEGs, decoded by libjpeg-turbo straight into ragbag's memory."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import NamedTuple

import numpy as np

from ragbag.images.kernels import libjpeg, markers
from ragbag.images.pillow import damaged, library
from ragbag.schema.dtypes import Array

MAGIC = b"\xff\xd8\xff"
REDUCTIONS = (8, 4, 2)
"""The others that libjpeg offers, such as 8/6, are slower than decoding at full size."""

_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}


class Frame(NamedTuple):
    height: int
    width: int
    has_notes: bool
    """Whether there is a segment of EXIF or XMP, which may give an orientation."""


def usual_frame(data: bytes | memoryview) -> Frame | None:
    """The header of an 8-bit grey or colour JPEG that is coded by DCT. None for any other file.

    Only for these is the size of libjpeg's output known: asked to reduce a lossless JPEG, it writes
    the full size. Stray bytes give None too, since libjpeg might find another frame among them.
    """
    if data[: len(MAGIC)] != MAGIC:
        return None
    start, size, has_notes = len(MAGIC) - 1, None, False
    while start + _SEGMENT.size + _FRAME.size <= len(data):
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


def can_decode_in_kernel(channels: int) -> bool:
    return channels in _COLORSPACES and kernel_library() is not None


@functools.cache
def kernel_library() -> Array | None:
    """Pillow's libjpeg, as a `libjpeg.LIBRARY`. None if this build of Pillow hides it."""
    core = library("PIL._imaging")
    try:
        version = int(core.jpeglib_version.replace(".", ""))
        loaded = ctypes.CDLL(core.__file__)  # which also finds what that depends on
        functions = [ctypes.cast(loaded[name], ctypes.c_void_p).value for name in libjpeg.FUNCTIONS]
        return np.array([version, libjpeg.STATE_BYTES[version], *functions], np.int64)
    except (AttributeError, KeyError, OSError, ValueError):
        return None


def decode(data: bytes, size: tuple[int, int], channels: int) -> Array | None:
    """The whole of a file with a usual frame of `size`. None leaves the file to Pillow.

    Unlike the kernel, this tells damage from what is harmless.
    """
    if channels not in _COLORSPACES:
        return None
    try:
        pixels: Array = library("simplejpeg").decode_jpeg(data, _COLORSPACES[channels])
    except (ValueError, KeyError) as error:
        # Stray bytes between segments are common and harmless. Pillow would hide worse, as grey.
        if "Corrupt JPEG" in str(error) and "extraneous" not in str(error):
            raise damaged(error) from None
        return None
    return pixels if pixels.shape == (*size, channels) else None
