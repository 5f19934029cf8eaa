"""A range of memory as one value, so that a start cannot be mistaken for an end or a size."""

from __future__ import annotations

from typing import NamedTuple

from ragbag.kernels.jit import inline


class Span(NamedTuple):
    """The bytes from the address `start` up to, but not including, the address `end`."""

    start: int
    end: int


EMPTY = Span(0, 0)


@inline
def span_at(address: int, size: int) -> Span:
    return Span(address, address + size)


@inline
def size_of(span: Span) -> int:
    return span.end - span.start


@inline
def skip(span: Span, count: int) -> Span:
    """What follows the first `count` bytes, which the span must have."""
    return Span(span.start + count, span.end)
