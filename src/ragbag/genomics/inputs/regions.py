"""Regions from a BED file or a list. All count from 0 and leave out their end."""

from __future__ import annotations

import decimal
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ragbag.arguments import whole_number
from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import ContigNames, PathLike, numbered_lines
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.schema.dtypes import Array

Regions: TypeAlias = PathLike | Iterable[Sequence[Any]]

REGION = np.dtype([("contig", "i4"), ("start", "i4"), ("end", "i4"), ("is_minus", "?")])

BED_COLUMNS = (0, 1, 2, 5)
"""Where the contig, start, end and strand are, unless a header line says otherwise."""
_HEADINGS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(chr(om(osome)?)?|contig|seq)[_ ]?(names?|id)?",
        r"(?!thick|cds|block).*(start|begin).*",
        r"(?!thick|cds|block).*(end|stop).*",
        "strand",
    )
]
_SPACED_NUMBER = re.compile(r"[0-9]+( [0-9]{3})+")
_STRANDS = {"+": False, ".": False, "*": False, "": False, "-": True}  # R writes * for neither
_TRACK_LINE = re.compile(r"(track|browser)(\s+[^\s\d]|$)")
_PLAIN_LINE = re.compile(
    r'([^\s#"]+)\t([0-9]{1,12})\t([0-9]{1,12})'
    r'(?:\t[^\t]*\t[^\t]*\t([-+.])(?:\t.*)?|(?:\t[^\t]*[^-+\s"]){0,2})'
)
"""A line as the BED standard has it, which needs none of the slower care."""
# Besides digits: 1,000 from a genome browser, 100.0 from pandas and 1e+05 from R. With more
# digits before an exponent, a spreadsheet or awk has rounded the number.
_POSITION = re.compile(
    r"[0-9]{1,12}(\.0)?|[0-9]{1,3}(,[0-9]{3}){1,3}|[0-9](\.[0-9]{1,3})?e\+0[3-9]"
)


def read_regions(regions: Regions, contigs: ContigNames) -> Array:
    if isinstance(regions, str | os.PathLike):
        source, rows = place(regions), _bed_rows(regions)
    elif isinstance(regions, Iterable) or hasattr(regions, "to_numpy"):
        source, rows = "regions", _listed_rows(regions)
    else:
        raise UsageError(f"regions must be a BED file or a list of rows, not {regions!r}.")

    def checked() -> Iterator[tuple[int, int, int, bool]]:
        for where, contig, start, end, strand in rows:
            where = source + where
            if not (type(start) is type(end) is int and -MAX_POSITION <= start <= end):
                start = whole_number(f"{where}: the start", start, -MAX_POSITION, MAX_POSITION)
            if not (type(end) is int and start <= end <= MAX_POSITION):
                end = whole_number(f"{where}: the end", end, start, MAX_POSITION)
            if not isinstance(strand, str) or strand not in _STRANDS:
                raise UsageError(f"{where}: the strand must be +, - or ., not {strand!r}.")
            yield contigs.number(contig, where), start, end, _STRANDS[strand]

    table = np.fromiter(checked(), REGION)
    if not len(table):
        raise UsageError(f"{source}: no region is listed.")
    return table


def _listed_rows(regions: Any) -> Iterator[tuple[str, str, Any, Any, Any]]:
    for number, row in enumerate(regions.to_numpy() if hasattr(regions, "to_numpy") else regions):
        if isinstance(row, str) or not hasattr(row, "__len__") or len(row) not in (3, 4):
            raise UsageError(
                f"regions[{number}]: expected (contig, start, end) or "
                f"(contig, start, end, strand), found {row!r}."
            )
        contig, start, end, strand = (*row, "+")[:4]
        yield f"[{number}]", str(contig), start, end, "" if strand is None else strand


def _bed_rows(path: PathLike) -> Iterator[tuple[str, str, int, int, str]]:
    places: tuple[int, ...] = BED_COLUMNS
    has_begun = False
    for number, line in numbered_lines(path, "BED file"):
        where = f", line {number}"
        if places == BED_COLUMNS and (plain := _PLAIN_LINE.fullmatch(line)):
            has_begun = True
            yield where, plain[1], int(plain[2]), int(plain[3]), plain[4] or ""
            continue
        columns = _columns(line.lstrip("# "))
        if _TRACK_LINE.match(line) or not any(columns):
            continue
        if not has_begun and (named := _header(columns, is_comment=line[0] == "#")):
            places = named
            continue
        if line[0] == "#":
            continue
        has_begun = True
        if len(columns) <= max(places[:3]):
            raise UsageError(
                f"{place(path)}{where}: expected a contig, a start and an end, with tabs or "
                f"spaces between them; found {line[:80]!r}."
            )
        contig, start, end, strand = (columns[at] if at < len(columns) else "" for at in places)
        span = _position(start, path, where), _position(end, path, where)
        if not strand and columns[-1] in ("+", "-"):
            raise UsageError(
                f"{place(path)}{where}: column {len(columns)} looks like a strand, but that is "
                f"column {places[3] + 1}. Move it, or add a header line that names it."
            )
        yield where, contig, *span, strand


def _header(columns: list[str], *, is_comment: bool) -> tuple[int, ...] | None:
    """Where a header line puts the contig, start, end and strand. None for any other line."""
    contig, start, end, strand = (
        next((at for at, name in enumerate(columns) if heading.fullmatch(name)), None)
        for heading in _HEADINGS
    )
    if start is None or end is None or start == end or any(name.isdigit() for name in columns):
        return None
    if is_comment and (contig, start, end) != BED_COLUMNS[:3]:  # only words about the file
        return None
    return contig or 0, start, end, BED_COLUMNS[3] if strand is None else strand


def _columns(line: str) -> list[str]:
    """Where tabs divide the columns, a name can hold spaces and a cell can be empty."""
    columns = [column.strip() for column in line.split("\t")]
    has_spaces = any(" " in cell and not _SPACED_NUMBER.fullmatch(cell) for cell in columns[:3])
    has_wide_gaps = "" in columns[:3] and (len(columns) == 4 or columns.count("") > 1)
    hides_strand = len(columns) <= BED_COLUMNS[3] and columns[-1].endswith((" +", " -"))
    has_spaces = has_spaces and any(map(str.isdigit, line))
    if len(columns) < 3 or has_wide_gaps or has_spaces or hides_strand:
        columns = line.split()
    return [column.strip('"') for column in columns]


def _position(text: str, path: PathLike, where: str) -> int:
    if not _POSITION.fullmatch(text):
        raise UsageError(
            f"{place(path)}{where}: found {text[:40]!r}, but the start and the end must be whole "
            "numbers from 0, written out in digits."
        )
    return int(text if text.isdigit() else decimal.Decimal(text.replace(",", "")))
