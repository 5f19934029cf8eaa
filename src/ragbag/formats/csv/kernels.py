"""The rows of CSV text. pyarrow takes a stray quote for the start of a cell, and says nothing."""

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
from ragbag.kernels.memory import load_u8, struct
from ragbag.kernels.status import OK

UNFINISHED, STRAY_QUOTE = range(1, 3)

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
