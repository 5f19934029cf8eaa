"""From the indices of a combined dataset to those of its parts."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import (
    I64,
    last_not_above,
    operation,
    set_word,
    struct,
    word_at,
)
from ragbag.kernels.splitmix import GOLDEN

# Fractions are unsigned, in units of 2**-64.
SHARE, share_at = struct(
    "before",  # the fraction that goes to earlier parts, where the parts are halved at this one
    "start",
    "size",
    "whole",  # the draws that make whole passes over the part
    "stride",  # the records for each further draw: a whole number,
    "stride_fraction",  # and a fraction
)
SHARE_BYTES = SHARE.itemsize

FEW_PARTS = 6


@operation(2)
def _times_fraction(context: Any, builder: Any, number: Any, fraction: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(number, wide), builder.zext(fraction, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


@inline
def _stretch_start(share: Any, draw: int) -> int:
    start: int = draw * share.stride + _times_fraction(draw, share.stride_fraction)
    return start


@kernel
def interleave(indices: int, count: int, shares: int, parts: int, found: int) -> None:
    """Turn positions in a mix into indices among its parts, end to end.

    The parts are halved again and again, and positions are dealt evenly between the two halves.
    """
    for entry in range(count):
        draw, low, high = word_at(indices, entry), 0, parts
        while high - low > 1:
            middle = (low + high) >> 1
            fraction = share_at(shares + middle * SHARE_BYTES).before
            earlier = _times_fraction(draw, fraction)
            # All ones or all zeros: a branch here would be mispredicted half the time.
            is_earlier = earlier - _times_fraction(draw + 1, fraction)
            draw = (earlier & is_earlier) | ((draw - earlier) & ~is_earlier)
            high += (middle - high) & is_earlier
            low += (middle - low) & ~is_earlier
        share = share_at(shares + low * SHARE_BYTES)
        if draw >= share.whole:
            # A last, partial pass takes one record from each stretch. Always taking the first
            # would be biased on data whose classes alternate.
            draw -= share.whole
            first = _stretch_start(share, draw)
            width = _stretch_start(share, draw + 1) - first
            draw = first + _times_fraction(width, draw * GOLDEN)
        elif draw >= share.size:
            draw %= share.size
        set_word(found, entry, share.start + draw)


@kernel
def sort_by_part(
    indices: int, count: int, starts: int, parts: int, stops: int, rows: int, inner: int
) -> None:
    """Group indices by part: where each one stood, and its index inside its part.

    `stops` comes as zeros, and leaves with the end of each part's group. `rows` and `inner`
    need one spare word at their ends.
    """
    if parts <= FEW_PARTS:  # a pass for each is quicker, as no step waits for a counter in memory
        place = 0
        for part in range(parts):
            start, stop = word_at(starts, part), word_at(starts, part + 1)
            for entry in range(count):
                index = word_at(indices, entry)
                set_word(rows, place, entry)
                set_word(inner, place, index - start)
                place += (start <= index) & (index < stop)
            set_word(stops, part, place)
        return
    for entry in range(count):
        part = last_not_above(starts, parts, word_at(indices, entry))
        set_word(stops, part, word_at(stops, part) + 1)
    total = 0
    for part in range(parts):
        size = word_at(stops, part)
        set_word(stops, part, total)
        total += size
    for entry in range(count):
        index = word_at(indices, entry)
        part = last_not_above(starts, parts, index)
        place = word_at(stops, part)
        set_word(stops, part, place + 1)
        set_word(rows, place, entry)
        set_word(inner, place, index - word_at(starts, part))
