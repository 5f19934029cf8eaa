"""Opening and decoding with Pillow, which reads whatever the quicker decoders leave to it."""

from __future__ import annotations

import functools
import io
import struct
from typing import Any

import numpy as np

from ragbag.errors import IS_LFS_POINTER, LFS_POINTER, BadValueError, UndecodableError, import_extra
from ragbag.images.kernels.markers import MARKER, START_OF_IMAGE
from ragbag.images.orientation import ORIENTATIONS, UPRIGHT
from ragbag.schema.dtypes import Array

FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000"),
    *("PPM", "QOI", "ICO", "PCX", "SGI", "TGA"),
)
"""Pillow knows more, but hands some of those to other programs. TGA is last, as it has no magic."""

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
"""Pillow's names for 8-bit pixels, by their number of channels."""

ORIENTATION, BITS_PER_SAMPLE, PHOTOMETRIC, SAMPLE_FORMAT = 274, 258, 262, 339
WHITE_IS_ZERO, UNSIGNED, SIGNED = 0, 1, 2

_DAMAGE = (
    *(OSError, ValueError, SyntaxError, EOFError, LookupError),
    *(TypeError, RuntimeError, ArithmeticError, struct.error),
)
"""What Pillow's readers raise for a damaged file."""


@functools.cache
def library(name: str) -> Any:
    return import_extra(name, "images")


def open_picture(data: bytes) -> Any:
    """A PIL image of which only the header has been read."""
    pillow = library("PIL.Image")
    try:
        return pillow.open(io.BytesIO(data), formats=_formats())
    except pillow.UnidentifiedImageError:
        if data.startswith(LFS_POINTER):
            raise BadValueError(f"it {IS_LFS_POINTER}") from None
        if data.startswith(bytes([MARKER, START_OF_IMAGE])):
            raise damaged("its header is damaged, or it is a JPEG of more than 8 bits") from None
        raise UndecodableError(
            f"expected a JPEG or PNG, or another image file, but found {len(data)} bytes that "
            f"begin {data[:8]!r}. Declare it as rb.Bytes(), or as rb.Tensor(dtype, shape) if it "
            "holds bare pixels."
        ) from None
    except (*_DAMAGE, pillow.DecompressionBombError) as error:
        raise damaged(error) from None


@functools.cache
def _formats() -> tuple[str, ...]:
    pillow = library("PIL.Image")
    pillow.init()
    return tuple(name for name in FORMATS if name in pillow.OPEN)


def orientation_of(picture: Any) -> int:
    """The EXIF orientation that remains to be applied. Pillow itself turns a TIFF."""
    if picture.format == "TIFF":
        return UPRIGHT
    try:
        orientation = picture.getexif().get(ORIENTATION)
    except _DAMAGE:  # viewers show a picture with unreadable notes as it is stored
        return UPRIGHT
    return int(orientation) if orientation in ORIENTATIONS else UPRIGHT


def pixels_of(picture: Any, mode: str) -> Array:
    """`(height, width, channels)`, perhaps read-only."""
    try:
        picture.load()
        if picture.mode == "P" and mode != "P" and "transparency" in picture.info:
            picture = picture.convert("RGBA")  # or Pillow warns of dropping the alpha
        pixels = np.asarray(picture if picture.mode == mode else picture.convert(mode))
    except (*_DAMAGE, library("PIL.Image").DecompressionBombError) as error:
        raise damaged(error) from None
    return np.atleast_3d(pixels)


def has_wide_samples(picture: Any) -> bool:
    """Whether its pixels are single numbers of more than 8 bits."""
    return bool(picture.mode[0] in "IF")


def drops_bits(picture: Any) -> bool:
    """Whether the file has more than 8 bits for each colour, of which Pillow keeps 8."""
    return (_stored_maximum(picture) or 0) > 255 and not has_wide_samples(picture)


def samples_of(picture: Any) -> Array:
    """The numbers that the file stores, without the scaling that Pillow does for display."""
    kind, mode, maximum = picture.format, picture.mode, _stored_maximum(picture)
    if maximum is None or drops_bits(picture):
        raise BadValueError(
            f"the numbers in this {kind} cannot be read exactly as they are stored. Save it as a "
            "PNG, or declare a plain rb.Image() for its colours."
        )
    if mode == "P" and kind == "GIF" and _has_grey_palette(picture):
        return pixels_of(picture, "L")  # GIF's writers renumber the values of a grey image
    if mode not in ("1", "P", "PA", *MODES.values()) and not has_wide_samples(picture):
        mode = "RGB"
    samples = pixels_of(picture, mode)
    if mode == "1":
        samples = samples.astype(np.uint8)
    elif mode == "L" or (kind == "PPM" and mode != "F"):
        shown_maximum = 65535 if has_wide_samples(picture) else 255
        if maximum != shown_maximum:
            samples = np.rint(samples * (maximum / shown_maximum))
        samples = samples.astype(np.min_scalar_type(shown_maximum), copy=False)
    if kind == "TIFF":
        return _as_in_tiff(samples, picture, maximum)
    return samples.astype(samples.dtype.newbyteorder("="), copy=False)


def _stored_maximum(picture: Any) -> int | None:
    """The largest number that a sample can hold. None if Pillow rescales by an unknown factor."""
    if picture.format == "TIFF":
        return int(2 ** max(picture.tag_v2.get(BITS_PER_SAMPLE, (1,))) - 1)
    if picture.format == "PPM" and picture.mode not in ("1", "F") and picture.tile[0][0] != "raw":
        return int(picture.tile[0][3][-1])  # the header's maximum is an argument of the decoder
    if picture.format in ("AVIF", "JPEG2000", "SGI") and not has_wide_samples(picture):
        return None
    return 65535 if has_wide_samples(picture) else 255


def _as_in_tiff(samples: Array, picture: Any, maximum: int) -> Array:
    """Pillow inverts grey if 0 means white, and gives 8 bits no sign and 32 bits always one."""
    sample_format = picture.tag_v2.get(SAMPLE_FORMAT, (UNSIGNED,))[0]
    samples = samples.astype(samples.dtype.newbyteorder("="), copy=False)
    is_inverted = picture.tag_v2.get(PHOTOMETRIC, WHITE_IS_ZERO) == WHITE_IS_ZERO
    if picture.mode in ("1", "L") and is_inverted:
        return maximum - samples
    if (picture.mode, sample_format) == ("L", SIGNED):
        return samples.view(np.int8)
    return samples.view(np.uint32) if (picture.mode, sample_format) == ("I", UNSIGNED) else samples


def _has_grey_palette(picture: Any) -> bool:
    pixels_of(picture, "P")  # loads the palette, and reports any damage
    palette = picture.getpalette() or []
    return palette[0::3] == palette[1::3] == palette[2::3]


def damaged(reason: object) -> BadValueError:
    return UndecodableError(
        f"the image cannot be decoded ({reason}). Leave such records out with "
        'on_corrupt="skip" (--skip-corrupt), or declare the field as rb.Bytes().'
    )
