"""JSON Lines, a JSON array, or JSON values one after another."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.errors import LimitError, SchemaError
from ragbag.formats.jsonl import kernels as scanner
from ragbag.formats.jsonl import values as json_values
from ragbag.formats.text.column_types import JSON, NULL, Types
from ragbag.formats.text.content import CHUNK_BYTES, Content, joined, not_utf8, pieces_of, shown
from ragbag.formats.text.convert import Chunk, Parsed, Parser
from ragbag.kernels.memory import address_of
from ragbag.limits import MAX_JSON_DEPTH
from ragbag.schema import Field, Json, Tensor, Text
from ragbag.schema.dtypes import Array

VALUE = "value"
"""The one field of records that are not objects."""

RECORD_ROOM, MEMBER_ROOM = 2**17, 2**20
CELLS_FOR_EACH_BYTE, FREE_CELLS = 16, 2**20
"""A table has a cell for each key of each record. These bound that where records share few keys."""

FIRST_LINE_BYTES = 16 * 2**20
SPACES = b" \t\r\n"


@dataclasses.dataclass(frozen=True)
class Records:
    """Some records, as the scanner found them."""

    content: Content
    data: Array
    position: int
    first: int
    """The number of the first of them."""

    rows: Array
    members: Array
    cells: int
    """About how many values and nulls they would be, if every key at every depth were a column."""

    has_commas: bool

    def where(self, row: int, offset: int = 0, field: str | None = None) -> str:
        position = self.position + int(self.rows["start"][row]) + offset
        return self.content.where(self.first + row, position, field)

    @property
    def most_cells(self) -> int:
        return CELLS_FOR_EACH_BYTE * len(self.data) + FREE_CELLS

    @functools.cached_property
    def keys(self) -> tuple[list[str], Array]:
        """The distinct keys, and each member's place among them."""
        spelled = pieces_of(self.data, self.members["key_start"], self.members["key_end"])
        encoded = spelled.dictionary_encode()
        return list(map(_key, encoded.dictionary.to_pylist())), encoded.indices.to_numpy()

    def as_written(self, key: str, kept: Array) -> Any:
        """The text of one member of each of the `kept` records."""
        keys, numbers = self.keys
        own = self.members[np.isin(numbers, [n for n, each in enumerate(keys) if each == key])]
        places = np.full(len(self.rows), -1)
        places[own["record"]] = np.arange(len(own))
        texts = pieces_of(self.data, own["start"], own["end"])
        if not np.array_equal(places[kept], np.arange(len(own))):
            texts = texts.take(pa.array(places[kept], mask=places[kept] < 0))
        return texts.view(JSON)


def _key(spelled: bytes) -> str:
    try:
        return str(json.loads(spelled))
    except ValueError:  # its record is refused when that is parsed
        return ""


