"""Decoding packed varints of up to four bytes, such as tokens, with the vectors of any CPU.

Each step takes the varints that start in a chunk of eight bytes. A table says where those start.
Each of eight lanes takes the four bytes from its varint's start, drops the bytes that belong to
later varints, and joins the groups of seven bits.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ragbag.formats.tfrecord.kernels.wide_varints import TARGET_AHEAD, WINDOW
from ragbag.formats.tfrecord.kernels.wire import MORE_IN_EACH_BYTE, SQUEEZE_MASKS
from ragbag.kernels.jit import helper
from ragbag.kernels.memory import (
    I8,
    I32,
    I64,
    WORD,
    count_ones,
    high_bits,
    operation,
    pointer,
    prefetch,
    shift_right,
    trailing_zeros,
)
from ragbag.kernels.span import Span

LANES, LANE_BYTES = 8, 4
CHUNK, CHUNK_BITS = LANES, 2**LANES - 1
STRIDE = WINDOW - (LANES - 1) * LANE_BYTES + LANE_BYTES
"""The bytes of a window that are decoded. A step stores all its lanes, used or not, and this leaves
enough varints in the rest of the window for the target to have room for that."""

SOURCE, HALVES = ir.VectorType(I8, 2 * CHUNK), ir.VectorType(I32, LANES)
PLACES, WORDS = ir.VectorType(I8, LANES * LANE_BYTES), ir.VectorType(I64, LANES)


@helper
def decode_leading(packed: Span, target: int) -> tuple[int, Span]:
    """Decode up to the first long varint, or nearly to the end. Returns the count and the rest."""
    window, count, starts = packed.start, 0, 1
    while packed.end - window >= WINDOW:
        more = high_bits(window)
        starts |= ~more << 1
        two_more = more & shift_right(more, 1)
        if two_more & shift_right(two_more, 2):
            break
        for chunk in range(window, window + STRIDE, CHUNK):
            prefetch(target + WORD * count + TARGET_AHEAD)
            _store_eight(target + WORD * count, chunk, starts & CHUNK_BITS)
            count, starts = count + count_ones(starts & CHUNK_BITS), shift_right(starts, CHUNK)
        window += STRIDE
    return count, Span(window + trailing_zeros(starts), packed.end)


def _places_table(module: Any) -> Any:
    """For each mask of the starts in a chunk, the places of the bytes that the lanes take."""
    if table := module.globals.get("short_varint_places"):
        return table
    is_start = np.arange(2**CHUNK)[:, None] >> np.arange(CHUNK) & 1
    places = np.argsort(-is_start, kind="stable")[..., None] + np.arange(LANE_BYTES)
    kind = ir.ArrayType(I8, places.size)
    table = ir.GlobalVariable(module, kind, "short_varint_places")
    table.initializer = kind(bytearray(places.astype(np.uint8)))
    table.linkage, table.global_constant, table.align = "internal", True, PLACES.count
    return table


def _each(bits: int) -> Any:
    return HALVES([bits & 0xFFFFFFFF] * LANES)


@operation(3, types.void)
def _store_eight(builder: Any, target: Any, chunk: Any, starts: Any) -> None:
    source = builder.load(pointer(builder, chunk, SOURCE), align=1)
    table = builder.bitcast(_places_table(builder.module), PLACES.as_pointer())
    places, picked = builder.load(builder.gep(table, [starts])), PLACES(None)
    places = builder.and_(places, PLACES([SOURCE.count - 1] * PLACES.count))  # LLVM must know this
    for byte in map(I32, range(PLACES.count)):  # LLVM makes one shuffle instruction of this loop
        value = builder.extract_element(source, builder.extract_element(places, byte))
        picked = builder.insert_element(picked, value, byte)

    lanes = builder.bitcast(picked, HALVES)
    ends = builder.and_(builder.not_(lanes), _each(MORE_IN_EACH_BYTE))
    lanes = builder.and_(lanes, builder.sub(ends, _each(1)))
    for shift, (kept, filled) in enumerate(SQUEEZE_MASKS[:2], 1):
        moved = builder.and_(builder.lshr(lanes, _each(shift)), _each(filled))
        lanes = builder.or_(builder.and_(lanes, _each(kept)), moved)
    builder.store(builder.zext(lanes, WORDS), pointer(builder, target, WORDS), align=1)
