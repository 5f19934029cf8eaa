"""Searching text for the few bytes that give it its structure."""

from __future__ import annotations

from ragbag.kernels.jit import inline
from ragbag.kernels.memory import (
    byte_comparison,
    load_u8,
    trailing_zeros,
)

TAB, LINE_FEED, RETURN, SPACE, QUOTE = b'\t\n\r "'
WIDTH = 32

places_of = byte_comparison("==", WIDTH)
"""A bit for each of the WIDTH bytes at an address, which is set if it equals a given byte."""


@inline
def next_of(at: int, end: int, one: int, two: int, three: int) -> int:
    """The address of the next byte that is one of these three, or else `end`."""
    while at + WIDTH <= end:
        places = places_of(at, one) | places_of(at, two) | places_of(at, three)
        if places:
            return at + trailing_zeros(places)
        at += WIDTH
    while at < end:
        byte = load_u8(at)
        if byte == one or byte == two or byte == three:
            break
        at += 1
    return at


@inline
def line_end(at: int, end: int) -> int:
    return next_of(at, end, LINE_FEED, RETURN, RETURN)


@inline
def is_space(byte: int) -> bool:
    return byte == SPACE or byte == LINE_FEED or byte == RETURN or byte == TAB
