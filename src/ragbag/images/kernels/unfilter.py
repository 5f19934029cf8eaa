"""Undoing PNG's row filters (PNG specification, section 9)."""

from __future__ import annotations

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import copy_bytes, load_u8, store_u8
from ragbag.kernels.status import OK

NONE, SUB, UP, AVERAGE, PAETH = range(5)
UNKNOWN_FILTER = 1


@kernel
def unfilter(target: int, source: int, rows: int, row_bytes: int, pixel_bytes: int) -> int:
    """Each source row is a filter's number and `row_bytes`."""
    for row in range(rows):
        out, line = target + row * row_bytes, source + row * (row_bytes + 1) + 1
        kind = load_u8(line - 1)
        if kind > PAETH:
            return UNKNOWN_FILTER
        if kind == NONE:
            copy_bytes(out, line, row_bytes)
            continue
        for byte in range(row_bytes):
            has_left = byte >= pixel_bytes
            left = load_u8(out + byte - pixel_bytes) if has_left else 0
            above = load_u8(out + byte - row_bytes) if row else 0
            guess = left if kind == SUB else above if kind == UP else left + above >> 1
            if kind == PAETH:
                corner = load_u8(out + byte - row_bytes - pixel_bytes) if row and has_left else 0
                guess = _paeth(left, above, corner)
            store_u8(out + byte, load_u8(line + byte) + guess)
    return OK


@inline
def _paeth(left: int, above: int, corner: int) -> int:
    """The neighbour nearest to `left + above - corner`, chosen with no branch to mispredict."""
    from_left, from_above = abs(above - corner), abs(left - corner)
    from_corner = abs(left + above - 2 * corner)
    other = above ^ (above ^ corner) & (from_corner - from_above) >> 63
    return left ^ (left ^ other) & (min(from_above, from_corner) - from_left) >> 63
