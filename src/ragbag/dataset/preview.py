"""The first values of a dataset, for people to look at."""

from __future__ import annotations

import html
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ragbag.errors import Error
from ragbag.source import Change, Request, Source

SHOWN_NUMBERS, SHOWN_ITEMS, SHOWN_CHARACTERS = 12, 3, 72
SHOWN_RECORDS, SHOWN_FIELDS = 5, 40


def preview(value: Any) -> str:
    """The start of a value, on one line."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > SHOWN_NUMBERS or not value.size:
            more = " ..." if value.size else ""
            return f"[{' '.join(map(str, value.flat[:SHOWN_NUMBERS]))}{more}]"
        each = {"all": str}  # the shortest digits that give the value back
        text = np.array2string(np.asarray(value), sys.maxsize, formatter=each)  # type: ignore[arg-type]
        return " ".join(text.split())
    if isinstance(value, list):
        more = ", ..." if len(value) > SHOWN_ITEMS else ""
        return f"[{', '.join(map(preview, value[:SHOWN_ITEMS]))}{more}]"
    text = repr(value[:SHOWN_CHARACTERS] if isinstance(value, bytes | str) else value)
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."


def html_table(source: Source) -> str:
    """The fields and the first records. All that comes from the data is escaped."""
    fields = dict(list(source.schema.items())[:SHOWN_FIELDS])
    caption = f"ragbag.Dataset: {len(source):,} records, {len(source.schema):,} fields"
    rows = [_row("th", ["", *fields]), _row("td", ["", *map(str, fields.values())])]
    try:
        for number, values in enumerate(_first_records(source, list(fields))):
            rows.append(_row("td", [str(number), *map(preview, values)]))
    except Error as error:
        caption += f". The first records cannot be read: {error}"
    # The classes keep MathJax from taking dollar signs in the data for formulas.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<caption>{html.escape(caption)}</caption>{''.join(rows)}</table>"


def _first_records(source: Source, names: list[str]) -> Iterable[tuple[Any, ...]]:
    count, narrow = min(len(source), SHOWN_RECORDS), source.rebuilt(Change(names))
    request = Request.for_batch(np.arange(count))
    if narrow.facts.can_slice:  # a value may be larger than memory
        lengths = np.min([narrow.lengths(name, request.indices) for name in names], axis=0)
        if (lengths > SHOWN_NUMBERS).all():
            request.slices = np.tile([0, SHOWN_NUMBERS + 1], (count, 1))
    batch = narrow.read(request)[0]
    return zip(*(batch[name] for name in names), strict=True)


def _row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
