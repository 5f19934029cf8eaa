"""A column of encoded images as one array, or as a Ragged if each keeps its own size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError, for_each_row
from ragbag.images import codecs, jpeg, orientation
from ragbag.images.codecs import Header
from ragbag.images.crops import choose_crops, choose_flips
from ragbag.images.jobs import Jobs
from ragbag.images.orientation import UPRIGHT, Box
from ragbag.images.pillow import damaged, library
from ragbag.schema import Image
from ragbag.schema.dtypes import UINT8, Array, Int64Array

Stored: TypeAlias = bytes | memoryview | Array
"""An image file, or bare pixels."""


class _Picture(NamedTuple):
    """What is to be made: the part `box` of the upright image, resized into `out`."""

    image: Any
    header: Header
    box: Box
    flip: bool
    out: Array


def decode_images(field: Image, images: Sequence[Stored], draws: Array) -> Any:
    """`draws` has a row for each image."""
    headers, sizes = measure_images(field, images)
    column = _empty_column(field, sizes)
    crops, flips = choose_crops(field, sizes, draws).tolist(), choose_flips(field, draws)
    pictures = list(map(_Picture, images, headers, crops, flips, column))
    for row in _fill_together(field, pictures):
        try:
            _fill_alone(field, pictures[row])
        except BadValueError as error:
            error.row = row
            raise
    return column


def measure_images(field: Image, images: Sequence[Stored]) -> tuple[list[Header], Int64Array]:
    """Each image's header, and its height and width once it is upright."""
    headers = for_each_row(lambda image: _header_of(field, image), images)
    sizes = [orientation.upright_size(header.size, header.orientation) for header in headers]
    return headers, np.array(sizes, np.int64).reshape(-1, 2)


def _header_of(field: Image, image: Stored) -> Header:
    if isinstance(image, bytes | memoryview):
        return codecs.header_of(image, orient=bool(field.orient))
    codecs.check_size(*image.shape[:2])
    return Header(image.shape[:2], pixels=image)


def _empty_column(field: Image, sizes: Int64Array) -> Any:
    if field.size:
        return buffers.empty((len(sizes), *field.size, field.channels), field.dtype)
    shapes = np.column_stack([sizes, np.full(len(sizes), field.channels)])
    offsets = offsets_of(shapes.prod(1))
    values = buffers.empty((int(offsets[-1]),), field.dtype)
    return Ragged.unchecked(values, offsets, shapes, (None, None, field.channels))


def _fill_together(field: Image, pictures: list[_Picture]) -> list[int]:
    """Make the usual JPEGs and the raw pictures in one call. Gives the rows that are left to do."""
    if field.dtype != UINT8 or field.nearest:
        return list(range(len(pictures)))
    jobs, rows, left = Jobs(field.channels), [], []
    turned: dict[int, Array] = {}
    for row, (image, (size, turn, is_usual_jpeg, pixels), box, flip, out) in enumerate(pictures):
        is_raw = pixels is not None and pixels.shape[2] == field.channels and pixels.dtype == UINT8
        if not (is_raw or (is_usual_jpeg and jpeg.can_decode_in_kernel(field.channels))):
            left.append(row)
            continue
        if turn != UPRIGHT:  # it is resized as it is stored, and turned once it is small
            shape = (*orientation.upright_size(out.shape[:2], turn), field.channels)
            out = turned[row] = np.empty(shape, UINT8)
            box, flip = orientation.stored_box(box, size, turn), False
        if pixels is None:
            jobs.add_jpeg(out, image, size, box, flip)
        else:
            jobs.add_pixels(out, pixels, box, flip)
        rows.append(row)
    left += [rows[number] for number in jobs.run()]
    for row, stored in turned.items():
        _, header, _, flip, out = pictures[row]
        out[:, :: -1 if flip else 1] = orientation.upright_pixels(stored, header.orientation)
    return sorted(left)


def _fill_alone(field: Image, picture: _Picture) -> None:
    """Decode the whole of any image, and then resize its box."""
    image, (size, turn, is_usual_jpeg, pixels), box, flip, out = picture
    if pixels is not None:
        # Pillow makes grey of a file's colours, so that every format rounds them alike.
        loses_colour = not isinstance(image, np.ndarray) and pixels.shape[2] > field.channels
        pixels = None if loses_colour else codecs.fitted(pixels, field)
    elif is_usual_jpeg and field.dtype == UINT8 and not field.is_mask:
        pixels = jpeg.decode(bytes(image), size, field.channels)
    if pixels is None:
        pixels = codecs.decode(bytes(image), field)
        if pixels.shape[:2] != size:
            raise damaged("its headers disagree about its size")
    if turn != UPRIGHT:
        pixels = orientation.upright_pixels(pixels, turn)

    (top, left, height, width), (rows, columns, _) = box, out.shape
    part = pixels[top : top + height, left : left + width]
    if (height, width) == (rows, columns) and not (flip and field.dtype == UINT8):
        out[:, :: -1 if flip else 1] = part
    elif field.nearest:
        down = (top + (np.arange(rows) + 0.5) * height / rows).astype(np.intp)
        across = (left + (np.arange(columns) + 0.5) * width / columns).astype(np.intp)
        out[...] = pixels.take(down, 0).take(across[::-1] if flip else across, 1)
    elif field.dtype == UINT8:
        jobs = Jobs(field.channels)
        jobs.add_pixels(out, pixels, box, flip)
        jobs.run()
    else:
        _resize_deep(out[:, ::-1] if flip else out, part)


def _resize_deep(out: Array, pixels: Array) -> None:
    """uint16 and float32, a channel at a time."""
    pillow = library("PIL.Image")
    for channel in range(out.shape[2]):
        plane = pillow.fromarray(pixels[..., channel].astype(np.float32))
        resized = np.asarray(plane.resize(out.shape[1::-1], pillow.Resampling.BILINEAR))
        out[..., channel] = resized if out.dtype.kind == "f" else np.rint(resized)
