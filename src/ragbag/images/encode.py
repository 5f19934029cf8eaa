"""From what a user gives for an image to the bytes that are stored."""

from __future__ import annotations

import io
import sys
from typing import Any

import numpy as np

from ragbag.batch.tensors import to_numpy
from ragbag.errors import BadValueError
from ragbag.images import jpeg, png, ppm
from ragbag.images.codecs import Header, check_size, header_of
from ragbag.images.decode import decode_images
from ragbag.images.orientation import UPRIGHT, upright_pixels
from ragbag.images.pillow import MODES, ORIENTATION, library, orientation_of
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
    """Files are kept as they are, and pixels exactly, unless the field asks for something else."""
    if isinstance(value, bytes):
        if field.rewrites_files:
            return _rewritten(field, value)
        header_of(value)
        return value
    if field.format == "jpeg" and field.is_mask:
        raise BadValueError("JPEG would change a mask's class numbers. Declare format='png'.")
    turn = orientation_of(value) if field.rewrites_files and is_picture(value) else UPRIGHT
    if _keeps_its_palette(field, value):
        check_size(value.height, value.width)
        return _saved(value, "png", field.quality, turn)
    pixels = _checked_pixels(field, value)
    if field.rewrites_files:
        pixels = _shrunk_pixels(field, pixels, pixels.shape[:2])
    return _file_of(field, pixels, field.format or "png", turn)


def _keeps_its_palette(field: Image, value: Any) -> bool:
    """Whether it is a PIL image that can be saved with both its colours and their numbers."""
    return (
        is_picture(value)
        and value.mode in ("P", "1")
        and field.format in (None, "png")
        and _shrunk_size(field, value.size) == value.size
        and (field.is_mask or field.channels >= field_of_picture(value).channels)
    )


def _rewritten(field: Image, file: bytes) -> bytes:
    """A file that is already as the field wants it is kept, so no JPEG is compressed twice."""
    header = header_of(file, orient=True)
    own_format = _format_of(file, header)
    if _shrunk_size(field, header.size) == header.size and field.format in (None, own_format):
        return file
    stays_jpeg = own_format == "jpeg" and field.is_plain and not field.nearest
    pixels = _shrunk_pixels(field, file, header.size)
    format = field.format or ("jpeg" if stays_jpeg else "png")
    return _file_of(field, pixels, format, header.orientation)


def _format_of(file: bytes, header: Header) -> str | None:
    if header.pixels is not None:
        return "raw"
    return "jpeg" if file.startswith(jpeg.MAGIC) else "png" if file.startswith(png.MAGIC) else None


def _shrunk_size(field: Image, size: tuple[int, int]) -> tuple[int, int]:
    if field.max_side is None or max(size) <= field.max_side:
        return size
    first, second = (max(1, round(side * field.max_side / max(size))) for side in size)
    return first, second


def _shrunk_pixels(field: Image, image: bytes | Array, size: tuple[int, int]) -> Array:
    """The whole picture as it is stored, resized as reading would resize it."""
    nearest = field.nearest or field.dtype == np.int32
    whole = Image(
        _shrunk_size(field, size), nearest=nearest, channels=field.channels, dtype=field.dtype
    )
    pixels: Array = decode_images(whole, [image], np.empty((1, 0)))[0]
    return pixels


def _file_of(field: Image, pixels: Array, format: str, turn: int) -> bytes:
    """The pixels are turned upright if the field reads them so. Otherwise the file notes `turn`."""
    if field.orient and turn != UPRIGHT:
        pixels, turn = upright_pixels(pixels, turn), UPRIGHT
    if format == "raw":
        return ppm.encode(pixels, turn)
    if format == "jpeg" and max(pixels.shape[:2]) > MAX_JPEG_SIDE:
        raise BadValueError(f"a JPEG's sides are at most {MAX_JPEG_SIDE}. Declare format='png'.")
    if field.dtype == np.int32:  # PNG has no 32-bit integers, and a TIFF is always read upright
        picture = library("PIL.Image").fromarray(upright_pixels(pixels, turn)[..., 0])
        picture.save(file := io.BytesIO(), "tiff", compression="tiff_adobe_deflate")
        return file.getvalue()
    if field.dtype == np.float32:
        pixels = np.ascontiguousarray(pixels).view(np.uint8)
    picture = library("PIL.Image").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return _saved(picture, format, field.quality, turn)


def _saved(picture: Any, format: str, quality: int, turn: int) -> bytes:
    file, notes = io.BytesIO(), {}
    if turn != UPRIGHT:
        notes["exif"] = library("PIL.Image").Exif()
        notes["exif"][ORIENTATION] = turn
    picture.save(file, format, quality=quality, compress_level=PNG_EFFORT, **notes)
    return file.getvalue()


def _checked_pixels(field: Image, value: Any) -> Array:
    if is_picture(value) and field.is_mask and value.mode in ("P", "1"):
        value = np.asarray(value)  # its numbers, and not the colours that they are shown in
    elif is_picture(value):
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
    return convert(pixels, field.dtype)
