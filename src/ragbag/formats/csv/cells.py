"""The type of a column of CSV cells. It is a number only if nothing is lost by that."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ragbag.formats.csv import kernels
from ragbag.formats.text.column_types import BOOL, EXACT_FLOATS, FLOAT, INTEGER, TEXT, UNSIGNED
from ragbag.kernels.memory import address_of

NUMBER = r"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|(?i:inf|infinity|nan))$"
WHOLE = r"^[+-]?[0-9]+$"
LEADING_ZERO = r"^(-?0[0-9]|\+[0-9]{7})"
"""Such as a postal code or a telephone number."""

LOCAL_NUMBER = r"^[-+(\x{2212}]?\p{Nd}+([,\x{a0}\x{202f}' .]\p{Nd}{3})*([.,]\p{Nd}+)?[-)]?$"
"""With a decimal comma, groups of thousands, or a sign as accountants or typesetters write it."""

THOUSANDS_WITH_POINT = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
BELOW_A_THOUSAND = r"^-?[0-9]{1,3}$"

MISSING = pa.array(
    [each for each in pyarrow.csv.ConvertOptions().null_values if "nan" not in each.lower()]
)
"""Such as NA and null. They stand for a missing value only among numbers and bools."""

BOOLS = pa.array(["true", "false"])


def is_number(text: str) -> bool:
    return bool(re.match(NUMBER, text))


def _all_match(cells: Any, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern)).as_py() is not False


def plain(cells: Any) -> Any:
    """Without the spaces around them, and with nulls for the words that mean one."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, MISSING), pa.scalar(None, TEXT), cells)


def _evident_type(cells: Any) -> Any:
    """The type of numbers as programs write them, which is quick to see. Otherwise None."""
    if cells.offset:  # the kernel begins at the start of the buffers
        return None
    _, offsets, data = (np.frombuffer(each or b"", np.uint8) for each in cells.buffers())
    forms, empty = kernels.forms_of(address_of(data), address_of(offsets), len(cells))
    if empty != cells.null_count or empty == len(cells):  # "" is no null, and nulls show no type
        return None
    if not forms & ~(kernels.EMPTY | kernels.SHORT | kernels.LONG):
        return INTEGER
    return None if forms & (kernels.LONG | kernels.OTHER) else FLOAT


def typed(cells: Any, *, is_declared: bool) -> Any:
    """The cells as numbers, bools or nulls, or None if they are text.

    Leading zeros and very many digits make them text, unless a number `is_declared`.
    """
    if (evident := _evident_type(cells)) is not None:
        return cells.cast(evident)
    cells = plain(cells)
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    is_whole = _all_match(cells, WHOLE)
    if not (is_whole or _all_match(cells, NUMBER)):
        lower = pc.ascii_lower(cells.drop_null())
        return pc.ascii_lower(cells).cast(BOOL) if pc.all(pc.is_in(lower, BOOLS)).as_py() else None
    if not is_declared and pc.any(pc.match_substring_regex(cells, LEADING_ZERO)).as_py():
        return None
    if is_whole:
        for kind in (INTEGER, UNSIGNED):
            try:
                return pc.ascii_ltrim(cells, "+").cast(kind)
            except pa.ArrowInvalid:
                continue
    floats = cells.cast(FLOAT)
    large = cells.filter(pc.greater_equal(pc.abs(floats), float(EXACT_FLOATS)))
    loses_digits = pc.any(pc.match_substring_regex(large, WHOLE)).as_py()
    return None if loses_digits and not is_declared else floats


def first_not_number(cells: Any) -> int | None:
    row = pc.index(pc.match_substring_regex(plain(cells), NUMBER), False).as_py()
    return None if row < 0 else int(row)


def first_ambiguous_point(cells: Any) -> int | None:
    """The first cell that is like 1.200, if every point among them could separate thousands."""
    cells = plain(cells)
    row = pc.index(pc.match_substring_regex(cells, THOUSANDS_WITH_POINT), True).as_py()
    may_be_whole = _all_match(cells, f"{THOUSANDS_WITH_POINT}|{BELOW_A_THOUSAND}")
    return int(row) if row >= 0 and may_be_whole else None


def look_like_numbers(cells: Any) -> bool:
    """Whether most of a column of text is numbers, however they are written."""
    cells = plain(cells).drop_null()
    matches = pc.match_substring_regex(cells, f"{NUMBER}|{LOCAL_NUMBER}")
    return bool(2 * (pc.sum(matches).as_py() or 0) > len(cells))
