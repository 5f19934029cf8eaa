"""From an image file's bytes to its pixels: simplejpeg and ISA-L if usual, and else Pillow."""

from __future__ import annotations

import functools
import io
import struct
from typing import Any

import numpy as np
from isal import isal_zlib

from ragbag.errors import BadValueError, import_extra
from ragbag.images.kernels.unfilter import unfilter
from ragbag.kernels.memory import address_of
from ragbag.limits import MAX_IMAGE_PIXELS
from ragbag.schema.dtypes import Array, DType

JPEG_MAGIC, PNG_MAGIC = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
"""Pillow knows more, but hands some of those to other programs."""

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_PNG_HEADER = struct.Struct(">12x4sII")
_PNG_DEPTH = _PNG_HEADER.size
_PNG_PALETTE = b"\3"  # the colour type, which follows the depth
_PNG_CHUNK = struct.Struct(">I4s")
_PLAIN_PNGS = {1: b"\x08\0\0\0\0", 2: b"\x08\4\0\0\0", 3: b"\x08\2\0\0\0", 4: b"\x08\6\0\0\0"}
"""By channels, how the header ends for 8 bits, no palette and no interlacing."""
_LUMA = np.array([0.299, 0.587, 0.114])


@functools.cache
def library(name: str) -> Any:
    return import_extra(name, "images")


def measure(data: bytes) -> tuple[int, int]:
    """Height and width, from the header alone."""
    height = width = 0
    if data.startswith(JPEG_MAGIC):
        try:
            height, width, _, _ = library("simplejpeg").decode_jpeg_header(data)
        except (ValueError, KeyError):
            height = 0  # an unusual one, which Pillow may know
    elif data.startswith(PNG_MAGIC) and len(data) > _PNG_DEPTH:
        chunk, width, height = _PNG_HEADER.unpack_from(data)
        height *= chunk == b"IHDR"
    if not height * width:
        width, height = _open(data).size
    check_size(height, width)
    return height, width


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_IMAGE_PIXELS:
        raise BadValueError(
            f"the image has {height} x {width} pixels, but must have from 1 to {MAX_IMAGE_PIXELS}. "
            "Declare it as rb.Bytes() to have its bytes."
        )


def decode_jpeg(data: Any, channels: int, out: Array, **options: int) -> Any:
    """Decode into `out`, with simplejpeg's options. None if this file is left to Pillow."""
    jpeg = library("simplejpeg")
    try:
        if channels not in _COLORSPACES or jpeg.decode_jpeg_header(data)[2] in ("CMYK", "YCCK"):
            return None
        return jpeg.decode_jpeg(data, _COLORSPACES[channels], buffer=out, **options)
    except (ValueError, KeyError) as error:
        # Stray bytes between segments are common and harmless. Pillow would hide worse, as grey.
        if "Corrupt JPEG" in str(error) and "extraneous" not in str(error):
            raise _damaged(error) from None
        return None


def decode_any(data: bytes, channels: int, dtype: DType) -> Array:
    """`(height, width, channels)`, perhaps read-only."""
    if dtype == np.float32:  # each float's four bytes are the channels of one pixel
        if _open(data).mode != "RGBA":
            raise BadValueError("a float32 image must be a PNG of four channels. Declare uint8.")
        return decode_any(data, 4, np.dtype(np.uint8)).view(dtype)
    if data.startswith(PNG_MAGIC) and data[_PNG_DEPTH] == 16:
        pixels = with_channels(_decode_deep_png(data), channels)
        return pixels if dtype == np.uint16 else (pixels >> 8).astype(dtype)
    plain = _decode_plain_png(data, channels)
    pixels = _pixels(_open(data), MODES[channels]) if plain is None else plain
    return pixels if dtype == np.uint8 else pixels * np.uint16(257)


def decode_classes(data: bytes) -> Array | None:
    """The numbers in an image with a palette of colours. A grey palette holds the values itself."""
    if data.startswith(PNG_MAGIC) and data[_PNG_DEPTH + 1 : _PNG_DEPTH + 2] != _PNG_PALETTE:
        return None
    picture = _open(data)
    if picture.mode != "P":
        return None
    classes, palette = _pixels(picture, "P"), picture.getpalette()
    return None if palette[0::3] == palette[1::3] == palette[2::3] else classes


