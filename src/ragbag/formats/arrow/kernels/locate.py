"""Where the wanted values lie, for the usual columns, which have at most one level of lists."""

from __future__ import annotations

from typing import Any

from ragbag.formats.arrow.kernels.checksums import (
    BLOCK_BITS,
    BLOCK_BYTES,
    SOUND,
    block_address,
    check_block,
    copy_checking,
    has_passed,
    is_checked,
    sum_address,
)
from ragbag.formats.arrow.kernels.levels import (
    DECLINED,
    LEVEL_BYTES,
    OFFSETS,
    OUT_OF_BOUNDS,
    VALUES,
    bit_at,
    check_bytes,
    level_at,
    number_at,
)
from ragbag.kernels import gather
from ragbag.kernels.gather import NO_SCRATCH, PREFETCH_BYTES, column_of, has_scratch, header_at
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
from ragbag.kernels.output import write_bytes
from ragbag.kernels.status import OK
from ragbag.reader.kernels.shards import find_shard, row_for

PREFETCH_ROWS = 32
BLOCKS_AT_ONCE = 96
QUIET_RUNS = 64
"""Once this many runs in a row have needed no check, any others are checked as they are read."""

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
        total, address = column.total, runs
        while address < runs_end:
            stop = _check_ahead(table, column, field.number, address, runs_end, rows)
            if _put_runs(table, column, field.number, address, stop, runs_end, rows) != OK:
                column.total = total
                return OK, place
            address = stop
    return OK, field_count


@inline
def _put_runs(
    table: int, column: Any, number: int, address: int, stop: int, runs_end: int, rows: int
) -> int:
    """Put the runs from `address` to `stop`. Prefetching goes on to `runs_end`."""
    ahead = RUN_BYTES * max(1, min(PREFETCH_ROWS, PREFETCH_BYTES // max(column.width, 1)))
    is_dense = column.kind == gather.DENSE and column.width > 0 and not rows
    while address < stop:
        if is_dense:
            address = _put_dense(column, number, address, stop, runs_end, ahead)
            if address == stop:
                break
        if address + ahead < runs_end:
            _prefetch_run(run_at(address + ahead), number)
        run = run_at(address)
        level = first_level(run, number)
        if put_rows(table, column, level, run.row, run.count, run.position, rows) != OK:
            return DECLINED
        address += RUN_BYTES
    return OK


@inline
def _is_plain(level: Any, run: Any, width: int) -> bool:
    """Whether a run's values lie end to end in this level, with `width` bytes each."""
    is_odd = (level.kind ^ VALUES) | (level.width ^ width) | level.is_axis
    return bool(not is_odd and run.row + run.count <= level.length)


@helper
def _put_dense(column: Any, number: int, runs: int, stop: int, runs_end: int, ahead: int) -> int:
    """Copy plain values of one size. Returns the first run that needs a closer look."""
    width, entries = column.width, column.entries
    for address in range(runs, stop, RUN_BYTES):
        run = run_at(address)
        level, start, size = level_at(first_level(run, number)), run.row * width, run.count * width
        if not _is_plain(level, run, width):
            return address
        _prefetch_run(run_at(min(address + ahead, runs_end - RUN_BYTES)), number)
        target = entries + run.position * width
        if is_checked(level, start, size):
            write_bytes(target, level.data + start, size, column.streams)
        elif copy_checking(level, start, start + size, target, column.streams) != SOUND:
            return address
        for step in range(run.count if level.validity else 0):
            if not bit_at(level.validity, run.row + step):
                if column.default_size != width:
                    return address
                copy_value(target + step * width, column.default, width)
    return stop


@helper
def _check_ahead(table: int, column: Any, number: int, runs: int, runs_end: int, rows: int) -> int:
    """Check the blocks of scattered values, each while a later one is fetched from memory.

    Returns the run that it has reached. It stops while those blocks are still in the CPU's cache.
    This only saves time: a block that fails here is checked again, and reported, when it is read.
    """
    older_level = older_block = newer_level = newer_block = quiet_runs = blocks = 0
    for address in range(runs, runs_end, RUN_BYTES):
        if quiet_runs == QUIET_RUNS:
            break
        if blocks >= BLOCKS_AT_ONCE:
            return address
        quiet_runs += 1
        coming = run_at(min(address + PREFETCH_ROWS * RUN_BYTES, runs_end - RUN_BYTES))
        if level_at(first_level(coming, number)).kind == OFFSETS:
            _prefetch_run(coming, number)
        values, start, stop = _stored_bytes(table, column, run_at(address), number, rows)
        level = level_at(values)
        if start >= stop or not level.sums:
            continue
        if column.kind == gather.DENSE and stop - start > 2 * BLOCK_BYTES:
            continue  # it is checked while it is copied
        for block in range(start >> BLOCK_BITS, ((stop - 1) >> BLOCK_BITS) + 1):
            if not has_passed(level, block):
                quiet_runs, blocks = 0, blocks + 1
                prefetch(sum_address(level, block))
                _check_waiting(older_level, older_block, block_address(level, block))
                older_level, older_block = newer_level, newer_block
                newer_level, newer_block = values, block
    return runs_end


@inline
def _check_waiting(level: int, block: int, upcoming: int) -> None:
    if level and not has_passed(level_at(level), block):
        check_block(level_at(level), block, upcoming)
    else:
        prefetch_range(upcoming, BLOCK_BYTES)


@inline
def _stored_bytes(
    table: int, column: Any, run: Any, number: int, rows: int
) -> tuple[int, int, int]:
    """The address of the level that holds a run's values, and the bytes that will be read there.

    Offsets have not been checked yet, so the bytes are none unless they are in bounds.
    """
    address, low, high = first_level(run, number), run.row, run.row + run.count
    level = level_at(address)
    if level.kind == OFFSETS and high <= level.length and not header_at(table).is_measuring:
        low = number_at(level.data, level.width, low)
        high = number_at(level.data, level.width, high)
        address += LEVEL_BYTES
        level = level_at(address)
    if level.kind != VALUES or not 0 <= low <= high <= level.length:
        return address, 0, 0
    row = row_for(rows, run.position)
    start, stop = gather.wanted_bytes(table, column, row, low * level.width, high * level.width)
    return address, start, stop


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
    if values.kind != VALUES or values.validity | level.is_axis | column.shapes:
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
        write_bytes(target, level.data + first * level.width, count * level.width, column.streams)
        return OK

    for row in range(first, stop):
        low, high, entry = row, row + 1, row_for(rows, position + row - first)
        if level.validity and not bit_at(level.validity, row):
            if gather.put_missing(table, column, entry) != OK:
                return DECLINED
            continue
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
