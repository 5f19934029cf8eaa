"""Crop, resize and mirror uint8 pixels in one pass, with an antialiased bilinear filter.

It is Pillow's BILINEAR filter with 8-bit weights, so that a weighted sum fits 16 bits, and one
64-bit multiplication weighs all the channels of a pixel.
"""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir
from numba import types

from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    load_i64,
    operation,
    pointer,
    set_word,
    store_i64,
    word_at,
)

BITS = 8
ONE, HALF = 1 << BITS, 1 << BITS - 1
HALF_IN_EACH_LANE = HALF * 0x0001_0001_0001_0001
LANE_BYTES, MAX_CHANNELS = 2, 4


def _elements(bits: int) -> tuple[Any, Any]:
    """`word_at` and `set_word` for narrower unsigned values."""
    kind = ir.IntType(bits)

    def get(context: Any, builder: Any, table: Any, index: Any) -> Any:
        value = builder.load(builder.gep(pointer(builder, table, kind), [index]), align=1)
        return builder.zext(value, index.type)

    def put(context: Any, builder: Any, table: Any, index: Any, value: Any) -> None:
        where = builder.gep(pointer(builder, table, kind), [index])
        builder.store(builder.trunc(value, kind), where, align=1)

    return operation(2)(get), operation(3, types.void)(put)


byte_at, set_byte = _elements(8)
lane_at, set_lane = _elements(16)


def room_for(height: int, width: int, rows: int, columns: int) -> int:
    """The working memory that `resize` needs, in bytes."""
    filters = 2 * (height + width) + 4 * (rows + columns)
    return WORD * (filters + width + columns + 4)


@kernel
def resize(
    source: int,
    source_rows: int,
    source_columns: int,
    channels: int,
    top: float,
    left: float,
    height: float,
    width: float,
    target: int,
    rows: int,
    columns: int,
    flip: bool,
    room: int,
) -> None:
    """Only the pixels that the box touches are used."""
    first_row, used_rows = _touched(top, height, source_rows)
    first_column, used_columns = _touched(left, width, source_columns)
    down = room
    down_taps = _make_filters(down, top - first_row, height, used_rows, rows, False)
    across = down + WORD * rows * (1 + down_taps)
    taps = _make_filters(across, left - first_column, width, used_columns, columns, flip)
    blended = across + WORD * columns * (1 + taps)
    line = blended + WORD * (used_columns + 1)

    stride, pixel_bytes = source_columns * channels, LANE_BYTES * channels
    corner = source + first_row * stride + first_column * channels
    for row in range(rows):
        weights = down + WORD * row * (1 + down_taps)
        start = corner + word_at(weights, 0) * stride
        _blend_rows(blended, start, stride, used_columns * channels, weights + WORD, down_taps)
        if taps == 2:  # with a constant count, the compiler unrolls the sum
            _blend_columns(line, blended, pixel_bytes, columns, across, 2)
        elif taps == 3:
            _blend_columns(line, blended, pixel_bytes, columns, across, 3)
        elif taps == 4:
            _blend_columns(line, blended, pixel_bytes, columns, across, 4)
        else:
            _blend_columns(line, blended, pixel_bytes, columns, across, taps)
        out = target + row * columns * channels
        for value in range(columns * channels):
            set_byte(out, value, lane_at(line, value) >> BITS)


@inline
def _touched(start: float, extent: float, size: int) -> tuple[int, int]:
    first = max(0, min(int(start), size - 1))
    return first, max(1, min(math.ceil(start + extent), size) - first)


@helper
def _make_filters(
    filters: int, start: float, extent: float, size: int, count: int, flip: bool
) -> int:
    """For each of `count` outputs: its first input, then its weights. Returns how many weights."""
    step = min(extent, size) / count
    reach = max(step, 1.0)
    taps = min(math.ceil(2 * reach), size)
    for output in range(count):
        centre = start + (output + 0.5) * step - 0.5
        first = max(0, min(math.floor(centre - reach) + 1, size - taps))
        entry = filters + WORD * (1 + taps) * (count - 1 - output if flip else output)
        set_word(entry, 0, first)
        total = 0.0
        for tap in range(taps):
            total += max(0.0, reach - abs(first + tap - centre))
        # Rounding the running sum makes the weights add up to exactly ONE.
        running, given, scale = 0.0, 0, ONE / total
        for tap in range(taps):
            running += max(0.0, reach - abs(first + tap - centre))
            weight = int(running * scale + 0.5) - given
            set_word(entry, 1 + tap, weight)
            given += weight
    return taps


@inline
def _blend_rows(lanes: int, row: int, stride: int, count: int, weights: int, taps: int) -> None:
    weight = word_at(weights, 0)
    for value in range(count):
        set_lane(lanes, value, HALF + weight * byte_at(row, value))
    for tap in range(1, taps):
        row, weight = row + stride, word_at(weights, tap)
        for value in range(count if weight else 0):
            set_lane(lanes, value, lane_at(lanes, value) + weight * byte_at(row, value))
    for value in range(count + MAX_CHANNELS):
        set_lane(lanes, value, lane_at(lanes, value) >> BITS)


@inline
def _blend_columns(
    line: int, lanes: int, pixel_bytes: int, count: int, filters: int, taps: int
) -> None:
    """Each store spills into the next pixel, whose own store then mends it."""
    for _ in range(count):
        pixel, total = lanes + word_at(filters, 0) * pixel_bytes, HALF_IN_EACH_LANE
        for tap in range(taps):
            total += word_at(filters, 1 + tap) * load_i64(pixel + tap * pixel_bytes)
        store_i64(line, total)
        line, filters = line + pixel_bytes, filters + WORD * (1 + taps)
