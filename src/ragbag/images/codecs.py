"""From an image file's bytes to its size, and to its pixels in a field's channels and dtype."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ragbag.errors import BadValueError, UndecodableError
from ragbag.images import jpeg, pillow, png, ppm
from ragbag.images.kernels import frame
from ragbag.images.orientation import UPRIGHT
from ragbag.kernels.memory import address_of
from ragbag.limits import MAX_IMAGE_PIXELS
from ragbag.schema import Image
from ragbag.schema.dtypes import UINT8, Array, convert

EIGHT_TO_SIXTEEN_BITS = np.uint16(257)
_LUMA = np.array([0.299, 0.587, 0.114])


class Header(NamedTuple):
    size: tuple[int, int]
    """Height and width, as stored."""

    orientation: int = UPRIGHT
    """EXIF's number for how the stored pixels are turned upright."""

    usual_jpeg: Array | None = None
    """The file's bytes, if `frame.usual_frame` accepts it."""

    pixels: Array | None = None
    """Those of a raw picture, which need no decoding."""


def is_image(data: bytes) -> bool:
    """Whether it begins as a JPEG or a PNG."""
    return data.startswith((jpeg.MAGIC, png.MAGIC))


def header_of(data: bytes | memoryview, *, orient: bool = False) -> Header:
    """The orientation is looked for only with `orient`."""
    if raw := ppm.view_of(data):
        pixels, orientation = raw
        check_size(*pixels.shape[:2])
        return Header(pixels.shape[:2], orientation if orient else UPRIGHT, None, pixels)
    file = np.frombuffer(data, UINT8)
    height, width, orientation = frame.usual_frame(address_of(file), len(file))
    is_usual_jpeg = height > 0
    if not is_usual_jpeg:
        if found := png.header_of(data := bytes(data)):
            height, width = found.height, found.width
            orientation = frame.UNKNOWN if orient and png.has_notes(data) else UPRIGHT
        else:
            (width, height), orientation = pillow.open_picture(data).size, frame.UNKNOWN
    check_size(height, width)
    if not orient:
        orientation = UPRIGHT
    elif orientation == frame.UNKNOWN:
        orientation = pillow.orientation_of(pillow.open_picture(bytes(data)))
    return Header((height, width), orientation, file if is_usual_jpeg else None)


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_IMAGE_PIXELS:
        raise UndecodableError(
            f"the image has {height} x {width} pixels, but must have from 1 to {MAX_IMAGE_PIXELS}. "
            "Declare it as rb.Bytes() to have its bytes."
        )


def decode(data: bytes, field: Image) -> Array:
    """The whole image as it is stored, `(height, width, channels)` and perhaps read-only."""
    if header := png.header_of(data):
        return _decode_png(data, header, field)
    picture = pillow.open_picture(data)
    needs_every_bit = field.nearest or field.dtype != np.uint8
    is_deep = pillow.has_wide_samples(picture) or (needs_every_bit and pillow.drops_bits(picture))
    if field.holds_numbers or is_deep:
        return fitted(pillow.samples_of(picture), field)
    return fitted(pillow.pixels_of(picture, pillow.MODES[field.channels]), field)


def _decode_png(data: bytes, header: png.PngHeader, field: Image) -> Array:
    is_palette, has_alpha = header.colour_type == png.PALETTE, field.channels % 2 == 0
    clear = png.transparent_colour(data, header) if has_alpha else None
    needs_samples = field.holds_numbers or header.depth == 16 or clear is not None
    is_plain = not is_palette and png.CHANNELS[header.colour_type] == field.channels
    samples = png.samples_of(data, header) if needs_samples or is_plain else None
    if samples is None:  # Pillow forgives more, such as surplus pixels
        picture = pillow.open_picture(data)
        if not needs_samples:
            return fitted(pillow.pixels_of(picture, pillow.MODES[field.channels]), field)
        if header.depth != 8:
            raise pillow.damaged("its compressed pixels are damaged or cut short")
        samples = pillow.samples_of(picture)

    if field.dtype == np.float32 and (header.colour_type, header.depth) == (png.RGBA, 8):
        return samples.view(np.float32)  # each float's four bytes are the channels of one pixel
    if clear is not None:
        is_opaque = (samples != clear).any(2, keepdims=True)
        samples = np.dstack([samples, is_opaque * samples.dtype.type(2**header.depth - 1)])
    if header.depth < 8 and not field.holds_numbers:
        samples *= 255 // (2**header.depth - 1)
    return fitted(samples, field)


def fitted(pixels: Array, field: Image) -> Array:
    """The pixels in the field's channels and dtype. Only brightness is ever rescaled."""
    if field.holds_numbers and pixels.shape[2] > 1:
        if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
            raise BadValueError(
                f"the image has colours, but {field} reads one number for each pixel. Declare "
                "rb.Image(nearest=True), and turn the colours into numbers in ds.map()."
            )
        pixels = pixels[..., :1]
    is_brightness = not (field.nearest or field.holds_numbers)
    if is_brightness and pixels.dtype == np.uint8 and field.dtype == np.uint16:
        return with_channels(pixels, field.channels) * EIGHT_TO_SIXTEEN_BITS
    if is_brightness and pixels.dtype == np.uint16 and field.dtype == np.uint8:
        if 0 < pixels[..., : 3 if pixels.shape[2] > 2 else 1].max() <= 255:
            raise BadValueError(
                "the image has 16 bits but no value above 255, so it would be all black as uint8. "
                "Declare dtype='uint16' or, for class numbers, rb.Image(channels=1, nearest=True)."
            )
        return (with_channels(pixels, field.channels) >> 8).astype(np.uint8)
    try:
        return with_channels(convert(pixels, field.dtype), field.channels)
    except BadValueError as error:
        wide = "channels=1, dtype=" + ("'float32'" if pixels.dtype.kind == "f" else "'int32'")
        options = "dtype='uint16'" if pixels.dtype == np.uint16 else wide
        raise BadValueError(
            f"the image holds the number {pixels.flat[error.row]}, which does not fit "
            f"{field.dtype}. Declare rb.Image with {options}."
        ) from None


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
