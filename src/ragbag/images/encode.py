"""From what a user gives for an image to the bytes that are stored."""

from __future__ import annotations

import io
import sys
from typing import Any

import numpy as np

from ragbag.batch.tensors import to_numpy
from ragbag.errors import BadValueError
from ragbag.images.codecs import check_size, header_of
from ragbag.images.pillow import MODES, library
from ragbag.schema import Image
from ragbag.schema.dtypes import Array, convert
from ragbag.schema.image import CHANNELS, channels_for_both

PNG_EFFORT = 3
"""Of zlib's 9. More takes several times as long, for a few per cent."""

MAX_JPEG_SIDE = 65_500


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image."""
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def field_of_picture(picture: Any) -> Image:
    if picture.mode == "F":
        return Image(channels=1, dtype="float32")
    if picture.mode.startswith("I"):
        return Image(channels=1, dtype="uint16")
    is_grey = picture.mode in ("1", "L", "LA", "La")
    return Image(channels=(1 if is_grey else 3) + picture.has_transparency_data)


def encode_image(field: Image, value: Any) -> bytes:
    """Files and their bytes are kept as they are. Pixels are kept exactly, unless as JPEG."""
    if isinstance(value, bytes):
        header_of(value)
        return value
    if field.format == "jpeg" and field.is_mask:
        raise BadValueError("JPEG would change a mask's class numbers. Declare format='png'.")
    is_numbered = is_picture(value) and value.mode in ("P", "1") and field.format == "png"
    if is_numbered and (field.is_mask or field.channels >= field_of_picture(value).channels):
        check_size(value.height, value.width)
        picture = value  # which keeps both its colours and their numbers
    else:
        pixels = _checked_pixels(field, value)
        if field.dtype == np.float32:
            pixels = np.ascontiguousarray(pixels).view(np.uint8)
        picture = library("PIL.Image").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    file = io.BytesIO()
    if picture.mode == "I":  # PNG has no 32-bit integers
        picture.save(file, "tiff", compression="tiff_adobe_deflate")
    else:
        picture.save(file, field.format, quality=field.quality, compress_level=PNG_EFFORT)
    return file.getvalue()


def _checked_pixels(field: Image, value: Any) -> Array:
    if is_picture(value):
        own = field_of_picture(value)
        value = np.asarray(value.convert(MODES[own.channels]) if own.dtype == np.uint8 else value)
    pixels = to_numpy(value) if hasattr(value, "dtype") else None
    if pixels is None or pixels.dtype.kind not in "buif":
        raise BadValueError(
            f"declared {field}, but found {type(value).__name__}. Give an image file's bytes, its "
            "pathlib.Path, a PIL image or an array."
        )
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in CHANNELS:
        raise BadValueError(
            f"expected (height, width) or (height, width, channels), found shape {pixels.shape}. "
            "Move the channels last, or declare an rb.Tensor."
        )
    height, width, channels = pixels.shape
    check_size(height, width)
    if (needed := channels_for_both(channels, field.channels)) != field.channels:
        raise BadValueError(
            f"the image is {CHANNELS[channels]}, but {field} is {CHANNELS[field.channels]}. "
            f"Declare channels={needed}, or convert the image."
        )
    if field.dtype == np.uint16 and channels > 1:
        raise BadValueError("uint16 is encoded only in one channel. Give a PNG's bytes instead.")
    if field.format == "jpeg" and max(height, width) > MAX_JPEG_SIDE:
        raise BadValueError(f"a JPEG's sides are at most {MAX_JPEG_SIDE}. Declare format='png'.")
    return convert(pixels, field.dtype)
