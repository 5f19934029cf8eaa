"""A JPEG's size and orientation, from the segments before its coded data."""

from __future__ import annotations

from ragbag.images.kernels.markers import (
    DCT_FRAMES,
    EXIF_OR_XMP,
    MARKER,
    START_OF_IMAGE,
    START_OF_SCAN,
    TABLES_AND_NOTES,
    load_be16,
    segment_at,
)
from ragbag.images.orientation import ORIENTATIONS, TRANSPOSES, UPRIGHT
from ragbag.kernels.jit import gil_kernel, helper, inline, kernel
from ragbag.kernels.memory import load_u8, load_u16, load_u32, set_word, struct, word_at
from ragbag.limits import MAX_IMAGE_PIXELS

SOURCE_MEMBERS = (
    "source",  # the address of a JPEG with a usual frame, or of pixels, or 0
    "jpeg_bytes",  # 0 for pixels
    "source_rows",
    "source_columns",
    "orientation",
)
SOURCE, source_at = struct(*SOURCE_MEMBERS)
SOURCE_BYTES = SOURCE.itemsize

UNKNOWN = 0
"""The orientation of a file whose notes are of a rarer kind, which Pillow must read."""

# EXIF is a prefix and then a TIFF, whose first directory has an entry for the orientation.
_EXIF, _PREFIX_BYTES = int.from_bytes(b"Exif", "little"), 6
_BIG_ENDIAN, _TIFF_HEADER_BYTES, _ENTRY_BYTES = ord("M"), 8, 12
_ORIENTATION_TAG, _SHORT = 274, 3
_NO_ENTRY = -1


@kernel
def describe_jpegs(sources: int, sizes: int, spans: int, count: int, orient: bool) -> None:
    """Fill in a SOURCE and an upright size for each file, which is an address and a size.

    The source is 0 for a file that is no usual JPEG, is too large, or has rare notes to be read.
    """
    for number in range(count):
        data, size = word_at(spans, 2 * number), word_at(spans, 2 * number + 1)
        height, width, orientation = _usual_frame(data, size)
        found = source_at(sources + number * SOURCE_BYTES)
        found.jpeg_bytes, found.source_rows, found.source_columns = size, height, width
        found.orientation = orientation if orient else UPRIGHT
        is_known = 0 < height * width <= MAX_IMAGE_PIXELS and found.orientation != UNKNOWN
        found.source = data if is_known else 0
        is_transposed = found.orientation in TRANSPOSES
        set_word(sizes, 2 * number, width if is_transposed else height)
        set_word(sizes, 2 * number + 1, height if is_transposed else width)


@gil_kernel
def usual_frame(data: int, size: int) -> tuple[int, int, int]:
    """`_usual_frame`, for Python."""
    return _usual_frame(data, size)


@helper
def _usual_frame(data: int, size: int) -> tuple[int, int, int]:
    """The height, width and orientation of an 8-bit grey or colour JPEG that is coded by DCT.

    Any other file gives zeros. Only for these is the size of libjpeg's output known: asked to
    reduce a lossless JPEG, it writes the full size. Stray bytes give zeros too, since libjpeg might
    find another frame among them.
    """
    if size < 2 or load_be16(data) != MARKER << 8 | START_OF_IMAGE:
        return 0, 0, 0
    height = width = notes = 0
    orientation = _NO_ENTRY
    kind, content, after = segment_at(data + 2, data + size)
    while kind != START_OF_SCAN:
        if kind in DCT_FRAMES and not height and after - content >= 6:
            bits, components = load_u8(content), load_u8(content + 5)
            height, width = load_be16(content + 1), load_be16(content + 3)
            if bits != 8 or components not in (1, 3) or not height * width:
                return 0, 0, 0
        elif kind not in TABLES_AND_NOTES:
            return 0, 0, 0
        if kind == EXIF_OR_XMP:
            if not notes:
                orientation = _exif_orientation(content, after)
            elif orientation == _NO_ENTRY:
                orientation = UNKNOWN
            notes += 1
        kind, content, after = segment_at(after, data + size)
    return height, width, UPRIGHT if orientation == _NO_ENTRY else orientation


@inline
def _exif_orientation(start: int, end: int) -> int:
    tiff = start + _PREFIX_BYTES
    if tiff + _TIFF_HEADER_BYTES > end or load_u32(start) != _EXIF:
        return UNKNOWN
    is_big = load_u8(tiff) == _BIG_ENDIAN
    first, second = _short(tiff + 4, is_big), _short(tiff + 6, is_big)
    directory = tiff + (first << 16 | second if is_big else second << 16 | first)
    if directory + 2 > end:
        return UNKNOWN
    for number in range(_short(directory, is_big)):
        entry = directory + 2 + number * _ENTRY_BYTES
        if entry + _ENTRY_BYTES > end:
            return UNKNOWN
        if _short(entry, is_big) == _ORIENTATION_TAG:
            kind, value = _short(entry + 2, is_big), _short(entry + 8, is_big)
            return value if kind == _SHORT and value in ORIENTATIONS else UNKNOWN
    return _NO_ENTRY


@inline
def _short(address: int, is_big_endian: bool) -> int:
    return load_be16(address) if is_big_endian else load_u16(address)
