"""Takes targets from a table by its labels: columns by sample, and rows by region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.errors import SchemaError, UsageError
from ragbag.genomics.inputs import region_columns, tables
from ragbag.genomics.inputs.arguments import ContigNames, some
from ragbag.genomics.inputs.regions import RegionTable, regions_of
from ragbag.genomics.inputs.tables import Table, is_text, odd_number
from ragbag.schema.dtypes import Array, Int64Array

PHENOTYPE_IDS = ("phenotype_id", "pid")
"""In a phenotype BED file, every column after this one is a person."""


def split_phenotypes(
    regions: RegionTable, everyone: Sequence[str], samples: Sequence[str]
) -> tuple[RegionTable, Array | None]:
    """A region table without its columns for people, and those of `samples` as one array."""
    names, known = list(regions.columns), set(everyone)
    people, first = known.intersection(names), "".join(names[:1]).lower()
    # GTEx's heading is gene_id, which also heads tables that have no people.
    if first in PHENOTYPE_IDS or (first == "gene_id" and people):
        start = 1 if first in PHENOTYPE_IDS else min(map(names.index, people))
        people |= {name for name in names[start:] if not is_text(regions.columns[name])}
    if not people:
        return regions, None
    values = _stacked("regions", regions.columns, samples)
    columns = {name: regions.columns[name] for name in names if name not in people}
    return RegionTable(regions.rows, columns, regions.summits, regions.index), values


def _stacked(where: str, columns: dict[str, Array], names: Sequence[str]) -> Array:
    if lacking := [name for name in names if name not in columns]:
        raise UsageError(
            f"{where}: there is no column for {some(lacking)}. It has {some(columns, lacking[0])}. "
            "Name each column as the cohort names its sample, or choose those with samples=."
        )
    for name in names:
        if is_text(columns[name]):
            odd = columns[name][odd_number(columns[name]) or 0]
            raise SchemaError(
                f"{where}: the column {name!r} holds something other than numbers, such as "
                f"{odd[:40]!r}. Write numbers as in 1234.5, and NA for none."
            )
    return np.stack([columns[name] for name in names], 1)


def from_frame(
    frame: Any,
    where: str,
    regions: RegionTable,
    contigs: ContigNames,
    samples: Sequence[str] | None,
) -> tuple[Array, list[str] | None]:
    """The values by region and, given `samples`, by sample; and otherwise the columns' names."""
    is_series = not tables.is_frame(frame)
    frame = frame.to_frame() if is_series else frame
    if samples and hasattr(frame, "iloc") and samples[0] not in map(str, frame.columns):
        frame = frame.T if samples[0] in map(str, frame.index) else frame
    values, names = from_table(tables.read_frame(frame, where), regions, contigs, samples)
    return (values[:, 0], None) if is_series and samples is None else (values, names)


def from_table(
    table: Table, regions: RegionTable, contigs: ContigNames, samples: Sequence[str] | None
) -> tuple[Array, list[str] | None]:
    """As `from_frame`, for a table that has been read."""
    if not len(table):
        raise UsageError(f"{table.source}: it has no rows.")
    if len(table.columns) == len(table.headings) + 1:  # R gives the rows' names no heading
        table.headings = ["", *table.headings]
    if len(set(table.headings)) < len(table.headings):
        twice = next(name for name in table.headings if table.headings.count(name) > 1)
        raise UsageError(f"{table.source}: two columns have the heading {twice!r}.")
    coordinates = region_columns.find_coordinates(table.headings)
    own = None if None in coordinates else regions_of(table, contigs)
    columns = own.columns if own else {n: table.values(at) for at, n in enumerate(table.headings)}
    names = samples or [
        name
        for name, values in columns.items()
        if not is_text(values) and not (name in regions.columns and _is_id(name, values))
    ]
    if not names:
        raise SchemaError(f"{table.source}: no column holds numbers.")
    values, taken = _stacked(table.source, columns, names), set(names)
    # Whole numbers under a heading that the regions have too may be labels, such as Entrez's.
    shared = {
        name: column
        for name, column in columns.items()
        if name in regions.columns and names != [name]
        if _is_whole(column) and _is_whole(regions.columns[name])
    }
    labels = {
        name: column
        for name, column in columns.items()
        if name not in taken and (is_text(column) or _is_id(name, column))
    }
    return values[_rows(table, labels, shared, own, regions)], None if samples else list(names)


