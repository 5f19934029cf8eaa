"""A column of encoded images as one array, or as a Ragged if each keeps its own size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError
from ragbag.images import codecs
from ragbag.images.boxes import choose_boxes, choose_flips
from ragbag.images.kernels import crop_jpeg, resize
from ragbag.kernels.memory import address_of
from ragbag.schema import Image
from ragbag.schema.dtypes import UINT8, Array

Box: TypeAlias = Sequence[float]
"""Top, left, height and width."""

JPEG_REDUCTIONS = (8, 4, 2)
"""The others that libjpeg offers, such as 8/6, are slower than decoding at full size."""

JPEG_BLOCK = 8
WORTH_CUTTING_AREA = 0.8
WORTH_CUTTING_BYTES = 8 * 2**10


def decode_images(field: Image, images: Sequence[bytes | Array], chances: Array) -> Any:
    """An image is a file's bytes or bare uint8 pixels. `chances` has a row for each."""
    channels, row = field.channels, 0
    try:
        sizes = np.empty((len(images), 2), np.int64)
        for row, image in enumerate(images):
            sizes[row] = codecs.measure(image) if isinstance(image, bytes) else _size_of(image)
        column: Any
        if field.size:
            column = buffers.empty((len(images), *field.size, channels), field.dtype)
        else:
            shapes = np.column_stack([sizes, np.full(len(sizes), channels)])
            offsets = offsets_of(shapes.prod(1))
            values = buffers.empty((int(offsets[-1]),), field.dtype)
            column = Ragged.unchecked(values, offsets, shapes, (None, None, channels))
        boxes, flips = choose_boxes(field, sizes, chances).tolist(), choose_flips(field, chances)
        decoder, places = _Decoder(field), zip(images, sizes.tolist(), column, strict=True)
        for row, (image, (height, width), out) in enumerate(places):
            decoder.fill(out, image, (height, width), boxes[row], flip=flips[row])
    except BadValueError as error:
        error.row = row
        raise
    return column


def _size_of(pixels: Array) -> tuple[int, ...]:
    codecs.check_size(*pixels.shape[:2])
    return pixels.shape[:2]


class _Decoder:
    """Decodes one image after another in the same working memory."""

    def __init__(self, field: Image) -> None:
        self._field = field
        self._is_uint8 = field.dtype == UINT8
        self._rooms: dict[str, Array] = {}

    def fill(self, out: Array, image: Any, size: tuple[int, int], box: Box, *, flip: bool) -> None:
        field, pixels = self._field, None
        if not isinstance(image, bytes):
            pixels = codecs.with_channels(image, field.channels)
            pixels = pixels if self._is_uint8 else pixels * np.uint16(257)
        elif self._is_uint8 and image.startswith(codecs.JPEG_MAGIC):
            if flip or not size == out.shape[:2] == (box[2], box[3]):
                pixels, box = self._decode_part(image, size, box, out.shape)
            elif codecs.decode_jpeg(image, field.channels, out.reshape(-1)) is not None:
                return
        if pixels is None:
            pixels = codecs.decode_classes(image) if field.is_mask else None
            if pixels is None:
                pixels = codecs.decode_any(image, field.channels, field.dtype)
            if pixels.shape[:2] != size:
                raise BadValueError("the image's headers disagree about its size.")
        self._resample(out, pixels, box, flip=flip)

    def _decode_part(
        self, jpeg: bytes, size: tuple[int, int], box: Box, wanted: tuple[int, ...]
    ) -> tuple[Array | None, Box]:
        """As few pixels as give `box` at the size `wanted`, and where the box lies in them."""
        data: Any = jpeg
        (top, left, height, width), channels = box, self._field.channels
        is_small_part = height * width < WORTH_CUTTING_AREA * size[0] * size[1]
        if is_small_part and len(jpeg) > WORTH_CUTTING_BYTES:
            room = self._room("jpeg", crop_jpeg.room_for(len(jpeg)))
            start, stop, rows_above, columns_before, *cut_size = crop_jpeg.crop(
                address_of(np.frombuffer(jpeg, UINT8)), len(jpeg), address_of(room), *map(int, box)
            )
            if stop:
                data, size = room[start:stop], (cut_size[0], cut_size[1])
                top, left = top - rows_above, left - columns_before

        factor, spare = 1, min(height / wanted[0], width / wanted[1])
        if not self._field.nearest and min(size) >= JPEG_BLOCK:
            factor = next((each for each in JPEG_REDUCTIONS if each <= spare), 1)
        reduced = -(-size[0] // factor), -(-size[1] // factor)
        room = self._room("pixels", reduced[0] * reduced[1] * channels + resize.VECTOR)
        options = {"min_height": reduced[0], "min_width": reduced[1]} if factor > 1 else {}
        # Shrinking blends neighbours anyway, so subsampled colour need not be smoothed first.
        pixels = codecs.decode_jpeg(data, channels, room, fastupsample=spare > 1, **options)
        if pixels is None:
            return None, box
        return pixels, (top / factor, left / factor, height / factor, width / factor)

    def _resample(self, out: Array, pixels: Array, box: Box, *, flip: bool) -> None:
        top, left, height, width = box
        rows, columns, _ = out.shape
        is_copy = (height, width) == (rows, columns) and top % 1 == left % 1 == 0
        if is_copy and not flip:
            out[...] = pixels[int(top) : int(top) + rows, int(left) : int(left) + columns]
        elif self._field.nearest or (is_copy and not self._is_uint8):
            down = (top + (np.arange(rows) + 0.5) * height / rows).astype(np.intp)
            across = (left + (np.arange(columns) + 0.5) * width / columns).astype(np.intp)
            out[...] = pixels.take(down, 0).take(across[::-1] if flip else across, 1)
        elif self._is_uint8:
            self._resize(out, pixels, box, flip=flip)
        else:
            part = pixels[int(top) : int(top + height), int(left) : int(left + width)]
            _resize_deep(out[:, ::-1] if flip else out, part)

    def _resize(self, out: Array, pixels: Array, box: Box, *, flip: bool) -> None:
        padded = self._room("pixels", pixels.size + resize.VECTOR)
        if address_of(pixels) != address_of(padded):
            padded[: pixels.size].reshape(pixels.shape)[...] = pixels
        (height, width, channels), (rows, columns, _) = pixels.shape, out.shape
        room = self._room("weights", resize.room_for(height, width, rows, columns))
        source = address_of(padded), height, width, channels
        part = float(box[0]), float(box[1]), float(box[2]), float(box[3])
        resize.resize(*source, *part, address_of(out), rows, columns, flip, address_of(room))

    def _room(self, purpose: str, size: int) -> Array:
        if len(self._rooms.get(purpose, ())) < size:
            self._rooms[purpose] = buffers.empty((1 << size.bit_length(),), UINT8)
        return self._rooms[purpose]


def _resize_deep(out: Array, pixels: Array) -> None:
    """uint16 and float32, a channel at a time."""
    pillow = codecs.library("PIL.Image")
    for channel in range(out.shape[2]):
        plane = pillow.fromarray(pixels[..., channel].astype(np.float32))
        resized = np.asarray(plane.resize(out.shape[1::-1], pillow.Resampling.BILINEAR))
        out[..., channel] = resized if out.dtype.kind == "f" else np.rint(resized)
