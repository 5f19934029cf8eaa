"""A column of encoded images as one array, or as a Ragged if each keeps its own size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError, for_each_row
from ragbag.images import codecs, jpeg, orientation
from ragbag.images.codecs import Header
from ragbag.images.crops import choose_crops, choose_flips
from ragbag.images.kernels import crop_jpeg, resize
from ragbag.images.orientation import UPRIGHT, Box
from ragbag.images.pillow import damaged, library
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.schema import Image
from ragbag.schema.dtypes import UINT8, Array, Int64Array

WORTH_CUTTING_AREA = 0.8
WORTH_CUTTING_BYTES = 8 * 2**10


def decode_images(field: Image, images: Sequence[bytes | Array], draws: Array) -> Any:
    """An image is a file's bytes or bare uint8 pixels. `draws` has a row for each."""
    headers, sizes = measure_images(field, images)
    column = _empty_column(field, sizes)
    crops, flips = choose_crops(field, sizes, draws).tolist(), choose_flips(field, draws)
    decoder = _Decoder(field)
    for row, (image, header, out) in enumerate(zip(images, headers, column, strict=True)):
        try:
            decoder.fill(out, image, header, crops[row], flip=flips[row])
        except BadValueError as error:
            error.row = row
            raise
    return column


def measure_images(
    field: Image, images: Sequence[bytes | Array]
) -> tuple[list[Header], Int64Array]:
    """Each image's header, and its height and width once it is upright."""
    headers = for_each_row(lambda image: _header_of(field, image), images)
    sizes = [orientation.upright_size(header.size, header.orientation) for header in headers]
    return headers, np.array(sizes, np.int64).reshape(-1, 2)


def _header_of(field: Image, image: bytes | Array) -> Header:
    if isinstance(image, bytes):
        return codecs.header_of(image, orient=bool(field.orient))
    codecs.check_size(*image.shape[:2])
    return Header(image.shape[:2])


def _empty_column(field: Image, sizes: Int64Array) -> Any:
    if field.size:
        return buffers.empty((len(sizes), *field.size, field.channels), field.dtype)
    shapes = np.column_stack([sizes, np.full(len(sizes), field.channels)])
    offsets = offsets_of(shapes.prod(1))
    values = buffers.empty((int(offsets[-1]),), field.dtype)
    return Ragged.unchecked(values, offsets, shapes, (None, None, field.channels))


class _Decoder:
    """Decodes one image after another in the same working memory."""

    def __init__(self, field: Image) -> None:
        self._field = field
        self._is_uint8 = field.dtype == UINT8
        self._memory: dict[str, Array] = {}

    def fill(self, out: Array, image: Any, header: Header, box: Box, *, flip: bool) -> None:
        """Resize the part `box` of the upright image into `out`."""
        field, (size, turn, is_usual_jpeg), pixels = self._field, header, None
        wanted = out.shape[:2]
        if turn != UPRIGHT:
            box = orientation.stored_box(box, size, turn)
            wanted = orientation.upright_size(wanted, turn)
        if not isinstance(image, bytes):
            pixels = codecs.fitted(image, field)
        elif is_usual_jpeg and self._is_uint8 and not field.is_mask:
            if flip or turn != UPRIGHT or not size == wanted == (box[2], box[3]):
                pixels, box = self._decode_part(image, size, box, wanted)
            elif jpeg.decode(image, size, field.channels, out.reshape(-1)) is not None:
                return
        if pixels is None:
            pixels = codecs.decode(image, field)
            if pixels.shape[:2] != size:
                raise damaged("its headers disagree about its size")
        if turn != UPRIGHT:
            box = orientation.upright_box(box, pixels.shape[:2], turn)
            pixels = orientation.upright_pixels(pixels, turn)
        self._resample(out, pixels, box, flip=flip)

    def _decode_part(
        self, file: bytes, size: tuple[int, int], box: Box, wanted: tuple[int, int]
    ) -> tuple[Array | None, Box]:
        """As few of a JPEG's pixels as give `box` at the size `wanted`, and the box in them."""
        data: Any = file
        (top, left, height, width), channels = box, self._field.channels
        is_small_part = height * width < WORTH_CUTTING_AREA * size[0] * size[1]
        if is_small_part and len(file) > WORTH_CUTTING_BYTES:
            source = np.frombuffer(file, UINT8)
            scratch = self._scratch("jpeg", crop_jpeg.scratch_bytes(len(file)))
            status, start, stop, rows_above, columns_before, *cut_size = crop_jpeg.crop(
                address_of(source), len(file), address_of(scratch), *map(int, box)
            )
            if status == OK:
                data, size = scratch[start:stop], (cut_size[0], cut_size[1])
                top, left = top - rows_above, left - columns_before

        factor, spare = 1, min(height / wanted[0], width / wanted[1])
        if not self._field.nearest and min(size) >= jpeg.BLOCK_SIDE:
            factor = next((each for each in jpeg.REDUCTIONS if each <= spare), 1)
        rows, columns = jpeg.reduced_size(size, factor)
        scratch = self._scratch("pixels", rows * columns * channels + resize.VECTOR)
        # Shrinking blends neighbours anyway, so subsampled colour need not be smoothed first.
        pixels = jpeg.decode(data, size, channels, scratch, factor, smooth_colour=spare <= 1)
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
        padded = self._scratch("pixels", pixels.size + resize.VECTOR)
        if address_of(pixels) != address_of(padded):
            padded[: pixels.size].reshape(pixels.shape)[...] = pixels
        (height, width, channels), (rows, columns, _) = pixels.shape, out.shape
        scratch = self._scratch("weights", resize.scratch_bytes(height, width, rows, columns))
        source = address_of(padded), height, width, channels
        part = float(box[0]), float(box[1]), float(box[2]), float(box[3])
        resize.resize(*source, *part, address_of(out), rows, columns, flip, address_of(scratch))

    def _scratch(self, purpose: str, size: int) -> Array:
        if len(self._memory.get(purpose, ())) < size:
            self._memory[purpose] = buffers.empty((1 << size.bit_length(),), UINT8, is_scratch=True)
        return self._memory[purpose]


def _resize_deep(out: Array, pixels: Array) -> None:
    """uint16 and float32, a channel at a time."""
    pillow = library("PIL.Image")
    for channel in range(out.shape[2]):
        plane = pillow.fromarray(pixels[..., channel].astype(np.float32))
        resized = np.asarray(plane.resize(out.shape[1::-1], pillow.Resampling.BILINEAR))
        out[..., channel] = resized if out.dtype.kind == "f" else np.rint(resized)
