"""A table's cells as columns, from a text file or a data frame."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import itertools
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import PathLike, numbered_lines
from ragbag.schema.dtypes import Array

TEXT = np.dtypes.StringDType()
NO_VALUE = ("", ".", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None")
MAX_COLUMNS = 2**21
BATCH_CELLS = 2**18
NUMBER_SAMPLE = 1000

_TRACK_LINE = re.compile(r"(track|browser)(\s+[^\s\d]|$)|sep=.$")
_SPACED_NUMBER = re.compile(r"[0-9]+( [0-9]{3})+")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_LIKE_A_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?\d[\d.,\s]*([eE][-+]?\d+)?%?")
_UNUSUAL = re.compile(r'[^\S\t]|"|\t\t')
_NUMBERED_HEADING = re.compile(r"(column_|V|X|f)?[0-9]+")


@dataclasses.dataclass
class Table:
    source: str
    headings: list[str]
    """There may be fewer than there are columns, or none."""

    columns: list[Array]
    lines: Sequence[int] | None = None
    """For a file, each row's line. All of its columns are then text."""

    index: Array | None = None
    """For a pandas frame whose rows have numbers other than 0, 1, 2 and so on: those."""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def where(self, row: int) -> str:
        if self.lines is None:
            return f"{self.source}[{row}]"
        return f"{self.source}, line {self.lines[row]}"

    def values(self, column: int) -> Array:
        """A column as numbers if it holds only those, and otherwise as text."""
        cells = self.columns[column]
        return cells if self.lines is None else _as_numbers(cells)


def is_text(column: Array) -> bool:
    return column.dtype.kind == "T"


def is_one_of(column: Array, words: Iterable[str]) -> Array:
    found: Array = np.logical_or.reduce([column == word for word in words])
    return found


def odd_number(cells: Array) -> int | None:
    """In text that is mostly numbers in some notation, the row of the first that cannot be read."""
    texts = cells[:NUMBER_SAMPLE].tolist()
    if 2 * sum(_LIKE_A_NUMBER.fullmatch(text) is not None for text in texts) <= len(texts):
        return None
    rows = (
        row
        for row, text in enumerate(cells.tolist())
        if text not in NO_VALUE and not _NUMBER.fullmatch(text)
    )
    return next(rows, None)


def _as_numbers(cells: Array) -> Array:
    is_empty = is_one_of(cells, NO_VALUE)
    digits = np.strings.lstrip(cells, "+-")
    is_whole = np.strings.isdigit(digits)
    is_code = is_whole & np.strings.startswith(digits, "0") & (digits != "0")  # such as 007
    if is_code.any() or is_empty.all() or (np.strings.find(cells, "_") >= 0).any():
        return cells
    with contextlib.suppress(ValueError, OverflowError):
        if is_whole.all():
            return cells.astype(np.int64)
        return np.where(is_empty, "nan", cells).astype(float)
    return cells


def read_text(
    path: PathLike, what: str, is_header: Callable[[list[str], bool], bool] | None = None
) -> Table:
    """`is_header(cells, is_comment)` is asked about each line until the first row.

    Without it, the first line is the header.
    """
    headings: list[str] = []
    split: Callable[[str, int], list[str]] | None = None
    lines: list[int] = []
    batches, rows, held = [], [], 0
    for number, line in numbered_lines(path, what):
        if _TRACK_LINE.match(line) or (line[0] == "#" and lines):
            continue
        is_comment, split_this = line[0] == "#", split or _splitter(line)
        try:
            cells = split_this(line.lstrip("# ") if is_comment else line, len(headings))
        except csv.Error as error:
            if is_comment:
                continue
            raise UsageError(
                f"{place(path)}, line {number}: cannot divide it into cells ({error}). A cell in "
                "quotes must end on the line on which it starts."
            ) from error
        if len(cells) > MAX_COLUMNS:
            raise UsageError(f"{place(path)}, line {number}: more than {MAX_COLUMNS} columns.")
        if not any(cells):
            continue
        if not lines and (is_header(cells, is_comment) if is_header else not headings):
            # The header's delimiter holds for the rows, unless the header is a comment.
            headings, split = cells, None if is_comment else split_this
        elif not is_comment and not cells[0].startswith("#"):
            split, held = split_this, held + len(cells)
            lines.append(number)
            rows.append(cells)
            if held > BATCH_CELLS:
                batches.append((len(rows), _transposed(rows)))
                rows, held = [], 0
    batches.append((len(rows), _transposed(rows)))
    width = max(len(headings), *(len(columns) for _, columns in batches))
    columns = [
        np.concatenate([own[n] if n < len(own) else np.zeros(size, TEXT) for size, own in batches])
        for n in range(width)
    ]
    return Table(place(path), headings, columns, lines)


