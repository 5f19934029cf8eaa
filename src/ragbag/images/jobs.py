"""The uint8 pictures of a batch, described so that one call of a kernel can make them all."""

from __future__ import annotations

import numpy as np

from ragbag.batch import buffers
from ragbag.images import jpeg
from ragbag.images.codecs import Header
from ragbag.images.kernels import fill
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.schema.dtypes import UINT8, Array, Int64Array


def source_of(header: Header, channels: int) -> tuple[int, ...]:
    """A `frame.SOURCE`. The header must be kept for as long as that is used."""
    size, orientation, file, pixels = header
    if file is not None:
        return address_of(file), len(file), *size, orientation
    if pixels is not None and pixels.shape[2] == channels and pixels.dtype == UINT8:
        return address_of(pixels), 0, *size, orientation
    return 0, 0, *size, orientation


def fill_together(
    target: Array,
    channels: int,
    sources: Array,
    boxes: Int64Array,
    flips: Array,
    size: tuple[int, int] | None,
) -> list[int]:
    """Resize a box of each picture to `size`, and put the results one after another in `target`.

    Gives the numbers of those left to do: the JPEGs that libjpeg found fault with, and the pictures
    that have no source.
    """
    jobs = np.empty(len(sources), fill.JOB)
    tables = address_of(sources), address_of(boxes), address_of(flips)
    rows, columns = size or (0, 0)
    has_jpeg, *needs = fill.plan_jobs(address_of(jobs), len(jobs), *tables, rows, columns, channels)
    library = jpeg.kernel_library(channels) if has_jpeg else None
    # Powers of two let batches that differ take turns in the same few blocks of the pool.
    scratches = [buffers.empty((1 << need.bit_length(),), UINT8, is_scratch=True) for need in needs]
    fill.fill_pictures(
        address_of(jobs),
        len(jobs),
        channels,
        address_of(target),
        0 if library is None else address_of(library),
        *map(address_of, scratches),
    )
    return [number for number, status in enumerate(jobs["status"].tolist()) if status != OK]
