"""Raw pictures, as binary PPM (colour) and PGM (grey): a line or two of text, and then the pixels.

These formats have no place for EXIF, so an orientation is noted in a comment of the header.
"""

from __future__ import annotations

import re

import numpy as np

from ragbag.images.orientation import UPRIGHT
from ragbag.schema.dtypes import UINT8, Array

_MAGIC = {1: b"P5", 3: b"P6"}
_CHANNELS = {magic: channels for channels, magic in _MAGIC.items()}
_HEADER = re.compile(rb"(P[56])\s(?:# EXIF orientation ([1-8])\n)?(\d{1,9})\s(\d{1,9})\s255\s")


def encode(pixels: Array, orientation: int) -> bytes:
    """The pixels are uint8, in 1 or 3 channels."""
    height, width, channels = pixels.shape
    note = b"" if orientation == UPRIGHT else b"# EXIF orientation %d\n" % orientation
    return b"%s\n%s%d %d\n255\n" % (_MAGIC[channels], note, width, height) + pixels.tobytes()


def view_of(data: bytes | memoryview) -> tuple[Array, int] | None:
    """The pixels where they lie in the file, and their orientation.

    None leaves the file to Pillow, which reads the rarer headers and reports a file that is short.
    """
    if not (header := _HEADER.match(data)):
        return None
    magic, orientation, width, height = header.groups()
    rows, columns, channels = int(height), int(width), _CHANNELS[magic]
    if not 0 < rows * columns * channels <= len(data) - header.end():
        return None
    pixels = np.ndarray((rows, columns, channels), UINT8, data, header.end())
    return pixels, int(orientation or UPRIGHT)
