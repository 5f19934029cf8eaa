"""Asking for the pages that scattered records lie in, before they are read."""

from __future__ import annotations

from typing import Any

from ragbag.formats.arrow.kernels import levels
from ragbag.formats.arrow.kernels.checksums import (
    BLOCK_BITS,
    is_checked,
    sum_address,
)
from ragbag.formats.arrow.kernels.levels import LEVEL_BYTES, level_at, number_at
from ragbag.formats.arrow.kernels.locate import (
    FIELD_BYTES,
    RUN_BYTES,
    field_at,
    find_runs,
    first_level,
    run_at,
)
from ragbag.kernels.gather import column_of, has_scratch, header_at, wanted_bytes
from ragbag.kernels.jit import helper, kernel
from ragbag.kernels.memory import WORD
from ragbag.reader.kernels.pages import ask_for_pages


@kernel
def ask_for_records(
    table: int, fields: int, field_count: int, shards: int, indices: int, first: int, stop: int
) -> None:
    """Offsets must arrive before they can be followed, so each round goes one list deeper."""
    if not has_scratch(table, RUN_BYTES):
        return
    run_address, depth, is_deeper = header_at(table).scratch, 0, True
    while is_deeper:
        is_deeper = False
        for position in range(first, stop):
            find_runs(shards, indices + WORD * position, 1, run_address)
            run = run_at(run_address)
            for address in range(fields, fields + field_count * FIELD_BYTES, FIELD_BYTES):
                field = field_at(address)
                column, level = column_of(table, field.column), first_level(run, field.number)
                is_deeper |= _ask_for_row(table, column, level, run.row, position, depth)
        depth += 1


@helper
def _ask_for_row(
    table: int, column: Any, address: int, row: int, position: int, depth: int
) -> bool:
    """Ask for what lies behind `depth` levels of offsets. Returns whether there is more below.

    The offsets have not been checked yet, so they are followed only while they stay in bounds.
    """
    low, high = row, row + 1
    while True:
        level = level_at(address)
        address += LEVEL_BYTES
        is_stored = level.kind != levels.ABSENT and level.kind != levels.EMPTY
        if not (is_stored and 0 <= low < high <= level.length):
            return False
        if level.validity and depth == 0:
            ask_for_pages(level.validity + (low >> 3), level.validity + ((high + 7) >> 3))

        if level.kind == levels.REPEAT:
            low, high = low * level.width, high * level.width
        elif level.kind == levels.SHAPES:
            if depth == 0:
                _ask_for_bytes(
                    level, low * level.rank * level.width, high * level.rank * level.width
                )
        elif level.kind == levels.OFFSETS:
            if depth == 0:
                _ask_for_bytes(level, low * level.width, (high + 1) * level.width)
                return True
            low, high = (
                number_at(level.data, level.width, low),
                number_at(level.data, level.width, high),
            )
            depth -= 1
        elif level.kind != levels.PACKED:
            break

    if depth == 0 and level.kind == levels.BITS:
        _ask_for_bytes(level, low >> 3, (high + 7) >> 3)
    elif depth == 0 and level.kind == levels.VALUES:
        start, end = wanted_bytes(table, column, position, low * level.width, high * level.width)
        _ask_for_bytes(level, start, end)
    return False


@helper
def _ask_for_bytes(level: Any, start: int, stop: int) -> None:
    """Bytes that are still to be checked need their whole blocks, and the sums of those."""
    if start < stop and not is_checked(level, start, stop - start):
        first, last = start >> BLOCK_BITS, (stop - 1) >> BLOCK_BITS
        ask_for_pages(sum_address(level, first), sum_address(level, last + 1))
        start, stop = first << BLOCK_BITS, min((last + 1) << BLOCK_BITS, level.size)
    ask_for_pages(level.data + start, level.data + stop)
