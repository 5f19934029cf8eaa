"""Where the wanted values lie in any column, and why one cannot be read."""

from __future__ import annotations

from typing import Any

from ragbag.formats.arrow.kernels import levels
from ragbag.formats.arrow.kernels.levels import (
    LEVEL_BYTES,
    OUT_OF_BOUNDS,
    bit_at,
    check_bytes,
    level_at,
    number_at,
)
from ragbag.formats.arrow.kernels.locate import (
    PREFETCH_ROWS,
    RUN_BYTES,
    field_at,
    find_runs,
    first_level,
    put_rows,
    run_at,
)
from ragbag.kernels import gather
from ragbag.kernels.gather import NO_SCRATCH, VARIES, column_of, has_scratch, header_at
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    copy_bytes,
    load_i32,
    load_i64,
    prefetch,
    set_word,
    store_u8,
    struct,
    word_at,
)
from ragbag.kernels.status import OK
from ragbag.limits import MAX_BATCH_BYTES, MAX_RANK
from ragbag.reader.kernels.shards import row_for

VIEW_BYTES = 16
MAX_INLINE_BYTES = 12
IS_NULL = -1
NO_SHAPE = -1

# Rows of one level that go to consecutive entries of a column. Lists add those of their items.
TASK, task_at = struct("level", "row", "count", "entry", "position")
TASK_BYTES = TASK.itemsize

# A compressed value, which Python decompresses and then hands to `put_unpacked`.
PACKED, packed_at = struct(
    "address", "size", "raw_size", "codec", "shape", "rank", "entry", "position"
)
PACKED_BYTES = PACKED.itemsize


@kernel
def locate_field(
    table: int, field_address: int, shards: int, indices: int, rows: int, count: int, packed: int
) -> int:
    """`packed` is 0, or zeroed room for a PACKED for each row."""
    header, field = header_at(table), field_at(field_address)
    header.column = field.column
    if not has_scratch(table, count * (RUN_BYTES + TASK_BYTES) + WORD * MAX_RANK):
        return NO_SCRATCH
    shape = header.scratch
    tasks = tasks_end = shape + WORD * MAX_RANK
    runs = tasks + count * TASK_BYTES
    for address in range(runs, find_runs(shards, indices, count, runs), RUN_BYTES):
        run = run_at(address)
        for step in range(run.count):
            position = run.position + step
            level, entry = first_level(run, field.number), row_for(rows, position)
            tasks_end = _add_task(tasks_end, level, run.row + step, 1, entry, position)
    header.scratch = tasks_end

    column, value_count = column_of(table, field.column), count
    while True:
        is_lists = column.kind == gather.LISTS
        if is_lists and not has_scratch(table, value_count * TASK_BYTES):
            return NO_SCRATCH
        item_tasks = header.scratch
        for address in range(tasks, tasks_end, TASK_BYTES):
            ahead = task_at(min(address + PREFETCH_ROWS * TASK_BYTES, tasks_end - TASK_BYTES))
            prefetch(level_at(ahead.level).data + ahead.row * level_at(ahead.level).width)
            task = task_at(address)
            header.position = task.position
            if task.count > 1 and not is_lists and _put_usual_items(table, column, task):
                continue
            for step in range(task.count):
                status = _put_row(table, column, task, step, shape, packed)
                if status == IS_NULL:
                    status = gather.put_missing(table, column, task.entry + step)
                if status != OK:
                    return status
        if not is_lists:
            return OK
        tasks, tasks_end = item_tasks, header.scratch
        column, value_count = column_of(table, column.number + 1), 0
        for address in range(tasks, tasks_end, TASK_BYTES):
            value_count += task_at(address).count


@helper
def _put_usual_items(table: int, column: Any, task: Any) -> bool:
    """Most lists hold what the quick kernel reads. If not, the column is left as it was."""
    total = column.total
    if put_rows(table, column, task.level, task.row, task.count, task.entry, 0) == OK:
        return True
    column.total = total
    return False


@inline
def _add_task(address: int, level: int, row: int, count: int, entry: int, position: int) -> int:
    task = task_at(address)
    task.level, task.row, task.count, task.entry, task.position = level, row, count, entry, position
    return address + TASK_BYTES


