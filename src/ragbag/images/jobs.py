"""The uint8 pictures of a batch, described so that one call of a kernel can make them all."""

from __future__ import annotations

import array
from collections.abc import Sequence

import numpy as np

from ragbag.batch import buffers
from ragbag.images import jpeg
from ragbag.images.codecs import Header
from ragbag.images.crops import Box
from ragbag.images.kernels import fill
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.schema.dtypes import UINT8, Array


def fill_together(
    target: Array,
    channels: int,
    headers: Sequence[Header],
    boxes: Sequence[Box],
    flips: Sequence[bool],
    sizes: Sequence[tuple[int, int]],
) -> list[int]:
    """Resize a box of each picture to its size, and put the results one after another in `target`.

    Gives the numbers of those left to do: JPEGs that libjpeg found fault with, and whatever is
    neither a usual JPEG nor uint8 pixels in these channels.
    """
    has_jpeg = any(header.usual_jpeg is not None for header in headers)
    library = jpeg.kernel_library(channels) if has_jpeg else None
    words: list[int] = []
    for header, box, flip, size in zip(headers, boxes, flips, sizes, strict=True):
        stored_size, orientation, file, pixels = header
        if file is not None:
            source = address_of(file), len(file)
        elif pixels is not None and pixels.shape[2] == channels and pixels.dtype == UINT8:
            source = address_of(pixels), 0
        else:
            source = 0, 0
        words += *source, *stored_size, orientation, *box, flip, *size, OK  # a `fill.JOB`
    jobs = np.frombuffer(array.array("q", words), fill.JOB)
    needs = fill.plan_jobs(address_of(jobs), len(jobs), channels)
    scratches = [buffers.empty((1 << size.bit_length(),), UINT8, is_scratch=True) for size in needs]
    fill.fill_pictures(
        address_of(jobs),
        len(jobs),
        channels,
        address_of(target),
        0 if library is None else address_of(library),
        *map(address_of, scratches),
    )
    return [number for number, status in enumerate(jobs["status"].tolist()) if status != OK]
