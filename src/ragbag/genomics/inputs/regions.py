"""Regions from a table or a list. Once read, all count from 0 and leave out their end."""

from __future__ import annotations

import dataclasses
import decimal
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ragbag.arguments import whole_number
from ragbag.errors import UsageError
from ragbag.genomics.inputs import region_columns, tables
from ragbag.genomics.inputs.arguments import ContigNames, PathLike, some
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.inputs.tables import Table, is_one_of, is_text
from ragbag.schema.dtypes import Array, Int64Array

Regions: TypeAlias = PathLike | Iterable[Any]
"""A file, a data frame, or rows of `(contig, start, end)` with an optional strand."""

REGION = np.dtype([("contig", "i4"), ("start", "i4"), ("end", "i4"), ("is_minus", "?")])
NO_SUMMIT = -1

_FIRST_SIX = ("chrom", "start", "end", "name", "score", "strand")
_BED = (*_FIRST_SIX, "thickStart", "thickEnd", "itemRgb", "blockCount", "blockSizes", "blockStarts")
_NARROW_PEAK = (*_FIRST_SIX, "signalValue", "pValue", "qValue", "peak")
_NOT_NUMBERS = re.compile(r"(?i)name|id$|rgb|sizes|starts|ends|frames")
_SUMMITS = ("peak", "abs_summit", "summit")
# Besides plain digits, we take 1,000 from a genome browser, 100.0 from pandas and 1e+05 from R.
# A number with more digits before its exponent was probably rounded by a spreadsheet or awk.
_POSITION = re.compile(
    r"[0-9]{1,12}(\.0)?|[0-9]{1,3}(,[0-9]{3}){1,3}|[0-9](\.[0-9]{1,3})?e\+0[3-9]"
)


@dataclasses.dataclass
class RegionTable:
    rows: Array
    """A REGION for each."""

    columns: dict[str, Array] = dataclasses.field(default_factory=dict)
    """The table's other columns."""

    summits: Int64Array | None = None
    """The position of each peak's summit, or NO_SUMMIT."""

    index: Array | None = None
    """The numbers that a pandas frame gives its rows, unless they are 0, 1, 2 and so on."""

    def __len__(self) -> int:
        return len(self.rows)


def read_regions(regions: Regions | RegionTable, contigs: ContigNames) -> RegionTable:
    if isinstance(regions, RegionTable):
        return regions
    if isinstance(regions, str | os.PathLike):
        table = tables.read_text(regions, "region table", region_columns.is_header)
    elif tables.is_frame(regions):
        table = tables.read_frame(regions, "regions")
        if tables.has_only_numbered_headings(table):
            table.headings = []
    elif isinstance(regions, Iterable) and not isinstance(regions, Mapping):
        table = _listed(regions)
    else:
        raise UsageError(
            f"regions must be a file, a data frame or a list of rows, not {regions!r}."
        )
    return regions_of(table, contigs)


def _listed(regions: Iterable[Any]) -> Table:
    rows = []
    for number, row in enumerate(regions):
        where = f"regions[{number}]"
        if isinstance(row, str | Mapping) or not hasattr(row, "__len__") or len(row) not in (3, 4):
            raise UsageError(
                f"{where}: expected (contig, start, end) or (contig, start, end, strand), "
                f"found {row!r}."
            )
        contig, start, end, strand = (*row, None)[:4]
        if not (type(start) is type(end) is int and -MAX_POSITION <= start <= end <= MAX_POSITION):
            start, end = _checked_span(where, start, end)
        rows.append((str(contig), start, end, "" if strand is None else str(strand)))
    dtypes: list[Any] = [tables.TEXT, np.int64, np.int64, tables.TEXT]
    columns = [np.array([row[at] for row in rows], dtype) for at, dtype in enumerate(dtypes)]
    return Table("regions", ["chrom", "start_0based", "end", "strand"], columns)


def _checked_span(where: str, start: Any, end: Any) -> tuple[int, int]:
    start = whole_number(f"{where}: the start", start, -MAX_POSITION, MAX_POSITION)
    return start, whole_number(f"{where}: the end", end, start, MAX_POSITION)


def regions_of(table: Table, contigs: ContigNames) -> RegionTable:
    if not len(table):
        raise UsageError(f"{table.source}: no region is listed.")
    coordinates = _coordinates(table, contigs)
    starts, ends = (_positions(table, at) for at in coordinates[1:])
    is_bad = (starts < -MAX_POSITION) | (starts > ends) | (ends > MAX_POSITION)
    if is_bad.any():
        row = int(is_bad.argmax())
        _checked_span(table.where(row), int(starts[row]), int(ends[row]))
    others = [at for at in range(len(table.columns)) if at not in coordinates]
    strand, is_minus = region_columns.find_strand(table, others)
    origin = int(region_columns.counts_from_one(table, coordinates, starts, ends))

    rows = np.empty(len(table), REGION)
    rows["contig"] = _contig_numbers(table, coordinates[0], contigs)
    rows["start"], rows["end"], rows["is_minus"] = starts - origin, ends, is_minus
    columns = _named_columns(table, [at for at in others if at != strand])
    return RegionTable(rows, columns, _summits(rows, columns, origin), table.index)