class JsonParser(Parser):
    fallback = JSON

    @classmethod
    def is_as_written(cls, field: Field) -> bool:
        return isinstance(field, Json)

    def chunks(self, content: Content) -> Iterator[Chunk]:
        are_objects = None
        for records in self._scan(content):
            if isinstance(records, tuple):
                yield functools.partial(self._refuse, *records)
                continue
            if are_objects is None:
                are_objects = bool((records.data[records.rows["start"]] == ord("{")).any())
            yield functools.partial(self._objects if are_objects else self._values, records)

    def _refuse(self, where: str, problem: str, settled: Types) -> Parsed:
        return Parsed({}, 0, [self.fault(where, problem)])

    def _scan(self, content: Content) -> Iterator[Records | tuple[str, str]]:
        """A fault that lies in no record comes as its place and its description."""
        is_array = _enter_array(content)
        rows, members = np.empty(RECORD_ROOM, scanner.RECORD), np.empty(MEMBER_ROOM, scanner.MEMBER)
        parents = np.zeros(MAX_JSON_DEPTH + 1, np.int64)
        size, count = CHUNK_BYTES, 0
        while True:
            data, is_last = content.peek(size)
            paths, table = np.zeros(2**scanner.PATH_BITS, np.uint8), np.zeros(1, scanner.SCAN)
            scan = table[0]
            scan["data"], scan["size"] = address_of(data), len(data)
            scan["is_last"], scan["is_array"] = is_last, is_array
            scan["records"], scan["record_room"] = address_of(rows), len(rows)
            scan["members"], scan["member_room"] = address_of(members), len(members)
            scan["parents"], scan["key_paths"] = address_of(parents), address_of(paths)
            scanner.scan_json(address_of(table))
            found, used = rows[: scan["record_count"]].copy(), int(scan["used"])
            if len(found):
                own = members[: scan["member_count"]].copy()
                cells = np.count_nonzero(paths) * int(scan["object_count"])
                text = data[: max(used, found["end"].max())]
                commas = bool(scan["has_commas"])
                yield Records(content, text, content.position, count, found, own, cells, commas)
            content.advance(used)
            count += len(found)
            if is_array and len(found) and found["status"][-1]:
                where = content.where(count - 1, content.position - used + int(found["start"][-1]))
                yield where, "nothing shows where the array goes on, so the rest of it is lost"
                return
            if scan["is_closed"] or (is_last and used == len(data)):
                break
            size = CHUNK_BYTES if used else content.grown(size, count)
        if is_array and not scan["is_closed"]:
            where = content.where(count, content.position)
            yield where, "the array is not closed, so the file was cut short. Fetch it again"
        elif rest := _after_spaces(content):
            where = content.where(count, content.position)
            yield where, f"{shown(rest)} follows the end of the array. Delete that"

    def _objects(self, records: Records, settled: Types) -> Parsed:
        """pyarrow parses nearly all files. Python's json takes, or finds fault with, the rest."""
        names = list(self.fields) if self.fields else None
        rows = records.rows
        is_sound = not rows["status"].any() and (records.data[rows["start"]] == ord("{")).all()
        if is_sound and records.cells <= records.most_cells:
            if records.has_commas:
                text = joined(pieces_of(records.data, rows["start"], rows["end"]))
            else:
                text = pa.py_buffer(records.data[rows["start"][0] : rows["end"][-1]])
            columns = json_values.by_pyarrow(text, len(rows), names, settled, self._texts)
            if columns is not None:
                kept = np.arange(len(rows))
                return self._completed(records, columns, kept, [])
        objects, kept, skipped = self._loaded(records, dict)
        keys = list(dict.fromkeys(key for each in objects for key in each))
        if names is None and len(keys) * len(objects) > records.most_cells:
            raise LimitError(
                f"{records.where(0)}: from here on the records have {len(keys):,} different keys, "
                "and each has few of them. Name those that you need in fields=."
            )
        columns = {}
        for name in names or keys:
            values = json_values.values_of(objects, name)
            if values is not None:
                kind = settled.get(name, NULL)
                columns[name] = self._column(records, name, values, kept, kind, name in keys)
        return self._completed(records, columns, kept, skipped)

    def _values(self, records: Records, settled: Types) -> Parsed:
        values, kept, skipped = self._loaded(records, object)
        column = self._column(records, VALUE, values, kept, settled.get(VALUE, NULL), False)
        return Parsed({VALUE: column} if len(kept) else {}, len(kept), skipped)

    @functools.cached_property
    def _texts(self) -> set[str]:
        return {name for name, field in (self.fields or {}).items() if isinstance(field, Text)}

    def _completed(
        self, records: Records, columns: dict[str, Any], kept: Array, skipped: list[str]
    ) -> Parsed:
        """Fill in the columns that are kept as they were written."""
        for name, column in columns.items():
            columns[name] = records.as_written(name, kept) if column is None else column
        return Parsed(columns, len(kept), skipped, unchosen=[] if columns else records.keys[0])

    def _column(
        self, records: Records, name: str, values: list[Any], kept: Array, kind: Any, is_key: bool
    ) -> Any:
        """None if the text of a key's values is to be kept as it was written."""
        if name in self._texts:
            values = list(map(json_values.number_as_text, values))
        kind = JSON if kind == JSON else json_values.type_of(values)
        if kind == JSON and isinstance((self.fields or {}).get(name), Tensor):
            row = json_values.first_not_numbers(values)
            raise SchemaError(
                f"{records.where(int(kept[row]), field=name)}: {shown(json.dumps(values[row]))} is "
                "unlike the field's other numbers. Mend it, or declare rb.Json()."
            )
        if kind == JSON:
            return None if is_key else pa.array(map(json.dumps, values), JSON)
        try:
            return pa.array(values, kind)
        except UnicodeEncodeError:
            row = next(row for row, value in enumerate(values) if json_values.is_broken_text(value))
            raise SchemaError(
                f"{records.where(int(kept[row]), field=name)}: it has half of a surrogate pair, "
                "which is no character. Mend it, or declare rb.Json() to get it as it is."
            ) from None

    def _loaded(self, records: Records, wanted: type) -> tuple[list[Any], Array, list[str]]:
        """The sound records, their rows, and a message for each of the others."""
        values, kept, skipped = [], [], []
        data = records.data.tobytes()
        for row, (start, end, status) in enumerate(records.rows.tolist()):
            text, offset = data[start:end], 0
            try:
                problem = _LIMITS.get(status)
                value = None if problem else json.loads(text.decode())
                if not (problem or isinstance(value, wanted)):
                    problem = f"{shown(text)} is not an object, as other records are. Mend it"
            except UnicodeDecodeError as error:
                problem, offset = not_utf8(error), error.start
            except json.JSONDecodeError as error:
                problem, offset = _not_json(error, status), len(error.doc[: error.pos].encode())
            except ValueError:  # Python's own limit
                problem = "it has a number with thousands of digits. Put that in quotes"
            if problem:
                is_one_line = b"\n" not in text[: len(text) - 1] or text[1:2] not in SPACES
                skipped.append(
                    self.fault(records.where(row, 0 if is_one_line else offset), problem)
                )
            else:
                values.append(value)
                kept.append(row)
        return values, np.array(kept, np.int64), skipped


