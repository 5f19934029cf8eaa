"""CSV and TSV."""

from __future__ import annotations

import codecs
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ragbag.errors import CorruptFileError, SchemaError
from ragbag.formats.csv import cells as csv_cells
from ragbag.formats.csv.layout import (
    ABOVE_HEADER,
    SAMPLE_ROWS,
    CsvLayout,
    ScannedRows,
    read_layout,
    scan_rows,
)
from ragbag.formats.text.column_types import TEXT, Types, one_array
from ragbag.formats.text.content import Content, chunk_bytes, joined, not_utf8, pieces_of, shown
from ragbag.formats.text.convert import Chunk, Parsed, Parser, StartAgainError
from ragbag.schema import Field, Tensor
from ragbag.schema.dtypes import Array

_TSV = re.compile(r"\.(tsv|tab)(\.\w+)?$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class RowChunk:
    """Some whole rows, which begin at the byte `position` and at the record `first`."""

    content: Content
    layout: CsvLayout
    data: Array
    position: int
    first: int
    scanned: ScannedRows

    def where(self, row: int, field: str | None = None) -> str:
        position = self.position + int(self.scanned.rows["start"][row])
        return self.content.where(self.first + row, position, field)

    def text(self, row: int) -> bytes:
        start, end, *_ = self.scanned.rows[row].tolist()
        return self.data[start:end].tobytes().rstrip(b"\r\n")

    def are_quotes_text(self, is_faulty: Array) -> bool:
        """Whether the file makes more sense if quotes do not enclose cells.

        It does if a row that is faulty, or that spans several lines, would then be sound rows.
        """
        separator, between = self.layout.dialect.separator.encode(), len(self.layout.names) - 1
        are_some_quoted = np.count_nonzero(self.data == ord(separator)) > between * len(is_faulty)
        for row in np.flatnonzero(is_faulty | are_some_quoted).tolist():
            lines = self.text(row).splitlines()
            is_odd = is_faulty[row] or len(lines) > 1
            if is_odd and all(line.count(separator) == between for line in lines):
                return True
        return False


class CsvParser(Parser):
    fallback = TEXT
    has_words_for_null = True
    _has_quotes = True

    @classmethod
    def is_as_written(cls, field: Field) -> bool:
        return not isinstance(field, Tensor) or bool(field.shape)

    def chunks(self, content: Content) -> Iterator[Chunk]:
        usual = "\t" if _TSV.search(self.name) else ","
        layout = read_layout(content, usual, has_quotes=self._has_quotes)
        if layout is None:
            return
        size = usual_size = chunk_bytes(len(layout.names))
        count = 0
        while True:
            data, is_last = content.peek(size)
            scanned = scan_rows(data, is_last, layout.dialect)
            is_done = is_last and scanned.used == len(data)
            if len(scanned.rows) or (is_done and not count):  # a header alone still names fields
                rows = RowChunk(
                    content, layout, data[: scanned.used], content.position, count, scanned
                )
                yield functools.partial(self._parse, rows)
            if is_done:
                return
            content.advance(scanned.used)
            count += len(scanned.rows)
            size = usual_size if scanned.used else content.grown(size, count)

    def _parse(self, rows: RowChunk, settled: Types) -> Parsed:
        kept, skipped = self._sound_rows(rows)
        parsed = Parsed({}, len(kept), skipped, unchosen=list(filter(None, rows.layout.names)))
        for number, cells in self._cells(rows, kept).items():
            name = rows.layout.names[number]
            if not name:
                _refuse_values(rows, number, cells)
            elif settled.get(name) == TEXT:
                parsed.columns[name] = cells
            else:
                parsed.columns[name] = self._typed(rows, kept, name, cells, parsed)
        return parsed

    def _sound_rows(self, rows: RowChunk) -> tuple[Array, list[str]]:
        """The numbers of the rows to keep, and a message for each of the others."""
        table, layout = rows.scanned.rows, rows.layout
        is_faulty = (table["status"] != 0) | (table["cells"] != len(layout.names))
        # Many programs write TSV with no quoting, so a quote at a cell's start is just text.
        may_be_bare = layout.dialect.has_quotes and layout.dialect.separator == "\t"
        if may_be_bare and rows.are_quotes_text(is_faulty):
            self._has_quotes = False
            raise StartAgainError
        _refuse_title(rows)
        suspects = range(len(table)) if not _is_utf8(rows.data) else np.flatnonzero(is_faulty)
        skipped = []
        for row in map(int, suspects):
            if problem := _problem(rows, row):
                skipped.append(self.fault(rows.where(row), problem))
                is_faulty[row] = True
        return np.flatnonzero(~is_faulty), skipped

    def _cells(self, rows: RowChunk, kept: Array) -> dict[int, Any]:
        """The wanted columns, by their numbers, as text. An empty cell with no quotes is null."""
        table, names, dialect = rows.scanned.rows, rows.layout.names, rows.layout.dialect
        wanted = [n for n, name in enumerate(names) if not self.fields or name in self.fields]
        if not (len(kept) and wanted):
            return dict.fromkeys(wanted, pa.nulls(0, TEXT))
        text = pa.py_buffer(rows.data)
        if rows.scanned.has_gaps or len(kept) < len(table):
            text = joined(pieces_of(rows.data, table["start"][kept], table["end"][kept]))
        if dialect.has_spaces:
            text = pa.py_buffer(_without_spaces(text.to_pybytes(), dialect.separator))
        if text[: len(codecs.BOM_UTF8)] == codecs.BOM_UTF8:  # pyarrow would drop it from the cell
            text = pa.py_buffer(b"\n" + text.to_pybytes())
        read = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=text.size + 1,
                column_names=list(map(str, range(len(names)))),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char='"' if dialect.has_quotes else False,
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(map(str, wanted), TEXT),
                include_columns=list(map(str, wanted)),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        return dict(zip(wanted, map(one_array, read.columns), strict=True))

    def _typed(self, rows: RowChunk, kept: Array, name: str, cells: Any, parsed: Parsed) -> Any:
        is_declared = (self.fields or {}).get(name) is not None
        column = csv_cells.typed(cells, is_declared=is_declared)
        if column is not None:
            if not is_declared:
                _refuse_ambiguous_points(rows, kept, name, cells)
            return column
        may_be_numbers = is_declared or csv_cells.look_like_numbers(cells)
        if may_be_numbers and (row := csv_cells.first_not_number(cells)) is not None:
            problem = (
                f"{rows.where(int(kept[row]), name)}: {shown(cells[row].as_py())} is not a plain "
                "number, such as -1234.5"
            )
            if is_declared:
                raise SchemaError(f"{problem}. Mend it, or declare the field rb.Text().")
            parsed.doubts[name] = (
                f"{problem}, so the field is read as text. Mend it or, if that is meant, declare "
                "the field rb.Text()."
            )
        return cells


def _refuse_ambiguous_points(rows: RowChunk, kept: Array, name: str, cells: Any) -> None:
    """Spreadsheets write semicolons in countries where a point separates thousands."""
    if rows.first or rows.layout.dialect.separator != ";":
        return
    if (row := csv_cells.first_ambiguous_point(cells[:SAMPLE_ROWS])) is not None:
        raise SchemaError(
            f"{rows.where(int(kept[row]), name)}: the point in {shown(cells[row].as_py())} may "
            "separate thousands or decimals. If it separates thousands, remove such points. If "
            'not, declare the field rb.Tensor("float64").'
        )


def _problem(rows: RowChunk, row: int) -> str | None:
    text, layout = rows.text(row), rows.layout
    *_, status, cells = rows.scanned.rows[row].tolist()
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return not_utf8(error)
    if status:
        return (
            f"in {shown(text)}, a cell begins with a quote and does not end with one. Put the cell "
            'in quotes and write "" for each quote within it'
        )
    if cells == len(layout.names):
        return None
    separator = layout.dialect.separator
    return f"{_counts(rows, row)}. Mend it: a cell that holds {separator!r} needs quotes"


def _counts(rows: RowChunk, row: int) -> str:
    return (
        f"{shown(rows.text(row))} has {rows.scanned.rows['cells'][row]} cell(s), but the header "
        f"{shown(rows.layout.header)} has {len(rows.layout.names)}"
    )


def _refuse_title(rows: RowChunk) -> None:
    """If most rows are unlike the header, it is the header that is wrong."""
    is_unlike = rows.scanned.rows["cells"] != len(rows.layout.names)
    if not rows.first and np.count_nonzero(is_unlike) > max(1, len(is_unlike) / 2):
        row, separator = int(is_unlike.argmax()), rows.layout.dialect.separator
        raise CorruptFileError(
            f"{rows.where(row)}: {_counts(rows, row)}, and most rows differ from it. "
            f"{ABOVE_HEADER}. If not, give each row a cell for every column, and put cells that "
            f"hold {separator!r} in quotes."
        )


def _refuse_values(rows: RowChunk, number: int, cells: Any) -> None:
    """A column with no name and no values is only a separator at the end of each line."""
    if csv_cells.plain(cells).null_count < len(cells):
        raise SchemaError(
            f"{rows.layout.where}: the header {shown(rows.layout.header)} has no name for column "
            f"{number + 1}. Name it. {ABOVE_HEADER}."
        )


def _is_utf8(data: Array) -> bool:
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int64)), pa.py_buffer(data)]
    try:
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _without_spaces(text: bytes, separator: str) -> bytes:
    """Drop the spaces that follow a separator outside quotes. pyarrow has no option for that."""
    mark = re.escape(separator.encode())
    quoted = rb'"[^"]*+(?:""[^"]*+)*+"'
    return re.sub(rb"(?<=%s) *(%s)?|(?<![^\r\n])(%s)" % (mark, quoted, quoted), rb"\1\2", text)
