"""Where the wanted values lie, for the usual columns: no nulls, and at most one level of lists."""

from __future__ import annotations

from typing import Any

from ragbag.formats.arrow.kernels.checksums import is_checked
from ragbag.formats.arrow.kernels.levels import (
    DECLINED,
    LEVEL_BYTES,
    OFFSETS,
    OUT_OF_BOUNDS,
    VALUES,
    check_bytes,
    level_at,
    number_at,
)
from ragbag.kernels import gather
from ragbag.kernels.gather import NO_SCRATCH, column_of, has_scratch, header_at
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    copy_value,
    last_not_above,
    prefetch,
    prefetch_range,
    struct,
    word_at,
)
from ragbag.kernels.status import OK
from ragbag.reader.kernels.shards import find_shard, row_for

PREFETCH_ROWS = 32
PREFETCH_BYTES = 8192

DESCRIPTOR, descriptor_at = struct(
    "starts",  # the first row of each batch
    "guide",  # the batch that holds each row whose number is a multiple of 2**guide_bits
    "guide_bits",
    "levels",  # (batches, levels)
    "batch_bytes",  # of levels
    "chains",  # for each field, the offset of its first level among a batch's
)
# Rows that follow one another in one batch, and in the request.
RUN, run_at = struct("levels", "chains", "row", "count", "position")
RUN_BYTES = RUN.itemsize

# A locator is a list of these, for each field that it reads.
FIELD, field_at = struct("number", "column")
FIELD_BYTES = FIELD.itemsize


@inline
def find_runs(shards: int, indices: int, count: int, runs: int) -> int:
    """Note the runs at `runs`, and return the address after the last."""
    position = 0
    while position < count:
        index = word_at(indices, position)
        address, record = find_shard(shards, index)
        shard, run = descriptor_at(address), run_at(runs)
        starts, mark = shard.starts, record >> shard.guide_bits
        batch = word_at(shard.guide, mark)
        batch += last_not_above(
            starts + WORD * batch, word_at(shard.guide, mark + 1) - batch + 1, record
        )
        run.levels, run.chains = shard.levels + batch * shard.batch_bytes, shard.chains
        run.row, run.count, run.position = record - word_at(starts, batch), 1, position
        position, runs = position + 1, runs + RUN_BYTES
        # A branch of its own, so that in a shuffle no search has to wait for the one before it.
        if position < count and word_at(indices, position) == index + 1:
            run.count = _run_length(
                indices, position - 1, count, word_at(starts, batch + 1) - record
            )
            position += run.count - 1
    return runs


@helper
def _run_length(indices: int, position: int, count: int, rows_left: int) -> int:
    first, length, most = word_at(indices, position), 1, min(rows_left, count - position)
    while length < most and word_at(indices, position + length) == first + length:
        length += 1
    return length


@inline
def first_level(run: Any, number: int) -> int:
    return int(run.levels + word_at(run.chains, number))


@kernel
def locate(
    table: int, fields: int, field_count: int, shards: int, indices: int, rows: int, count: int
) -> tuple[int, int]:
    """A status, and how many fields were put. The first that is not usual is left as it was."""
    header = header_at(table)
    if not has_scratch(table, count * RUN_BYTES):
        return NO_SCRATCH, 0
    runs = header.scratch
    runs_end = find_runs(shards, indices, count, runs)
    for place in range(field_count):
        field = field_at(fields + place * FIELD_BYTES)
        column = column_of(table, field.column)
        total = column.total
        ahead = RUN_BYTES * max(1, min(PREFETCH_ROWS, PREFETCH_BYTES // max(column.width, 1)))
        is_scalar = column.kind == gather.DENSE and 0 < column.width <= WORD and not rows
        address = runs
        while address < runs_end:
            if is_scalar:
                address = _put_scalars(column, field.number, address, runs_end)
                if address == runs_end:
                    break
            if address + ahead < runs_end:
                _prefetch_run(run_at(address + ahead), field.number)
            run = run_at(address)
            level = first_level(run, field.number)
            status = put_rows(table, column, level, run.row, run.count, run.position, rows)
            if status != OK:
                column.total = total
                return OK, place
            address += RUN_BYTES
    return OK, field_count


@helper
def _put_scalars(column: Any, number: int, runs: int, runs_end: int) -> int:
    """Copy lone values from blocks that have been checked. Returns the first run that is more."""
    width, entries = column.width, column.entries
    for address in range(runs, runs_end, RUN_BYTES):
        ahead = run_at(min(address + PREFETCH_ROWS * RUN_BYTES, runs_end - RUN_BYTES))
        prefetch(level_at(first_level(ahead, number)).data + ahead.row * width)
        run = run_at(address)
        level, start = level_at(first_level(run, number)), run.row * width
        is_odd = (level.kind ^ VALUES) | (level.width ^ width) | (run.count ^ 1)
        if is_odd | level.validity | level.is_axis or run.row >= level.length:
            return address
        if not is_checked(level, start, start + width):
            return address
        copy_value(entries + run.position * width, level.data + start, width)
    return runs_end


@inline
def _prefetch_run(run: Any, number: int) -> None:
    level = level_at(first_level(run, number))
    start = level.data + run.row * level.width
    if level.kind == VALUES:
        prefetch_range(start, min(level.width, PREFETCH_BYTES))
    else:
        prefetch(start)


@inline
def put_rows(
    table: int, column: Any, address: int, first: int, count: int, position: int, rows: int
) -> int:
    """Put consecutive rows of the level at `address`. Any status but OK means: look closer."""
    level, stop = level_at(address), first + count
    has_offsets = level.kind == OFFSETS
    values = level_at(address + LEVEL_BYTES) if has_offsets else level
    if values.kind != VALUES or level.validity | values.validity | level.is_axis | column.shapes:
        return DECLINED
    if stop > level.length:
        return OUT_OF_BOUNDS
    status = check_bytes(
        table, column, level, first * level.width, (stop + has_offsets) * level.width
    )
    if status != OK:
        return status
    if not has_offsets and column.kind == gather.DENSE and column.width == level.width and not rows:
        target = column.entries + position * level.width
        copy_value(target, level.data + first * level.width, count * level.width)
        return OK

    for row in range(first, stop):
        low, high, entry = row, row + 1, row_for(rows, position + row - first)
        if has_offsets:
            low, high = (
                number_at(level.data, level.width, low),
                number_at(level.data, level.width, high),
            )
            if not 0 <= low <= high <= values.length:
                return OUT_OF_BOUNDS
            if not header_at(table).is_measuring:
                start, end = gather.wanted_bytes(
                    table, column, entry, low * values.width, high * values.width
                )
                status = check_bytes(table, column, values, start, end)
        size = (high - low) * values.width
        if status != OK or gather.put(table, column, entry, values.data + low * values.width, size):
            return DECLINED
    return OK
