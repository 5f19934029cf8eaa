"""The uint8 pictures of a batch, collected so that one call of a kernel can make them all."""

from __future__ import annotations

import numpy as np

from ragbag.batch import buffers
from ragbag.images import jpeg
from ragbag.images.kernels import crop_jpeg, fill, libjpeg, resize
from ragbag.images.orientation import Box
from ragbag.kernels.memory import address_of, word_number
from ragbag.kernels.status import OK
from ragbag.schema.dtypes import UINT8, Array

_STATUS = word_number(fill.JOB, "status")


class Jobs:
    """Each job resizes a box of a picture into an array `out`, which is filled by `run`."""

    def __init__(self, channels: int) -> None:
        self._channels = channels
        self._rows: list[tuple[int, ...]] = []
        self._kept_alive: list[Array] = []
        self._most_file_bytes = self._most_pixels = self._longest_side = 0

    def add_pixels(self, out: Array, pixels: Array, box: Box, flip: bool) -> None:
        rows, columns, channels = pixels.shape
        if box[3] * channels < resize.VECTOR or not pixels.flags.c_contiguous:
            padded = np.empty(pixels.size + resize.VECTOR, UINT8)
            padded[: pixels.size].reshape(pixels.shape)[...] = pixels
            pixels = padded
        self._add(out, pixels, 0, 1, (rows, columns), box, flip)

    def add_jpeg(
        self, out: Array, file: bytes | memoryview, size: tuple[int, int], box: Box, flip: bool
    ) -> None:
        """The file must have a usual frame of `size`, and `jpeg.can_decode_in_kernel` be true."""
        spare = min(box[2] // out.shape[0], box[3] // out.shape[1])
        factor = next((each for each in jpeg.REDUCTIONS if each <= spare), 1)
        rows, columns = jpeg.reduced_size(size, factor)
        self._most_file_bytes = max(self._most_file_bytes, len(file))
        self._most_pixels = max(self._most_pixels, rows * columns)
        self._add(out, np.frombuffer(file, UINT8), len(file), factor, size, box, flip)

    def _add(
        self,
        out: Array,
        source: Array,
        jpeg_bytes: int,
        factor: int,
        size: tuple[int, int],
        box: Box,
        flip: bool,
    ) -> None:
        rows, columns, _ = out.shape
        self._kept_alive += source, out
        self._longest_side = max(self._longest_side, *size, rows, columns)
        source_members = address_of(source), jpeg_bytes, factor, *size, *box
        self._rows.append((*source_members, address_of(out), rows, columns, flip, OK))

    def run(self) -> list[int]:
        """Do the jobs, and give the numbers of the JPEGs that libjpeg did not decode."""
        if not self._rows:
            return []
        jobs, side = np.array(self._rows, np.int64), self._longest_side
        files = _scratch(libjpeg.SCRATCH_BYTES + crop_jpeg.scratch_bytes(self._most_file_bytes))
        pixels = _scratch(self._most_pixels * self._channels + resize.VECTOR)
        filters = _scratch(resize.scratch_bytes(side, side, side, side))
        library = jpeg.kernel_library() if self._most_file_bytes else None
        fill.fill_pictures(
            address_of(jobs),
            len(jobs),
            self._channels,
            0 if library is None else address_of(library),
            *map(address_of, (files, pixels, filters)),
        )
        return [number for number, status in enumerate(jobs[:, _STATUS].tolist()) if status != OK]


def _scratch(size: int) -> Array:
    return buffers.empty((1 << size.bit_length(),), UINT8, is_scratch=True)
