"""The two copies of libjpeg-turbo: Pillow's for the kernels, and simplejpeg's for what is left."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from ragbag.images.kernels import libjpeg
from ragbag.images.pillow import damaged, library
from ragbag.schema.dtypes import Array

MAGIC = b"\xff\xd8\xff"
_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}


@functools.cache
def kernel_library(channels: int) -> Array | None:
    """Pillow's libjpeg, as a `libjpeg.LIBRARY`.

    None if it cannot give these channels, is not libjpeg-turbo, or is hidden by Pillow's build.
    """
    core = library("PIL._imaging")
    if channels not in _COLORSPACES or not core.HAVE_LIBJPEGTURBO:
        return None
    try:
        version = int(core.jpeglib_version.replace(".", ""))
        loaded = ctypes.CDLL(core.__file__)  # which also finds what that depends on
        functions = [ctypes.cast(loaded[name], ctypes.c_void_p).value for name in libjpeg.FUNCTIONS]
        turbo = tuple(map(int, core.libjpeg_turbo_version.split(".")[:2]))
        # A stand-in such as jpegli has the public functions, but none of the private ones.
        is_known = turbo <= libjpeg.NEWEST_KNOWN_TURBO and hasattr(loaded, "jinit_huff_decoder")
        return np.array([version, libjpeg.STATE_BYTES[version], is_known, *functions], np.int64)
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