_LIMITS = {
    scanner.TOO_DEEP: f"it is nested more than {MAX_JSON_DEPTH} deep. Mend it",
    scanner.NO_ROOM: f"it has more than {MEMBER_ROOM:,} keys. Write each item as a record",
}


def _not_json(error: json.JSONDecodeError, status: int) -> str:
    if status == scanner.UNFINISHED:
        return "the file ends within this record, so it was cut short. Fetch it again"
    rest = error.doc[error.pos :].partition("\n")[0].strip()
    at = f"at {shown(rest)}" if rest else "at the end of the line"
    if rest.startswith(("//", "/*", "#", "```")):
        return f"JSON has no comments or code fences, such as {shown(rest)}. Delete it"
    return f"it is not valid JSON: {error.msg.removesuffix(' at').lower()} {at}. Mend it"


def _after_spaces(content: Content) -> bytes:
    """Pass any spaces, and give some of what follows them."""
    while True:
        data, is_last = content.peek(CHUNK_BYTES // 32)
        rest = data.tobytes().lstrip(SPACES)
        content.advance(len(data) - len(rest))
        if rest or is_last:
            return rest


def _enter_array(content: Content) -> bool:
    """Pass the bracket, if the file is one array and not a line for each of many."""
    if not _after_spaces(content).startswith(b"["):
        return False
    first, _, rest = content.peek(FIRST_LINE_BYTES)[0].tobytes().partition(b"\n")
    if first.rstrip().endswith(b"]") and rest.lstrip().startswith(b"["):
        return False
    content.advance(1)
    return True