def _coordinates(table: Table, contigs: ContigNames) -> tuple[int, int, int]:
    if not table.headings:
        table.columns += [np.zeros(len(table), tables.TEXT)] * (3 - len(table.columns))
        return 0, 1, 2
    contig, start, end = region_columns.find_coordinates(table.headings)
    if contig is None and table.lines is not None and (start, end) == (1, 2):
        contig = 0
    if contig is None or start is None or end is None or start == end:
        raise UsageError(
            f"{table.source}: it is not clear which columns hold the contig, start and end. Name "
            f'them "chrom", "start" and "end". It has {some(table.headings)}.'
        )

    def fits(shift: int) -> bool:
        name, low, high = (table.columns[at + shift][0] for at in (contig, start, end))
        return contigs.find(name) is not None and bool(
            _POSITION.fullmatch(low) and _POSITION.fullmatch(high)
        )

    # R and pandas write each row's name first, under no heading.
    if len(table.columns) == len(table.headings) + 1 and fits(1):
        if fits(0):
            raise UsageError(
                f"{table.where(0)}: this has one more column than the header. Name it."
            )
        table.headings = ["", *table.headings]
        return contig + 1, start + 1, end + 1
    return contig, start, end


def _positions(table: Table, column: int) -> Int64Array:
    cells = table.columns[column]
    if is_text(cells):
        # NumPy's tests overlook NUL characters at a string's end, so a digit is put after them.
        is_plain = np.strings.isdecimal(np.strings.add(cells, "0"))
        is_plain &= (cells != "") & (np.strings.str_len(cells) <= 12)
        positions = np.where(is_plain, cells, "0").astype(np.int64)
        for row in np.flatnonzero(~is_plain).tolist():
            positions[row] = _position(table, row, cells[row])
        return positions
    if cells.ndim > 1 or cells.dtype.kind == "b":
        raise UsageError(f"{table.source}: the start and the end must be whole numbers.")
    if (is_bad := (np.floor(cells) != cells) | (np.abs(cells) > 2**62)).any():
        row = int(is_bad.argmax())
        raise _not_a_position(table, row, str(cells[row]))
    return cells.astype(np.int64)


def _position(table: Table, row: int, text: str) -> int:
    if _POSITION.fullmatch(text):
        return int(decimal.Decimal(text.replace(",", "")))
    raise _not_a_position(table, row, text)


def _not_a_position(table: Table, row: int, text: str) -> UsageError:
    cells = [str(column[row]) for column in table.columns[: len(_BED)]]
    if sum(map(bool, cells)) < 3:
        return UsageError(
            f"{table.where(row)}: expected a contig, a start and an end, with tabs or spaces "
            f"between them, or commas in every line; found {' '.join(cells).strip()[:80]!r}."
        )
    return UsageError(
        f"{table.where(row)}: found {text[:40]!r}, but the start and the end must be whole "
        "numbers from 0, written out in digits."
    )


def _contig_numbers(table: Table, column: int, contigs: ContigNames) -> list[int]:
    names, known = table.columns[column].tolist(), {}
    for row, name in enumerate(names):
        if name not in known:
            known[name] = contigs.number(str(name), table.where(row))
    return [known[name] for name in names]


def _named_columns(table: Table, chosen: list[int]) -> dict[str, Array]:
    """A column with no heading has BED's name for it. One with no value in any row is left out."""
    names = [*table.headings, *_usual_names(table)[len(table.headings) :]]
    columns: dict[str, Array] = {}
    for at in chosen:
        values, name = table.values(at), names[at] if at < len(names) else ""
        if is_text(values) and is_one_of(values, tables.NO_VALUE).all():
            continue
        if (name := name or f"column_{at + 1}") in columns:
            raise UsageError(f"{table.source}: two columns have the heading {name!r}.")
        columns[name] = values
        may_be_numbers = (
            is_text(values) and at < len(table.headings) and not _NOT_NUMBERS.search(name)
        )
        if may_be_numbers and table.lines and (row := tables.odd_number(values)) is not None:
            warnings.warn(
                f"{table.where(row)}: {name!r} is read as text, since {values[row][:40]!r} is not "
                "a number as in 1234.5.",
                stacklevel=5,
            )
    return columns


def _usual_names(table: Table) -> tuple[str, ...]:
    """What narrowPeak or BED calls the columns of a table with no header."""
    has_peak_numbers = len(table.columns) == len(_NARROW_PEAK) and not any(
        is_text(table.values(_NARROW_PEAK.index(name)))
        for name in ("signalValue", "qValue", "peak")
    )
    if has_peak_numbers or ".narrowpeak" in table.source.lower():
        return _NARROW_PEAK
    return _BED if len(table.columns) == len(_BED) else _FIRST_SIX


def _summits(rows: Array, columns: dict[str, Array], origin: int) -> Int64Array | None:
    """narrowPeak counts a summit from the peak's start; other tables give its position."""
    starts, ends = rows["start"].astype(np.int64), rows["end"]
    for name, values in columns.items():
        if name.lower() in _SUMMITS and values.dtype.kind in "iu" and values.ndim == 1:
            relative, absolute = starts + values, values.astype(np.int64) - origin
            ways = {"peak": [relative], "abs_summit": [absolute], "summit": [relative, absolute]}
            for summits in ways[name.lower()]:
                if ((values == NO_SUMMIT) | (summits >= starts) & (summits < ends)).all():
                    return np.where(values == NO_SUMMIT, NO_SUMMIT, summits)
    return None
