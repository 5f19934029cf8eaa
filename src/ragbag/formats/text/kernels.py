"""Searching text for the few bytes that give it its structure."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ragbag.kernels.jit import inline
from ragbag.kernels.memory import I8, I64, load_u8, operation, pointer, trailing_zeros

TAB, LINE_FEED, RETURN, SPACE, QUOTE = b'\t\n\r "'
WIDTH = 32


@operation(2)
def places_of(builder: Any, address: Any, byte: Any) -> Any:
    """A bit for each of the WIDTH bytes at `address`, which is set if it equals `byte`."""
    line = ir.VectorType(I8, WIDTH)
    loaded = builder.load(pointer(builder, address, line), align=1)
    first = builder.insert_element(line(None), builder.trunc(byte, I8), I64(0))
    everywhere = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))
    equal = builder.icmp_unsigned("==", loaded, everywhere)
    return builder.zext(builder.bitcast(equal, ir.IntType(WIDTH)), I64)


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