def _transposed(rows: list[list[str]]) -> list[Array]:
    return [np.array(cells, TEXT) for cells in itertools.zip_longest(*rows, fillvalue="")]


def _splitter(line: str) -> Callable[[str, int], list[str]]:
    """Commas or semicolons divide a line that has no tab, unless spaces plainly do."""
    delimiter = max(",;", key=line.count)
    if "\t" in line or not line.count(delimiter) or re.match(r"[^\s,;]+\s+[0-9]", line):
        return _split_at_tabs
    return lambda text, width: [cell.strip() for cell in _csv_cells(text, delimiter)]


def _csv_cells(line: str, delimiter: str) -> list[str]:
    # The reader takes the second line only to go on with a cell whose quotes are still open.
    reader = csv.reader([line, ""], delimiter=delimiter, skipinitialspace=True)
    cells = next(reader)
    if reader.line_num > 1:
        raise csv.Error("a quote is not closed")
    return cells


def _split_at_tabs(line: str, width: int) -> list[str]:
    """Where tabs divide the columns, a name can hold spaces and a cell can be empty.

    `width` is the number of headings.
    """
    cells = line.split("\t")
    if not _UNUSUAL.search(line):
        return cells
    cells = [cell.strip() for cell in cells]
    # These are the signs that spaces, or runs of tabs, divide some of the columns too.
    has_spaced_coordinates = (
        len(cells) != width
        and any(" " in cell and not _SPACED_NUMBER.fullmatch(cell) for cell in cells[:3])
        and any(word.isdigit() for word in " ".join(cells[:3]).split())
    )
    has_wide_gaps = "" in cells[:3] and (len(cells) == 4 or cells[:5].count("") > 1)
    hides_strand = len(cells) < 6 and cells[-1].endswith((" +", " -"))
    if len(cells) < 3 or has_wide_gaps or has_spaced_coordinates or hides_strand:
        cells = line.split()
    return [cell.strip('"') for cell in cells]


def is_frame(value: Any) -> bool:
    """Whether its columns have names: a pandas, Polars or Arrow table, or a structured array."""
    is_structured = isinstance(value, np.ndarray) and value.dtype.names is not None
    # A lazy frame of Polars warns if it is asked for its columns, so its type is asked first.
    return is_structured or hasattr(type(value), "columns") or hasattr(value, "columns")


def read_frame(frame: Any, source: str) -> Table:
    """The labels of a pandas frame's rows become columns too, unless they are unnamed numbers."""
    if hasattr(frame, "collect"):
        frame = frame.collect()
    labelled = list(_columns_of(frame))
    index = None
    if hasattr(frame, "iloc"):
        for level, name in enumerate(frame.index.names):
            labels = _as_column(frame.index.get_level_values(level).to_numpy())
            if name is None and labels.dtype.kind in "iu":
                index = None if np.array_equal(labels, np.arange(len(labels))) else labels
            elif name not in frame.columns:
                labelled.append((name or ("index" if "name" in frame.columns else "name"), labels))
    return Table(source, [str(name) for name, _ in labelled], [c for _, c in labelled], index=index)


def _columns_of(frame: Any) -> Iterator[tuple[Any, Array]]:
    if hasattr(frame, "iloc"):
        return ((name, _as_column(column.to_numpy())) for name, column in frame.items())
    names = frame.dtype.names if isinstance(frame, np.ndarray) else None
    names = names or getattr(frame, "column_names", None) or frame.columns
    return ((name, _as_column(np.asarray(frame[name]))) for name in names)


def _as_column(values: Array) -> Array:
    if values.dtype.kind in "biuf":
        return values
    items = values.tolist()
    if items and all(isinstance(item, np.ndarray | list) for item in items):
        with contextlib.suppress(ValueError):  # they differ in length
            if (stacked := np.array(items)).dtype.kind in "biuf":
                return stacked
    is_missing = [item is None or str(item) in ("nan", "<NA>", "NaT") for item in items]
    pairs = list(zip(items, is_missing, strict=True))
    if all(gone or isinstance(item, numbers.Real) for item, gone in pairs) and not all(is_missing):
        return np.array([np.nan if gone else item for item, gone in pairs])
    texts = (item.decode() if isinstance(item, bytes) else str(item) for item in items)
    return np.array(
        ["" if gone else text for text, gone in zip(texts, is_missing, strict=True)], TEXT
    )


def has_only_numbered_headings(table: Table) -> bool:
    """As a frame has that was read from a file with no header."""
    return all(_NUMBERED_HEADING.fullmatch(heading) for heading in table.headings)
