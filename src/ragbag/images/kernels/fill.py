"""Decode, crop, resize, turn and mirror a batch of uint8 pictures in one call.

A thread that gives up the GIL may wait milliseconds to have it again while the main thread runs
Python, so this gives it up once for a batch and not several times for each picture.
"""

from __future__ import annotations

from typing import Any

from ragbag.images.kernels import baseline, libjpeg, resize
from ragbag.images.kernels.frame import SOURCE_BYTES, SOURCE_MEMBERS
from ragbag.images.orientation import REVERSES_COLUMNS, REVERSES_ROWS, TRANSPOSES, UPRIGHT
from ragbag.kernels.jit import gil_kernel, helper, inline, kernel
from ragbag.kernels.memory import WORD, copy_bytes, load_u8, store_u8, struct
from ragbag.kernels.status import OK

FEW_BYTES = 2 * 2**10
"""libjpeg decodes a smaller JPEG in less time than `baseline` takes to prepare for it."""

MOST_REDUCTION = 8
"""libjpeg can decode 2, 4 or 8 times smaller. Its other scales are slower than the full size."""

LEFT_OVER = 1
"""The status of a job that has no source."""

BOX_MEMBERS = "top", "left", "height", "width"
JOB, job_at = struct(
    *SOURCE_MEMBERS,
    *BOX_MEMBERS,
    "flip",
    "rows",  # the size that the box is given
    "columns",
    "status",  # a job that does not end as OK is left to the caller
)
BOX_BYTES = WORD * len(BOX_MEMBERS)
JOB_BYTES = JOB.itemsize


@gil_kernel
def plan_jobs(
    jobs: int,
    count: int,
    sources: int,
    boxes: int,
    flips: int,
    rows: int,
    columns: int,
    channels: int,
) -> tuple[bool, int, int, int]:
    """Make a job of each source, box and flip. With no `rows` and `columns`, a box keeps its size.

    Gives whether any is a JPEG, and the bytes of the three working memories for `fill_pictures`.
    """
    file_bytes = pixels = side = 0
    for number in range(count):
        address = jobs + number * JOB_BYTES
        job = job_at(address)
        copy_bytes(address, sources + number * SOURCE_BYTES, SOURCE_BYTES)
        copy_bytes(address + SOURCE_BYTES, boxes + number * BOX_BYTES, BOX_BYTES)
        job.flip = load_u8(flips + number)
        job.rows, job.columns = rows or job.height, columns or job.width
        if job.source:
            _restate_as_stored(job)
            file_bytes = max(file_bytes, job.jpeg_bytes)
            pixels = max(pixels, _unturned_pixels(job) + _held_pixels(job, channels))
            side = max(side, job.source_rows, job.source_columns, job.rows, job.columns)
    files = libjpeg.SCRATCH_BYTES + baseline.scratch_bytes(file_bytes)
    filters = resize.scratch_bytes(side, side, side, side)
    return file_bytes > 0, files, pixels * channels + resize.VECTOR, filters


@inline
def _restate_as_stored(job: Any) -> None:
    """The box and size were given for the upright picture, which may be stored on its side."""
    rows, columns = job.source_rows, job.source_columns
    is_transposed = job.orientation in TRANSPOSES
    if job.orientation in REVERSES_ROWS:
        job.top = (columns if is_transposed else rows) - job.top - job.height
    if job.orientation in REVERSES_COLUMNS:
        job.left = (rows if is_transposed else columns) - job.left - job.width
    if is_transposed:
        job.top, job.left, job.height, job.width = job.left, job.top, job.width, job.height
        job.rows, job.columns = job.columns, job.rows


@inline
def _unturned_pixels(job: Any) -> int:
    """A picture is resized as it is stored, and turned once it is small."""
    return 0 if job.orientation == UPRIGHT else int(job.rows * job.columns)


