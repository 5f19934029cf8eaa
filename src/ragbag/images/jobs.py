"""The uint8 pictures of a batch, described so that one call of a kernel can make them all."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ragbag.batch import buffers
from ragbag.images import jpeg
from ragbag.images.codecs import Header
from ragbag.images.kernels import fill
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.schema.dtypes import UINT8, Array, Int64Array


def fill_together(
    target: Array,
    channels: int,
    headers: Sequence[Header],
    boxes: Int64Array,
    flips: Array,
    size: tuple[int, int] | None,
) -> list[int]:
    """Resize a box of each picture to `size`, and put the results one after another in `target`.

    Gives the numbers of those left to do: JPEGs that libjpeg found fault with, and whatever is
    neither a usual JPEG nor uint8 pixels in these channels.
    """
    words: list[int] = []  # `fill.SOURCE_MEMBERS` for each picture
    for (rows, columns), orientation, file, pixels in headers:
        if file is not None:
            words += address_of(file), len(file), rows, columns, orientation
        elif pixels is not None and pixels.shape[2] == channels and pixels.dtype == UINT8:
            words += address_of(pixels), 0, rows, columns, orientation
        else:
            words += 0, 0, rows, columns, orientation
    has_jpeg = any(header.usual_jpeg is not None for header in headers)
    library = jpeg.kernel_library(channels) if has_jpeg else None
    sources, jobs = np.array(words, np.int64), np.empty(len(headers), fill.JOB)
    tables = map(address_of, (sources, boxes, flips))
    needs = fill.plan_jobs(address_of(jobs), len(jobs), *tables, *size or (0, 0), channels)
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
