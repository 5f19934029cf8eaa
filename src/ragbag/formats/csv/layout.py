"""A CSV file's separator and header, and its rows."""

from __future__ import annotations

import collections
import csv
import dataclasses
import re
from typing import NamedTuple

import numpy as np

from ragbag.errors import CorruptFileError, LimitError, SchemaError, place
from ragbag.formats.csv import kernels as scanner
from ragbag.formats.csv.cells import is_number
from ragbag.formats.text.content import CHUNK_BYTES, Content, not_utf8, shown
from ragbag.kernels.memory import address_of
from ragbag.limits import MAX_FIELDS
from ragbag.schema.dtypes import Array

SEPARATORS = ",\t;|"
SAMPLE_ROWS, ROW_ROOM = 100, 2**17
PANDAS_INDEX = "Unnamed: 0"
"""What pandas and Hugging Face call a first column that has no name."""

ABOVE_HEADER = "If a title or notes lie above the column names, delete those lines"
_EXCEL_HINT = re.compile(rb'"?sep=([ -~\t])"?[,;\t]*[\r\n]')


@dataclasses.dataclass(frozen=True)
class Dialect:
    separator: str
    has_quotes: bool = True
    has_spaces: bool = False
    """A space follows each separator, as when a table is typed."""


class ScannedRows(NamedTuple):
    rows: Array
    used: int
    has_gaps: bool


def scan_rows(data: Array, is_last: bool, dialect: Dialect, room: int = ROW_ROOM) -> ScannedRows:
    rows, table = np.empty(room, scanner.ROW), np.zeros(1, scanner.SCAN)
    scan = table[0]
    scan["data"], scan["size"], scan["is_last"] = address_of(data), len(data), is_last
    scan["separator"] = ord(dialect.separator)
    scan["has_quotes"], scan["has_spaces"] = dialect.has_quotes, dialect.has_spaces
    scan["rows"], scan["row_room"] = address_of(rows), room
    scanner.scan_csv(address_of(table))
    return ScannedRows(rows[: scan["row_count"]].copy(), int(scan["used"]), bool(scan["has_gaps"]))


@dataclasses.dataclass(frozen=True)
class CsvLayout:
    dialect: Dialect
    names: list[str]
    """A name is empty if the header gives none."""

    header: bytes
    where: str
    """The header's place, for messages."""


def read_layout(content: Content, usual: str, *, has_quotes: bool) -> CsvLayout | None:
    """Read up to the end of the header. Gives None if the file has no rows at all."""
    separators = usual + SEPARATORS.replace(usual, "")
    if hint := _EXCEL_HINT.match(content.peek(CHUNK_BYTES // 1024)[0].tobytes()):
        separators = hint[1].decode()
        content.advance(hint.end())
    size = CHUNK_BYTES
    while True:
        data, is_last = content.peek(size)
        dialect = _likeliest(data, is_last, separators, has_quotes)
        rows, used, _ = scan_rows(data, is_last, dialect, 1)
        if len(rows):
            break
        if is_last:
            return None
        content.advance(used)
        size = size if used else content.grown(size, 0)
    header = data[rows["start"][0] : rows["end"][0]].tobytes().rstrip(b"\r\n")
    where = content.where(None, content.position + int(rows["start"][0]))
    content.advance(used)
    separator = dialect.separator.encode()
    if 0 < header.count(separator) == header.count(separator + b" ") and separator != b"\t":
        dialect = dataclasses.replace(dialect, has_spaces=True)
    if rows["cells"][0] > MAX_FIELDS:
        raise LimitError(f"{place(content.name)} has more than {MAX_FIELDS:,} columns.")
    return CsvLayout(dialect, _names(header, dialect, where), header, where)


def _likeliest(data: Array, is_last: bool, separators: str, has_quotes: bool) -> Dialect:
    """The separator that gives most rows one number of cells. The first wins a tie."""

    def merit(separator: str) -> tuple[bool, float]:
        """Whether most rows are like the first, and then the share of the rows that are alike."""
        dialect = Dialect(separator, has_quotes, has_spaces=True)
        cells = scan_rows(data, is_last, dialect, SAMPLE_ROWS).rows["cells"].tolist() or [1]
        like_first = cells.count(cells[0]) / len(cells) if cells[0] > 1 else 0
        if like_first > 1 / 2:
            return True, like_first
        # The first row may be a title, and then reading with the right separator refuses it.
        usual, count = collections.Counter(cells).most_common(1)[0]
        is_table = usual > 1 and count > len(cells) / 2 and cells[-1] == usual
        return False, count / len(cells) if is_table else like_first * (separator == separators[0])

    return Dialect(max(separators, key=merit), has_quotes)


def _names(header: bytes, dialect: Dialect, where: str) -> list[str]:
    try:
        reader = csv.reader(
            [header.decode()],
            delimiter=dialect.separator,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=dialect.has_spaces,
            strict=True,
        )
        names = [name.strip() for name in next(reader)]
    except UnicodeDecodeError as error:
        raise CorruptFileError(f"{where}: {not_utf8(error)}.") from None
    except csv.Error as error:
        raise CorruptFileError(
            f"{where}: {shown(header)} cannot be read as column names ({error}). Mend it."
        ) from None
    if b"\0" in header:
        raise CorruptFileError(f"{where}: it has NUL bytes, so it is not UTF-8 text. Save it so.")
    named = [name for name in names if name]
    if all(map(is_number, named)) and named != list(map(str, range(len(named)))):
        raise SchemaError(
            f"{where}: {shown(header)} is a row of numbers. Add a row of column names above it."
        )
    for name, count in collections.Counter(named).items():
        if count > 1:
            raise SchemaError(
                f"{where}: {count} columns are named {shown(name)}. Rename them or, if this row "
                "holds values, add a row of column names above it."
            )
    if not names[0] and PANDAS_INDEX not in names:
        names[0] = PANDAS_INDEX
    return names
