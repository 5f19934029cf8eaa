"""From the indices of a combined dataset to those of its parts."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import (
    I64,
    WORD,
    fill_bytes,
    operation,
    set_word,
    struct,
    word_at,
)
from ragbag.kernels.splitmix import GOLDEN

# Fractions are unsigned, in units of 2**-64.
SHARE, share_at = struct(
    "start",  # of the part, among the parts end to end
    "size",
    "whole",  # the draws that make whole passes over the part
    "stride",  # the records for each further draw: a whole number,
    "stride_fraction",  # and a fraction
    "density",  # the further draws for each record, rounded down
    "shift",  # how many records further on they lie than in the first epoch
)
SHARE_BYTES = SHARE.itemsize

FEW_PARTS = 6


@operation(2)
def _times_fraction(builder: Any, number: Any, fraction: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(number, wide), builder.zext(fraction, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


@inline
def _stretch_start(share: Any, draw: int) -> int:
    start: int = draw * share.stride + _times_fraction(draw, share.stride_fraction)
    return start


@kernel
def interleave(positions: int, count: int, before: int, parts: int, found: int, draws: int) -> None:
    """For each position in a mix, find its part and how many draws from that part came before.

    The parts are halved again and again, and positions are shared evenly between the two halves.
    `before[k]` is the fraction that goes to the first half, where the second begins at part `k`.
    """
    for entry in range(count):
        draw, low, high = word_at(positions, entry), 0, parts
        while high - low > 1:
            middle = (low + high) >> 1
            fraction = word_at(before, middle)
            earlier = _times_fraction(draw, fraction)
            # All ones or all zeros: a branch here would be mispredicted half the time.
            is_earlier = earlier - _times_fraction(draw + 1, fraction)
            draw = (earlier & is_earlier) | ((draw - earlier) & ~is_earlier)
            high += (middle - high) & is_earlier
            low += (middle - low) & ~is_earlier
        set_word(found, entry, low)
        set_word(draws, entry, draw)


@inline
def _sampled(share: Any, draw: int) -> int:
    """The record for a draw of a last, partial pass, which takes one from each stretch.

    The draws are evenly spaced, and each epoch shifts all by one. So the records take turns, and
    none comes again before the rest have come.
    """
    place: int = _stretch_start(share, draw) + share.shift
    if place >= share.size:
        place -= share.size
    stretch = _times_fraction(place, share.density)
    while _stretch_start(share, stretch + 1) <= place:
        stretch += 1
    first = _stretch_start(share, stretch)
    width = _stretch_start(share, stretch + 1) - first
    # Each stretch is rotated by its own amount, or the sample would favour one of several classes
    # that alternate in the data.
    record = place + _times_fraction(width, stretch * GOLDEN)
    return record - width if record >= first + width else record


@kernel
def choose_records(parts: int, draws: int, count: int, shares: int) -> None:
    """Replace each draw from a part by an index among the parts end to end."""
    for entry in range(count):
        share, draw = share_at(shares + word_at(parts, entry) * SHARE_BYTES), word_at(draws, entry)
        if draw >= share.whole:
            draw = _sampled(share, draw - share.whole)
        elif draw >= share.size:
            draw %= share.size
        set_word(draws, entry, share.start + draw)


@kernel
def sort_by_part(
    indices: int, count: int, starts: int, parts: int, stops: int, rows: int, inner: int, found: int
) -> None:
    """Group indices by part: where each one stood, and its index inside its part.

    `stops` comes as zeros, and leaves with the end of each part's group. `found` is scratch space.
    `rows` and `inner` need one spare word at their ends.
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
    _find_parts(indices, count, starts, parts, found)
    for entry in range(count):
        part = word_at(found, entry)
        set_word(stops, part, word_at(stops, part) + 1)
    total = 0
    for part in range(parts):
        size = word_at(stops, part)
        set_word(stops, part, total)
        total += size
    for entry in range(count):
        part = word_at(found, entry)
        place = word_at(stops, part)
        set_word(stops, part, place + 1)
        set_word(rows, place, entry)
        set_word(inner, place, word_at(indices, entry) - word_at(starts, part))


@inline
def _find_parts(indices: int, count: int, starts: int, parts: int, found: int) -> None:
    """A binary search for each index. All take each step together, so none waits for its last."""
    fill_bytes(found, 0, WORD * count)
    while parts > 1:
        half = parts >> 1
        for entry in range(count):
            low = word_at(found, entry)
            is_before = (word_at(indices, entry) - word_at(starts, low + half)) >> 63
            set_word(found, entry, low + (half & ~is_before))
        parts -= half