@helper
def _put_row(table: int, column: Any, task: Any, step: int, shape: int, packed: int) -> int:
    """Follow one row down its chain. For a List, stop at its lists and add a task for the items."""
    header, address, entry = header_at(table), task.level, task.entry + step
    low, high = task.row + step, task.row + step + 1
    rank, is_whole_row, has_nulls = NO_SHAPE, True, False
    codec = packed_rank = 0
    while True:
        level = level_at(address)
        address += LEVEL_BYTES
        if level.kind == levels.ABSENT and (is_whole_row or low < high):
            return IS_NULL if is_whole_row else gather.MISSING
        if level.kind == levels.EMPTY or level.kind == levels.ABSENT:
            return _put_empty(table, column, entry, shape)
        if not 0 <= low <= high <= level.length:
            return OUT_OF_BOUNDS
        for index in range(low, high if level.validity else low):
            has_nulls |= not bit_at(level.validity, index)
        if has_nulls and is_whole_row:
            return IS_NULL
        if level.kind == levels.VALUES or level.kind == levels.BITS or level.kind == levels.VIEWS:
            break
        if has_nulls:
            return gather.MISSING

        if level.kind == levels.PACKED:
            codec, packed_rank = level.extra, level.rank
        elif level.kind == levels.SHAPES:
            rank, first = level.rank, low * level.rank if level.width else 0
            status = check_bytes(
                table, column, level, first * level.width, (first + rank) * level.width
            )
            if status != OK:
                return status
            for axis in range(rank):
                set_word(shape, axis, number_at(level.data, level.width or WORD, first + axis))
                if level.width and word_at(shape, axis) < 0:  # stored, so it cannot be VARIES
                    return OUT_OF_BOUNDS
        else:
            status, extent, low, high = _descend(table, column, level, low, high)
            if status != OK:
                return status
            is_whole_row &= level.kind == levels.REPEAT and level.rank == 0
            if level.is_axis and column.kind == gather.LISTS:
                if high > level_at(address).length:
                    return OUT_OF_BOUNDS
                status, first = gather.put_list(table, column, entry, high - low)
                if status != OK:
                    return status
                header.scratch = _add_task(
                    header.scratch, address, low, high - low, first, task.position
                )
                return OK
            if level.is_axis:
                rank = max(rank, 0) + 1
                if extent == VARIES:  # there are no lists here to tell the size of this axis
                    extent = max(word_at(column.template, rank - 1), 0)
                set_word(shape, rank - 1, extent)

    status, value, size = _value_bytes(table, column, level, low, high, has_nulls, codec != 0)
    if status != OK:
        return status
    if codec:
        # A packed value is its size and its shape as int64, then its data, compressed or raw.
        start = value + WORD * (1 + packed_rank)
        if start > value + size or not 0 <= load_i64(value) <= MAX_BATCH_BYTES or not packed:
            return OUT_OF_BOUNDS
        for axis in range(packed_rank):
            if word_at(value, 1 + axis) < 0:
                return OUT_OF_BOUNDS
        note = packed_at(packed + task.position * PACKED_BYTES)
        note.address, note.size, note.codec = start, value + size - start, codec
        note.raw_size, note.shape, note.rank = load_i64(value), value + WORD, packed_rank
        note.entry, note.position = entry, task.position
        return OK
    if rank == NO_SHAPE:
        return gather.put(table, column, entry, value, size)
    return gather.put_shaped(table, column, entry, value, size, shape, rank)


@inline
def _descend(table: int, column: Any, level: Any, low: int, high: int) -> tuple[int, int, int, int]:
    """A status, the length that all these lists have, and the range of their entries."""
    if level.kind == levels.REPEAT:
        return OK, level.width, low * level.width, high * level.width
    if low == high:
        return OK, VARIES, 0, 0
    status = check_bytes(table, column, level, low * level.width, (high + 1) * level.width)
    first, last = number_at(level.data, level.width, low), number_at(level.data, level.width, high)
    extent = number_at(level.data, level.width, low + 1) - first
    if status == OK and not 0 <= first <= last:
        status = OUT_OF_BOUNDS
    for step in range(2, high - low + 1):
        if status == OK and number_at(level.data, level.width, low + step) != first + step * extent:
            status = levels.UNEVEN
    return status, extent, first, last


@inline
def _value_bytes(
    table: int, column: Any, level: Any, low: int, high: int, has_nulls: bool, is_packed: bool
) -> tuple[int, int, int]:
    """A status, and the address and size of the last level's values as raw bytes."""
    header, width = header_at(table), level.width
    if level.kind == levels.VIEWS:
        view = level.data + VIEW_BYTES * low
        size = load_i32(view) if high - low == 1 else -1
        if 0 <= size <= MAX_INLINE_BYTES:
            return OK, view + 4, size
        if size < 0 or not 0 <= load_i32(view + 8) < load_i64(level.extra):
            return OUT_OF_BOUNDS, 0, 0
        buffer, start = level.extra + WORD + 2 * WORD * load_i32(view + 8), load_i32(view + 12)
        is_inside = 0 <= start <= word_at(buffer, 1) - size
        return OK if is_inside else OUT_OF_BOUNDS, word_at(buffer, 0) + start, size

    is_bits, size = level.kind == levels.BITS, (high - low) * width
    start, stop = (low >> 3, (high + 7) >> 3) if is_bits else (low * width, high * width)
    if header.is_measuring and not is_packed and column.kind != gather.DENSE:
        return OK, level.data, size
    status = check_bytes(table, column, level, start, stop)
    if status != OK or not (is_bits or has_nulls):
        return status, level.data + start, size
    if has_nulls and column.default_size < width:
        return gather.MISSING, 0, 0
    if not has_scratch(table, size):
        return NO_SCRATCH, 0, 0
    value = header.scratch
    for index in range(low, high):
        target = value + (index - low) * width
        if has_nulls and not bit_at(level.validity, index):
            copy_bytes(target, column.default, width)
        elif is_bits:
            store_u8(target, bit_at(level.data, index))
        else:
            copy_bytes(target, level.data + index * width, width)
    gather.keep_scratch(table, column, size)
    return OK, value, size


@inline
def _put_empty(table: int, column: Any, entry: int, shape: int) -> int:
    if not column.shapes:
        return gather.put(table, column, entry, 0, 0)
    for axis in range(column.rank):
        set_word(shape, axis, max(word_at(column.template, axis), 0))
    return gather.put_shaped(table, column, entry, 0, 0, shape, column.rank)


@kernel
def put_unpacked(table: int, column_number: int, packed: int, count: int) -> int:
    """Accept packed values, whose `address` now points at their raw bytes."""
    column = column_of(table, column_number)
    for address in range(packed, packed + count * PACKED_BYTES, PACKED_BYTES):
        note = packed_at(address)
        header_at(table).position, size = note.position, note.raw_size
        if note.rank == column.rank > 0:
            status = gather.put_shaped(
                table, column, note.entry, note.address, size, note.shape, note.rank
            )
        else:
            status = gather.put(table, column, note.entry, note.address, size)
        if status != OK:
            return status
    return OK
