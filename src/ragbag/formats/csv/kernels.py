"""The rows of CSV text, and whether its cells are numbers.

pyarrow cannot be left to find the rows, as it silently takes a stray quote for the start of a cell.
"""

from __future__ import annotations

from ragbag.formats.text.kernels import (
    LINE_FEED,
    QUOTE,
    RETURN,
    SPACE,
    is_space,
    line_end,
    next_of,
)
from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import load_i32, load_u8, struct
from ragbag.kernels.status import OK

UNFINISHED, STRAY_QUOTE = range(1, 3)
MINUS, PLUS, POINT, ZERO, LOWER_E, UPPER_E = b"-+.0eE"

# The forms of a cell, each a bit. Only a SHORT whole number is sure to be exact as a float.
EMPTY, SHORT, LONG, DECIMAL, OTHER = (1 << bit for bit in range(5))
SHORT_DIGITS, LONG_DIGITS = 15, 18

SCAN, scan_at = struct(
    "data",
    "size",
    "is_last",
    "separator",
    "has_quotes",
    "has_spaces",  # a space follows each separator
    "rows",
    "row_room",
    "row_count",
    "used",
    "has_gaps",  # more than line ends lies between the rows
)
ROW, row_at = struct("start", "end", "status", "cells")
"""Places count from the start of the data. A row includes the first byte of its line end."""

ROW_BYTES = ROW.itemsize


@inline
def _quoted_end(at: int, end: int) -> tuple[int, int]:
    """The address after the closing quote of the cell whose opening one is at `at`."""
    while True:
        at = next_of(at + 1, end, QUOTE, QUOTE, QUOTE) + 1
        if at > end:
            return UNFINISHED, end
        if at == end or load_u8(at) != QUOTE:
            return OK, at


@inline
def _row_end(address: int, at: int) -> tuple[int, int, int]:
    """The address of the row's line end, or of the data's end, and its number of cells."""
    scan = scan_at(address)
    end, separator, cells = scan.data + scan.size, scan.separator, 1
    while True:
        while scan.has_spaces and cells > 1 and at < end and load_u8(at) == SPACE:
            at += 1
        after_quote = at
        is_quoted = scan.has_quotes and at < end and load_u8(at) == QUOTE
        if is_quoted:
            status, after_quote = _quoted_end(at, end)
            if status != OK:
                return status, end, cells
        at = next_of(after_quote, end, separator, LINE_FEED, RETURN)
        if is_quoted and at > after_quote:
            return STRAY_QUOTE, at, cells
        if at == end or load_u8(at) != separator:
            return OK, at, cells
        at += 1
        cells += 1


@inline
def _is_blank(start: int, stop: int, separator: int) -> bool:
    """As the empty rows of a spreadsheet are."""
    while start < stop and (is_space(load_u8(start)) or load_u8(start) == separator):
        start += 1
    return start == stop


@kernel
def scan_csv(address: int) -> int:
    """Note the rows that are not blank, until the data or the room ends.

    A row whose quotes are wrong is taken to end with its first line.
    """
    scan = scan_at(address)
    at, end = scan.data, scan.data + scan.size
    while at < end and scan.row_count < scan.row_room:
        status, stop, cells = _row_end(address, at)
        if stop == end and not scan.is_last:
            break
        if status != OK:
            stop = line_end(at, end)
            if stop == end and not scan.is_last:
                break
        following = min(stop + 1, end)
        if _is_blank(at, stop, scan.separator):
            scan.has_gaps |= stop > at
        else:
            row = row_at(scan.rows + ROW_BYTES * scan.row_count)
            row.start, row.end = at - scan.data, following - scan.data
            row.status, row.cells = status, cells
            scan.row_count += 1
        at = following
    scan.used = at - scan.data
    return OK


@inline
def _past_digits(at: int, end: int) -> int:
    while at < end and 0 <= load_u8(at) - ZERO < 10:
        at += 1
    return at


@inline
def _form(at: int, end: int) -> int:
    """A number has a form of its own only if it is written as JSON would have it."""
    if at == end:
        return EMPTY
    first = at + (load_u8(at) == MINUS)
    at = _past_digits(first, end)
    digits = at - first
    if not digits or (digits > 1 and load_u8(first) == ZERO):
        return OTHER
    if at == end:
        return SHORT if digits <= SHORT_DIGITS else LONG if digits <= LONG_DIGITS else OTHER
    if load_u8(at) == POINT:
        at = _past_digits(at + 1, end)
    if at + 1 < end and (load_u8(at) == LOWER_E or load_u8(at) == UPPER_E):
        first = at + 1 + (load_u8(at + 1) == MINUS or load_u8(at + 1) == PLUS)
        at = _past_digits(first, end) if first < end else at
    return DECIMAL if at == end else OTHER


@kernel
def forms_of(data: int, offsets: int, count: int) -> tuple[int, int]:
    """The forms that these cells have, up to the first OTHER, and how many are EMPTY."""
    forms = empty = 0
    for cell in range(count):
        form = _form(data + load_i32(offsets + 4 * cell), data + load_i32(offsets + 4 * cell + 4))
        forms, empty = forms | form, empty + (form == EMPTY)
        if form == OTHER:
            break
    return forms, empty
