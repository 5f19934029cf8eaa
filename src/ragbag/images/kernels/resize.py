"""Crop, resize and mirror uint8 pixels in one pass, with an antialiased bilinear filter.

It is Pillow's BILINEAR filter with 8-bit weights, so that a weighted sum fits 16 bits. Blending
rows suits vector registers and blending columns does not, so each band of rows is transposed,
blended as rows once more, and transposed back.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    I8,
    I32,
    I64,
    WORD,
    copy_bytes,
    operation,
    pointer,
    prefetch_range,
    set_word,
    spread,
    word_at,
)

BITS = 8
ONE = 1 << BITS
BAND, MAX_CHANNELS = 16, 4
VECTOR = BAND * MAX_CHANNELS
"""The bytes blended at once. If the box has fewer in a row, this many past the source are read."""


@operation(5, types.void)
def _blend(builder: Any, target: Any, source: Any, stride: Any, weights: Any, taps: Any) -> None:
    """Store the weighted sum of `taps` vectors that lie `stride` apart."""
    narrow, wide = ir.VectorType(I8, VECTOR), ir.VectorType(ir.IntType(16), VECTOR)

    def term(tap: Any) -> Any:
        row = builder.add(source, builder.mul(stride, tap))
        values = builder.zext(builder.load(pointer(builder, row, narrow), align=1), wide)
        weight = builder.load(builder.gep(pointer(builder, weights, I64), [tap]), align=1)
        return builder.mul(values, spread(builder, weight, values))

    half = wide([ONE // 2] * VECTOR)
    total = cgutils.alloca_once_value(builder, half)
    # Enlarging always takes two taps, and for so few a loop would cost as much as the sums.
    with builder.if_else(builder.icmp_signed("==", taps, I64(2))) as (pair, other):
        with pair:
            builder.store(builder.add(half, builder.add(term(I64(0)), term(I64(1)))), total)
        with other, cgutils.for_range(builder, taps) as loop:
            builder.store(builder.add(builder.load(total), term(loop.index)), total)
    result = builder.trunc(builder.lshr(builder.load(total), wide([BITS] * VECTOR)), narrow)
    builder.store(result, pointer(builder, target, narrow), align=1)


@operation(3, types.void)
def _turn(builder: Any, target: Any, source: Any, stride: Any) -> None:
    """Transpose BAND rows of VECTOR bytes, which lie `stride` apart, into VECTOR lines of BAND."""
    wide, line = ir.VectorType(I8, VECTOR), ir.VectorType(I8, BAND)
    rows = [builder.load(_at(builder, source, stride, row, wide), align=1) for row in range(BAND)]
    for number, lines in enumerate(_transposed_squares(builder, rows)):
        for first in range(0, VECTOR, BAND):
            part = builder.shuffle_vector(lines, lines, _mask(range(first, first + BAND)))
            builder.store(part, _at(builder, target, I64(BAND), first + number, line), align=1)


@operation(3, types.void)
def _turn_back(builder: Any, target: Any, stride: Any, source: Any) -> None:
    """The inverse of `_turn`."""
    wide, line = ir.VectorType(I8, VECTOR), ir.VectorType(I8, BAND)
    vectors = []
    for number in range(BAND):
        places = [_at(builder, source, I64(BAND), n, line) for n in range(number, VECTOR, BAND)]
        parts = [builder.load(place, align=1) for place in places]
        while len(parts) > 1:
            both = _mask(range(2 * parts[0].type.count))
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.shuffle_vector(*pair, both) for pair in pairs]
        vectors += parts
    for row, vector in enumerate(_transposed_squares(builder, vectors)):
        builder.store(vector, _at(builder, target, stride, row, wide), align=1)


def _transposed_squares(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose each square of BAND by BAND bytes in BAND vectors, by four perfect shuffles."""
    half, squares = BAND // 2, range(0, VECTOR, BAND)
    masks = [
        _mask(s + lane + other for s in squares for lane in lanes for other in (0, VECTOR))
        for lanes in (range(half), range(half, BAND))
    ]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
    return rows


def _mask(lanes: Iterable[int]) -> Any:
    chosen = list(lanes)
    return ir.VectorType(I32, len(chosen))(chosen)


def _at(builder: Any, start: Any, stride: Any, number: int, kind: Any) -> Any:
    return pointer(builder, builder.add(start, builder.mul(stride, I64(number))), kind)


@inline
def scratch_bytes(height: int, width: int, rows: int, columns: int) -> int:
    """The working memory that `resize` needs, in bytes."""
    filters = 2 * (height + width) + 4 * (rows + columns)
    return WORD * filters + VECTOR + 3 * BAND * (max(width, columns) * MAX_CHANNELS + 2 * VECTOR)


@helper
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
    scratch: int,
) -> None:
    """Only the pixels that the box touches are used."""
    first_row, used_rows = _touched(top, height, source_rows)
    first_column, used_columns = _touched(left, width, source_columns)
    down = scratch
    down_taps = _make_filters(down, top - first_row, height, used_rows, rows, False)
    across = down + WORD * rows * (1 + down_taps)
    taps = _make_filters(across, left - first_column, width, used_columns, columns, flip)
    pitch = (max(used_columns, columns) * channels & -VECTOR) + 2 * VECTOR
    band = (across + WORD * columns * (1 + taps) & -VECTOR) + VECTOR
    turned, blended = band + BAND * pitch, band + 2 * BAND * pitch

    stride, pixel_bytes, row_bytes = source_columns * channels, BAND * channels, columns * channels
    corner = source + first_row * stride + first_column * channels
    last_vector = max(0, used_columns * channels - VECTOR)  # it overlaps the one before it
    for band_top in range(0, rows, BAND):
        band_rows = min(BAND, rows - band_top)
        for row in range(band_rows):
            entry = down + WORD * (band_top + row) * (1 + down_taps)
            start = corner + word_at(entry, 0) * stride
            prefetch_range(target + (band_top + row) * row_bytes, row_bytes)
            for next_byte in range(0, used_columns * channels, VECTOR):
                byte = min(next_byte, last_vector)
                _blend(band + row * pitch + byte, start + byte, stride, entry + WORD, down_taps)
        for byte in range(0, used_columns * channels, VECTOR):
            _turn(turned + byte * BAND, band + byte, pitch)
        for column in range(columns):  # each store spills into the next pixel, which mends it
            entry = across + WORD * column * (1 + taps)
            start = turned + word_at(entry, 0) * pixel_bytes
            _blend(blended + column * pixel_bytes, start, pixel_bytes, entry + WORD, taps)
        band_target = target + band_top * row_bytes
        if band_rows == BAND and row_bytes >= VECTOR:
            for next_byte in range(0, row_bytes, VECTOR):
                byte = min(next_byte, row_bytes - VECTOR)
                _turn_back(band_target + byte, row_bytes, blended + byte * BAND)
            continue
        for byte in range(0, row_bytes, VECTOR):  # whole vectors would not fit the target
            _turn_back(band + byte, pitch, blended + byte * BAND)
        for row in range(band_rows):
            copy_bytes(band_target + row * row_bytes, band + row * pitch, row_bytes)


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
