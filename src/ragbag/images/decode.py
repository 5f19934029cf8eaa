"""A column of encoded images as one array, or as a Ragged if each keeps its own size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError, for_each_row
from ragbag.images import codecs, jpeg, orientation
from ragbag.images.codecs import Header
from ragbag.images.crops import choose_crops, choose_flips
from ragbag.images.jobs import fill_together
from ragbag.images.orientation import UPRIGHT
from ragbag.images.pillow import damaged, library
from ragbag.schema import Image
from ragbag.schema.dtypes import UINT8, Array, Int64Array

Stored: TypeAlias = bytes | memoryview | Array
"""An image file, or bare pixels."""


def decode_images(field: Image, images: Sequence[Stored], draws: Array) -> Any:
    """`draws` has a row for each image."""
    headers, sizes = measure_images(field, images)
    column = _empty_column(field, sizes)
    boxes, flips = choose_crops(field, sizes, draws), choose_flips(field, draws)
    left_over: Sequence[int] = range(len(images))
    if field.dtype == UINT8 and not field.nearest:
        target = column if field.size else column.values
        left_over = fill_together(target, field.channels, headers, boxes, flips, field.size)
    for row in left_over:
        try:
            pixels = _upright_pixels(field, images[row], headers[row])
        except BadValueError as error:
            error.row = row
            raise
        _resize_into(column[row], field, pixels, boxes[row], flips[row])
    return column


def measure_images(field: Image, images: Sequence[Stored]) -> tuple[list[Header], Int64Array]:
    """Each image's header, and its height and width once it is upright."""
    headers = for_each_row(lambda image: _header_of(field, image), images)
    sizes = [orientation.upright_size(each.size, each.orientation) for each in headers]
    return headers, np.array(sizes, np.int64).reshape(-1, 2)


def _header_of(field: Image, image: Stored) -> Header:
    if not isinstance(image, np.ndarray):
        return codecs.header_of(image, orient=bool(field.orient))
    codecs.check_size(*image.shape[:2])
    return Header(image.shape[:2], pixels=np.ascontiguousarray(image))


def _empty_column(field: Image, sizes: Int64Array) -> Any:
    if field.size:
        return buffers.empty((len(sizes), *field.size, field.channels), field.dtype)
    shapes = np.column_stack([sizes, np.full(len(sizes), field.channels)])
    offsets = offsets_of(shapes.prod(1))
    values = buffers.empty((int(offsets[-1]),), field.dtype)
    return Ragged.unchecked(values, offsets, shapes, (None, None, field.channels))


def _upright_pixels(field: Image, image: Stored, header: Header) -> Array:
    """Decode the whole of any image."""
    size, turn, usual_jpeg, pixels = header
    if pixels is not None:
        # Pillow makes grey of a file's colours, so that every format rounds them alike.
        loses_colour = not isinstance(image, np.ndarray) and pixels.shape[2] > field.channels
        pixels = None if loses_colour else codecs.fitted(pixels, field)
    elif usual_jpeg is not None and field.dtype == UINT8 and not field.is_mask:
        pixels = jpeg.decode(bytes(image), size, field.channels)
    if pixels is None:
        pixels = codecs.decode(bytes(image), field)
        if pixels.shape[:2] != size:
            raise damaged("its headers disagree about its size")
    return pixels if turn == UPRIGHT else orientation.upright_pixels(pixels, turn)


def _resize_into(out: Array, field: Image, pixels: Array, box: Int64Array, flip: bool) -> None:
    (top, left, height, width), (rows, columns, _) = box.tolist(), out.shape
    part = pixels[top : top + height, left : left + width]
    if (height, width) == (rows, columns) and not (flip and field.dtype == UINT8):
        out[:, :: -1 if flip else 1] = part
    elif field.nearest:
        down = (top + (np.arange(rows) + 0.5) * height / rows).astype(np.intp)
        across = (left + (np.arange(columns) + 0.5) * width / columns).astype(np.intp)
        out[...] = pixels.take(down, 0).take(across[::-1] if flip else across, 1)
    elif field.dtype == UINT8:
        header = Header(pixels.shape[:2], pixels=np.ascontiguousarray(pixels))
        fill_together(out, field.channels, [header], box, np.array([flip]), (rows, columns))
    else:
        _resize_deep(out[:, ::-1] if flip else out, part)


def _resize_deep(out: Array, pixels: Array) -> None:
    """uint16 and float32, a channel at a time."""
    pillow = library("PIL.Image")
    for channel in range(out.shape[2]):
        plane = pillow.fromarray(pixels[..., channel].astype(np.float32))
        resized = np.asarray(plane.resize(out.shape[1::-1], pillow.Resampling.BILINEAR))
        out[..., channel] = resized if out.dtype.kind == "f" else np.rint(resized)
