"""A column of encoded images as one array, or as a Ragged if each keeps its own size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.objects import Views
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError
from ragbag.images import codecs, jpeg, orientation
from ragbag.images.codecs import Header
from ragbag.images.crops import choose_crops, choose_flips
from ragbag.images.jobs import fill_together, source_of
from ragbag.images.kernels import frame
from ragbag.images.orientation import UPRIGHT
from ragbag.images.pillow import damaged, library
from ragbag.kernels.memory import address_of
from ragbag.schema import Image
from ragbag.schema.dtypes import UINT8, Array, Int64Array

Stored: TypeAlias = bytes | memoryview | Array
"""An image file, or bare pixels."""


def decode_images(field: Image, images: Sequence[Stored], draws: Array) -> Any:
    """`draws` has a row for each image."""
    headers = Headers(field, images)
    column = _empty_column(field, headers.sizes)
    boxes, flips = choose_crops(field, headers.sizes, draws), choose_flips(field, draws)
    left_over: Sequence[int] = range(len(images))
    if field.dtype == UINT8 and not field.nearest:
        target = column if field.size else column.values
        left_over = fill_together(target, field.channels, headers.sources, boxes, flips, field.size)
    for row in left_over:
        try:
            pixels = _upright_pixels(field, images[row], headers.of_row(row))
        except BadValueError as error:
            error.row = row
            raise
        _resize_into(column[row], field, pixels, boxes[row], flips[row])
    return column


class Headers:
    """The headers of a column of images. One kernel reads those of all the usual JPEGs.

    `sources` has a `frame.SOURCE` for each image, whose memory this object keeps alive.
    """

    def __init__(self, field: Image, images: Sequence[Stored]) -> None:
        self._field, self._images = field, images
        self._read_alone: dict[int, Header] = {}
        self.sources = np.empty(len(images), frame.SOURCE)
        self.sizes: Int64Array = np.empty((len(images), 2), np.int64)
        """Each image's height and width, once it is upright."""

        if isinstance(images, Views):
            spans = images.spans
        else:
            files = (b"" if isinstance(each, np.ndarray) else each for each in images)
            self._files = [np.frombuffer(file, UINT8) for file in files]
            spans = np.array([(address_of(file), len(file)) for file in self._files], np.int64)
        tables = address_of(self.sources), address_of(self.sizes), address_of(spans)
        frame.describe_jpegs(*tables, len(images), bool(field.orient))
        for row, source in enumerate(self.sources["source"].tolist()):
            if not source:
                header = self.of_row(row)
                self.sources[row] = source_of(header, field.channels)
                self.sizes[row] = orientation.upright_size(header.size, header.orientation)

    def of_row(self, row: int) -> Header:
        if row not in self._read_alone:
            try:
                self._read_alone[row] = _header_of(self._field, self._images[row])
            except BadValueError as error:
                error.row = row
                raise
        return self._read_alone[row]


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
        source = np.array([source_of(header, field.channels)], frame.SOURCE)
        fill_together(out, field.channels, source, box, np.array([flip]), (rows, columns))
    else:
        _resize_deep(out[:, ::-1] if flip else out, part)


def _resize_deep(out: Array, pixels: Array) -> None:
    """uint16 and float32, a channel at a time."""
    pillow = library("PIL.Image")
    for channel in range(out.shape[2]):
        plane = pillow.fromarray(pixels[..., channel].astype(np.float32))
        resized = np.asarray(plane.resize(out.shape[1::-1], pillow.Resampling.BILINEAR))
        out[..., channel] = resized if out.dtype.kind == "f" else np.rint(resized)