def _is_whole(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.ndim == 1


def _is_id(heading: str, values: Array) -> bool:
    return _is_whole(values) and heading.lower().endswith(("id", "name", "gene", "region", "index"))


def _rows(
    table: Table,
    labels: dict[str, Array],
    shared: dict[str, Array],
    own: RegionTable | None,
    regions: RegionTable,
) -> Int64Array:
    """The table's row for each region: by labels, by its `own` coordinates, or by row numbers."""
    names = {n: c for n, c in regions.columns.items() if is_text(c) or _is_id(n, c)}
    pairs = [(a, b) for a in labels.values() for b in names.values()]
    if table.index is not None and regions.index is None:  # such as Entrez's numbers for genes
        pairs += [(table.index, column) for column in names.values() if not is_text(column)]
    matches = _matches(pairs)
    if not matches and own is not None:
        spans = ([row[:3] for row in each.rows.tolist()] for each in (own, regions))
        matches = [rows] if (rows := _find(*spans)) is not None else []
    elif not matches:  # only now, as such a column may just count the rows of each table
        matches = _matches([(column, regions.columns[name]) for name, column in shared.items()])
    if any(not np.array_equal(rows, matches[0]) for rows in matches):
        raise UsageError(f"{table.source}: its labels match the regions' in more than one way.")
    if matches:
        return matches[0]
    if own is not None or (labels and (names or len(table) > 1)):
        wanted = next(iter(names.values()), np.zeros(0)).tolist()
        lacking = set(map(str, wanted)).difference(*map(_as_keys, labels.values()))
        raise UsageError(
            f"{table.source}: its rows are labelled, but the labels do not give one row for each "
            f"region{f'; none has {some(sorted(lacking))}' if lacking else ''}. Give the regions "
            "a column of the same names, with each name in one row of the targets."
        )
    rows = _rows_by_number(table, regions)
    for name, column in shared.items():
        if not np.array_equal(column[rows], regions.columns[name]) and _is_unique(column):
            raise UsageError(
                f"{table.source}: its column {name!r} does not have each of the regions' values "
                f"of {name!r}. If it does not label the rows, rename it."
            )
    return rows


def _matches(pairs: list[tuple[Array, Array]]) -> list[Int64Array]:
    """The rows given by each pair of a table's column and the regions' that match in full."""
    return [rows for pair in pairs if (rows := _find(*map(_as_keys, pair))) is not None]


def _is_unique(column: Array) -> bool:
    return len(np.unique(column)) == len(column)


def _rows_by_number(table: Table, regions: RegionTable) -> Int64Array:
    """Rows with no other labels go by the numbers that pandas gives them."""
    own, wanted = (np.arange(len(t)) if t.index is None else t.index for t in (table, regions))
    is_unclear = table.index is None and (regions.index is not None or len(table) != len(regions))
    rows = None if is_unclear else _find(own.tolist(), wanted.tolist())
    if rows is None:
        raise UsageError(
            f"{table.source}: its {len(table)} rows are not numbered as the {len(regions)} regions "
            "are. Give both a column of names, or the same index."
        )
    return rows


def _as_keys(column: Array) -> list[str]:
    return list(map(str, column.tolist()))


def _find(labels: list[Any], wanted: list[Any]) -> Int64Array | None:
    """The place of each wanted label, if each has exactly one."""
    places: dict[Any, int] = {}
    for number, label in enumerate(labels):
        places[label] = -1 if label in places else number
    rows = np.array([places.get(label, -1) for label in wanted], np.int64)
    return rows if (rows >= 0).all() else None
