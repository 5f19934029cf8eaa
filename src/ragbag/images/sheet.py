"""A contact sheet: the images of some records, side by side in one file."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.errors import BadValueError, SchemaError, UsageError, place
from ragbag.images import codecs, png
from ragbag.images.pillow import MODES, library
from ragbag.schema import Image
from ragbag.schema.dtypes import Array

CELL, CAPTION, GAP = 192, 28, 8
MAX_CELLS = 1024
FRAMES_SHOWN = 4
SMALLEST_SIDE = 5
"""An array with a shorter side is more likely a list of boxes or points."""


def contact_sheet(records: Sequence[Mapping[str, Any]], path: str | os.PathLike[str]) -> int:
    """Draw the records' images into the file `path`, and return how many were drawn.

    Arrays shaped like images and bytes that are a JPEG or PNG count, also inside lists. A long
    list or a video shows a few evenly spaced frames.
    """
    pillow, drawing = library("PIL.Image"), library("PIL.ImageDraw")
    cells = []
    for number, record in enumerate(records):
        for name, value in record.items():
            try:
                for label, pixels in _images_in(value, name):
                    cells.append((number, label, pixels.shape, _thumbnail(pixels)))
            except BadValueError as error:
                raise SchemaError(f"{place(record=number, field=name)}: {error}") from None
        if len(cells) > MAX_CELLS:
            raise UsageError(f"a sheet holds {MAX_CELLS} images. Ask for {number} records at most.")
    if not cells:
        raise UsageError(
            "these records hold no images. If a field has bare pixels, declare its shape, as in "
            "uint8[32,32,3]."
        )
    columns = math.ceil(math.sqrt(len(cells)))
    across, down = CELL + GAP, CELL + CAPTION + GAP
    size = GAP + columns * across, GAP + math.ceil(len(cells) / columns) * down
    sheet = pillow.new("RGB", size, "white")
    for cell, (number, label, shape, thumbnail) in enumerate(cells):
        left, top = GAP + cell % columns * across, GAP + cell // columns * down
        sheet.paste(thumbnail, (left, top + CELL - thumbnail.height), thumbnail)
        caption = pillow.new("RGB", (CELL, CAPTION), "white")
        text = f"{label!r}\nrecord {number}, {' x '.join(map(str, shape))}"
        drawing.Draw(caption).text((0, 1), text, "black", spacing=2)
        sheet.paste(caption, (left, top + CELL))
    try:
        sheet.save(Path(path).expanduser())
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{place(path)}: the sheet cannot be saved ({error}).") from None
    return len(cells)


def _images_in(value: Any, label: str) -> Iterator[tuple[str, Array]]:
    is_array = isinstance(value, np.ndarray)
    if isinstance(value, bytes) and codecs.is_image(value):
        codecs.header_of(value)
        header = png.header_of(value)
        dtype = "uint16" if header and header.depth == 16 else "uint8"
        yield label, codecs.decode(value, Image(dtype=dtype))
    elif is_array and _looks_like_image(value):
        yield label, value
    elif (isinstance(value, list) or (is_array and value.ndim > 3)) and len(value):
        for frame in np.unique(np.linspace(0, len(value) - 1, FRAMES_SHOWN, dtype=int)):
            yield from _images_in(value[frame], f"{label}[{frame}]")


def _looks_like_image(array: Array) -> bool:
    is_grey = array.ndim == 2 and array.dtype == np.uint8
    has_channels = array.ndim == 3 and array.shape[2] in MODES and array.dtype.kind in "uif"
    return (is_grey or has_channels) and min(array.shape[:2]) >= SMALLEST_SIDE


def _thumbnail(pixels: Array) -> Any:
    if pixels.dtype != np.uint8:  # depths and the like are stretched from black to white
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
    picture = library("PIL.Image").fromarray(codecs.with_channels(np.atleast_3d(pixels), 4))
    zoom = CELL / max(picture.size)
    return picture.resize([max(1, round(side * zoom)) for side in picture.size])