def with_channels(pixels: Array, channels: int) -> Array:
    """Add or drop colour and alpha."""
    found = pixels.shape[2]
    if found == channels:
        return pixels
    colour = pixels[..., : 3 if found > 2 else 1]
    if found > 2 >= channels:
        colour = np.rint(colour @ _LUMA)[..., None]
    result = np.full((*pixels.shape[:2], channels), np.iinfo(pixels.dtype).max, pixels.dtype)
    result[..., : 3 if channels > 2 else 1] = colour
    if found % 2 == channels % 2 == 0:
        result[..., -1] = pixels[..., -1]
    return result


def _decode_plain_png(data: bytes, channels: int) -> Array | None:
    """Pillow holds the GIL for most of a small file's time. None leaves anything odd to it."""
    if not (data.startswith(PNG_MAGIC) and data.startswith(_PLAIN_PNGS[channels], _PNG_DEPTH)):
        return None
    (first, width, height), start, parts = _PNG_HEADER.unpack_from(data), len(PNG_MAGIC), []
    while start + _PNG_CHUNK.size <= len(data) and first == b"IHDR":
        size, kind = _PNG_CHUNK.unpack_from(data, start)
        start += _PNG_CHUNK.size
        if kind == b"IDAT":
            parts.append(data[start : start + size])
        start += size + 4  # the pixels have zlib's own checksum
    inflater, expected = isal_zlib.decompressobj(), height * (1 + width * channels)
    try:
        rows = np.frombuffer(inflater.decompress(b"".join(parts), expected + 1), np.uint8)
    except (isal_zlib.error, OverflowError):  # type: ignore[misc]
        return None
    if len(rows) != expected or not inflater.eof:
        return None
    pixels = np.empty((height, width, channels), np.uint8)
    is_sound = unfilter(address_of(pixels), address_of(rows), height, width * channels, channels)
    return pixels if is_sound else None


def _decode_deep_png(data: bytes) -> Array:
    """Pillow keeps 16 bits only for grey. For the rest, it can be told which bytes to keep."""

    def unpacked(layout: str) -> Array:
        picture = _open(data)
        picture.tile = [tile._replace(args=layout) for tile in picture.tile]
        return _pixels(picture, picture.mode)

    layout = "".join(tile.args for tile in _open(data).tile)
    if layout == "LA;16B":
        return unpacked("RGBA").view(">u2").astype(np.uint16)
    high = unpacked(layout).astype(np.uint16)
    return high << 8 | unpacked(layout.replace(";16B", ";16L")) if "RGB" in layout else high


def _open(data: bytes) -> Any:
    pillow = library("PIL.Image")
    try:
        return pillow.open(io.BytesIO(data), formats=_formats())
    except pillow.UnidentifiedImageError:
        raise BadValueError(
            f"expected a JPEG or PNG, but found {len(data)} bytes that begin {data[:8]!r}. "
            "Declare it as rb.Bytes(), or as rb.Tensor(dtype, shape) if it holds bare pixels."
        ) from None
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        raise _damaged(error) from None


@functools.cache
def _formats() -> tuple[str, ...]:
    pillow = library("PIL.Image")
    pillow.init()
    return tuple(name for name in FORMATS if name in pillow.OPEN)


def _pixels(picture: Any, mode: str) -> Array:
    try:
        picture.load()
        if picture.mode == "P" and mode != "P" and "transparency" in picture.info:
            picture = picture.convert("RGBA")  # or Pillow warns of dropping the alpha
        pixels = np.asarray(picture if picture.mode == mode else picture.convert(mode))
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise _damaged(error) from None
    return np.atleast_3d(pixels)


def _damaged(error: Exception) -> BadValueError:
    return BadValueError(
        f"the image cannot be decoded ({error}). Leave this record out with ds.select(), or "
        "declare the field as rb.Bytes()."
    )
