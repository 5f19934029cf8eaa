"""Reading integers that are written out in decimal, as a record's class is."""

from __future__ import annotations

from ragbag.formats.webdataset.kernels.members import read_digits
from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import load_u8, set_word, word_at
from ragbag.kernels.span import Span, size_of, skip
from ragbag.kernels.status import OK

SPACE, TAB, CARRIAGE_RETURN, PLUS, MINUS, ZERO, NINE = b" \t\r+-09"
NOT_AN_INTEGER = 1


@kernel
def parse_integers(text: int, offsets: int, count: int, values: int) -> tuple[int, int]:
    """A status and, after a failure, the row at fault. White space may surround each number."""
    for row in range(count):
        rest = _past_space(Span(text + word_at(offsets, row), text + word_at(offsets, row + 1)))
        sign = load_u8(rest.start) if size_of(rest) else SPACE
        if sign == PLUS or sign == MINUS:
            rest = skip(rest, 1)
        if not (size_of(rest) and ZERO <= load_u8(rest.start) <= NINE):
            return NOT_AN_INTEGER, row
        value, rest = read_digits(rest, 10)
        if size_of(_past_space(rest)):
            return NOT_AN_INTEGER, row
        set_word(values, row, -value if sign == MINUS else value)
    return OK, 0


@inline
def _past_space(span: Span) -> Span:
    while size_of(span):
        byte = load_u8(span.start)
        if byte != SPACE and not TAB <= byte <= CARRIAGE_RETURN:
            break
        span = skip(span, 1)
    return span
