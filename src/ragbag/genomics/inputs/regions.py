"""Regions from a BED file or a list. All count from 0 and leave out their end."""

from __future__ import annotations

import decimal
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import ContigNames, PathLike, numbered_lines, whole_number
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.schema.dtypes import Array

Regions: TypeAlias = PathLike | Iterable[Sequence[Any]]

REGION = np.dtype([("contig", "i4"), ("start", "i4"), ("end", "i4"), ("is_minus", "?")])

STRAND_COLUMN = 5
_STRANDS = {"+": False, ".": False, "": False, "-": True}
_TRACK_LINE = re.compile(r"(track|browser)(\s+[^\s\d]|$)")
# Besides digits: 1,000 from a genome browser, 100.0 from pandas and 1e+05 from R. With more
# digits before an exponent, a spreadsheet or awk has rounded the number.
_POSITION = re.compile(
    r"[0-9]{1,12}(\.0)?|[0-9]{1,3}(,[0-9]{3}){1,3}|[0-9](\.[0-9]{1,3})?e\+0[3-9]"
)


def read_regions(regions: Regions, contigs: ContigNames) -> Array:
    if isinstance(regions, str | os.PathLike):
        source, rows = place(regions), _bed_rows(regions)
    else:
        source, rows = "regions", _listed_rows(regions)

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
        yield f"[{number}]", str(contig), start, end, strand


def _bed_rows(path: PathLike) -> Iterator[tuple[str, str, int, int, str]]:
    strand_column, is_first = STRAND_COLUMN, True
    for number, line in numbered_lines(path, "BED file"):
        if _TRACK_LINE.match(line):
            continue
        where, columns = f", line {number}", _columns(line)
        if not any(columns):
            continue
        if len(columns) < 3:
            raise UsageError(
                f"{place(path)}{where}: expected a contig, a start and an end, with tabs or "
                f"spaces between them; found {line[:80]!r}."
            )
        contig, start, end = columns[:3]
        names = [column.lower() for column in columns] if is_first else []
        is_first = False
        if names and "start" in names[1] and ("end" in names[2] or "stop" in names[2]):
            strand_column = names.index("strand") if "strand" in names else strand_column
            continue
        if len(columns) <= strand_column and columns[-1] in ("+", "-"):
            raise UsageError(
                f"{place(path)}{where}: column {len(columns)} looks like a strand, which BED has "
                f"in column {strand_column + 1}. Move it, or add a header line that names it."
            )
        strand = columns[strand_column] if len(columns) > strand_column else ""
        yield where, contig, _position(start, path, where), _position(end, path, where), strand


def _columns(line: str) -> list[str]:
    """Only a name can hold spaces, and only where tabs divide the columns."""
    columns = line.split("\t")
    if len(columns) < 3 or any(" " in column.strip() or not column for column in columns[:3]):
        columns = line.split()
    return [column.strip().strip('"') for column in columns]


def _position(text: str, path: PathLike, where: str) -> int:
    if not _POSITION.fullmatch(text):
        raise UsageError(
            f"{place(path)}{where}: columns 2 and 3 must be the start and the end, as whole "
            f"numbers from 0; found {text[:40]!r}."
        )
    return int(text if text.isdigit() else decimal.Decimal(text.replace(",", "")))
