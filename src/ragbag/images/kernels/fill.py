"""Decode, crop, resize and mirror a batch of uint8 pictures in one call.

A thread that gives up the GIL may wait milliseconds to have it again while the main thread runs
Python, so this gives it up once for a batch and not several times for each picture.
"""

from __future__ import annotations

from typing import Any

from ragbag.images.kernels import crop_jpeg, libjpeg, resize
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import copy_bytes, struct
from ragbag.kernels.status import OK

WORTH_CUTTING_AREA = 0.8
WORTH_CUTTING_BYTES = 8 * 2**10

JOB, job_at = struct(
    "source",  # the address of a JPEG with a usual frame, or of pixels
    "jpeg_bytes",  # 0 for pixels
    "factor",  # how many times smaller a JPEG is decoded
    "source_rows",
    "source_columns",
    "top",  # the box that is wanted
    "left",
    "height",
    "width",
    "target",
    "rows",
    "columns",
    "flip",
    "status",  # set by the kernel: a JPEG for which it is not OK is left to the caller
)
JOB_BYTES = JOB.itemsize


@kernel
def fill_pictures(
    jobs: int, count: int, channels: int, library: int, files: int, pixels: int, filters: int
) -> None:
    """Do each job. The last three are working memory, large enough for any of the jobs.

    `files` is for libjpeg and then `crop_jpeg`, `pixels` for a decoded JPEG and a `resize.VECTOR`
    more, and `filters` for `resize`.
    """
    for number in range(count):
        job = job_at(jobs + number * JOB_BYTES)
        source, rows, columns = job.source, job.source_rows, job.source_columns
        top, left, job.status = job.top, job.left, OK
        if job.jpeg_bytes:
            is_whole = _is_copy(job) and job.height == rows and job.width == columns
            source = job.target if is_whole else pixels
            job.status, rows, columns, top, left = _decode(job, channels, library, files, source)
        if job.status == OK and source != job.target:
            _resample(job, channels, source, rows, columns, top, left, filters)


@inline
def _is_copy(job: Any) -> bool:
    return bool(job.height == job.rows and job.width == job.columns and not job.flip)


@helper
def _decode(
    job: Any, channels: int, library: int, scratch: int, target: int
) -> tuple[int, int, int, int, int]:
    """Decode as little as holds the box.

    Gives a status, the rows and columns that were written, and the box's top and left in that part
    of the picture, before it was reduced.
    """
    data, size, rows, columns = job.source, job.jpeg_bytes, job.source_rows, job.source_columns
    top, left = job.top, job.left
    if job.height * job.width < WORTH_CUTTING_AREA * rows * columns and size > WORTH_CUTTING_BYTES:
        room = scratch + libjpeg.SCRATCH_BYTES
        status, start, stop, above, before, cut_rows, cut_columns = crop_jpeg.crop(
            data, size, room, top, left, job.height, job.width
        )
        if status == OK and cut_rows <= rows and cut_columns <= columns:
            data, size, rows, columns = room + start, stop - start, cut_rows, cut_columns
            top, left = top - above, left - before
    rows, columns = -(-rows // job.factor), -(-columns // job.factor)
    # Shrinking blends neighbours anyway, so subsampled colour need not be smoothed first.
    smooth_colour = job.height <= job.rows or job.width <= job.columns
    status = libjpeg.decode(
        library, scratch, data, size, job.factor, smooth_colour, target, rows, columns, channels
    )
    return status, rows, columns, top, left


@inline
def _resample(
    job: Any, channels: int, source: int, rows: int, columns: int, top: int, left: int, scratch: int
) -> None:
    if _is_copy(job):
        row_bytes = job.columns * channels
        for row in range(job.rows):
            start = source + ((top + row) * columns + left) * channels
            copy_bytes(job.target + row * row_bytes, start, row_bytes)
        return
    factor = job.factor
    resize.resize(
        source,
        rows,
        columns,
        channels,
        top / factor,
        left / factor,
        job.height / factor,
        job.width / factor,
        job.target,
        job.rows,
        job.columns,
        job.flip != 0,
        scratch,
    )