@inline
def _held_pixels(job: Any, channels: int) -> int:
    """The most pixels of the source that are put in the working memory."""
    if job.jpeg_bytes:
        factor = _reduction(job)
        return int(-(-job.source_rows // factor) * -(-job.source_columns // factor))
    is_narrow = job.width * channels < resize.VECTOR  # so `resize` would read past the source
    return int(job.height * job.width) if is_narrow else 0


@inline
def _reduction(job: Any) -> int:
    """How many times smaller a JPEG can be decoded, with its box still as large as the result."""
    factor = MOST_REDUCTION
    while factor > 1 and (job.height < factor * job.rows or job.width < factor * job.columns):
        factor //= 2
    return factor


@kernel
def fill_pictures(
    jobs: int,
    count: int,
    channels: int,
    target: int,
    library: int,
    files: int,
    pixels: int,
    filters: int,
) -> None:
    """Do each job, and put the results one after another at `target`.

    The last three are working memory: for libjpeg and `baseline`, for pixels, and for `resize`.
    """
    baseline.forget_tables(files + libjpeg.SCRATCH_BYTES)
    can_decode = library != 0 and libjpeg.create(library, files) == OK
    for number in range(count):
        job = job_at(jobs + number * JOB_BYTES)
        job.status = LEFT_OVER
        if job.source and (can_decode or not job.jpeg_bytes):
            unturned = _unturned_pixels(job) * channels
            out = pixels if unturned else target
            job.status = _fill(job, channels, out, library, files, pixels + unturned, filters)
            if unturned and job.status == OK:
                _turn(job, channels, target, out)
        target += job.rows * job.columns * channels
    if library:
        libjpeg.destroy(library, files)


@inline
def _fill(
    job: Any, channels: int, target: int, library: int, files: int, pixels: int, filters: int
) -> int:
    source, rows, columns = job.source, job.source_rows, job.source_columns
    top, left, factor = job.top, job.left, 1
    flip = job.flip != 0 and job.orientation == UPRIGHT  # or else it is mirrored as it is turned
    is_copy = job.height == job.rows and job.width == job.columns and not flip
    if job.jpeg_bytes:
        is_whole = is_copy and job.height == rows and job.width == columns
        source, factor = target if is_whole else pixels, _reduction(job)
        status, rows, columns, top, left = _decode(job, channels, factor, library, files, source)
        if status != OK or is_whole:
            return status
    if is_copy or (not job.jpeg_bytes and _held_pixels(job, channels)):
        copy, row_bytes = target if is_copy else pixels, job.width * channels
        for row in range(job.height):
            start = source + ((top + row) * columns + left) * channels
            copy_bytes(copy + row * row_bytes, start, row_bytes)
        source, rows, columns, top, left = copy, job.height, job.width, 0, 0
    if not is_copy:
        resize.resize(
            source,
            rows,
            columns,
            channels,
            top / factor,
            left / factor,
            job.height / factor,
            job.width / factor,
            target,
            job.rows,
            job.columns,
            flip,
            filters,
        )
    return OK


@helper
def _decode(
    job: Any, channels: int, factor: int, library: int, scratch: int, target: int
) -> tuple[int, int, int, int, int]:
    """Decode as little as holds the box.

    Gives a status, the rows and columns that were written, and the box's top and left in that part
    of the picture, before it was reduced.
    """
    data, size, rows, columns = job.source, job.jpeg_bytes, job.source_rows, job.source_columns
    top, left, prepared = job.top, job.left, 0
    if size > FEW_BYTES and libjpeg.library_at(library).takes_coefficients:
        room = scratch + libjpeg.SCRATCH_BYTES
        status, headers, header_bytes, above, before, part_rows, part_columns = baseline.prepare(
            data, size, room, top, left, job.height, job.width
        )
        if status == OK and part_rows <= rows and part_columns <= columns:
            data, size, rows, columns = headers, header_bytes, part_rows, part_columns
            prepared, top, left = room, top - above, left - before
    rows, columns = -(-rows // factor), -(-columns // factor)
    # Shrinking blends neighbours anyway, so subsampled colour need not be smoothed first.
    smooth_colour = job.height <= job.rows or job.width <= job.columns
    status = libjpeg.decode(
        library,
        scratch,
        data,
        size,
        prepared,
        factor,
        smooth_colour,
        target,
        rows,
        columns,
        channels,
    )
    return status, rows, columns, top, left


@helper
def _turn(job: Any, channels: int, target: int, source: int) -> None:
    """Turn the resized picture upright, and mirror it if the job says so."""
    rows, columns, down, across = job.rows, job.columns, job.columns * channels, channels
    if job.orientation in TRANSPOSES:
        rows, columns, down, across = columns, rows, across, down
    if job.orientation in REVERSES_ROWS:
        source, down = source + (rows - 1) * down, -down
    if (job.orientation in REVERSES_COLUMNS) != (job.flip != 0):
        source, across = source + (columns - 1) * across, -across
    for row in range(rows):
        for channel in range(channels):
            start, out = source + row * down + channel, target + row * columns * channels + channel
            for column in range(columns):
                store_u8(out + column * channels, load_u8(start + column * across))
