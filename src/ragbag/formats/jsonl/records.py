"""Cutting JSON text into chunks of whole records."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.formats.jsonl import kernels as scanner
from ragbag.formats.text.column_types import JSON
from ragbag.formats.text.content import CHUNK_BYTES, Content, chunk_bytes, joined, pieces_of, shown
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.limits import MAX_JSON_DEPTH
from ragbag.schema.dtypes import Array

RECORD_ROOM, MEMBER_ROOM = 2**17, 2**20
CELLS_FOR_EACH_BYTE, FREE_CELLS = 16, 2**20
"""A table has a cell for each key of each record. These bound that where records share few keys."""

BLOCK_BYTES = 2**18
"""pyarrow is much faster on this much at a time, as its buffers are then used again."""

FIRST_LINE_BYTES = 16 * 2**20
SPACES = b" \t\r\n"


@dataclasses.dataclass(frozen=True)
class JsonRecords:
    """Some records, as the scanner found them."""

    content: Content
    data: Array
    position: int
    """Where the data begins in the content."""

    first: int
    """The number of the first of them."""

    rows: Array
    members: Array
    """The scanner's RECORD for each of them, and its MEMBER for each of their own keys."""

    columns: int
    """About how many distinct keys they have, at any depth."""

    objects: int
    has_commas: bool

    def where(self, row: int, offset: int = 0, field: str | None = None) -> str:
        position = self.position + int(self.rows["start"][row]) + offset
        return self.content.where(self.first + row, position, field)

    def is_too_sparse(self, columns: int, rows: int) -> bool:
        """Whether a table of that size would be far larger than this text."""
        return columns * rows > CELLS_FOR_EACH_BYTE * len(self.data) + FREE_CELLS

    @property
    def block_bytes(self) -> int:
        """pyarrow cuts blocks at line ends, which the records of an array lack."""
        longest = int((self.rows["end"] - self.rows["start"]).max())
        usual = chunk_bytes(self.columns, BLOCK_BYTES)
        return len(self.data) + 1 if self.has_commas else max(usual, 2 * longest)

    @functools.cached_property
    def keys(self) -> tuple[list[str], Array]:
        """The distinct keys, and each member's place among them."""
        spelled = pieces_of(self.data, self.members["key_start"], self.members["key_end"])
        encoded = spelled.dictionary_encode()
        return list(map(_key, encoded.dictionary.to_pylist())), encoded.indices.to_numpy()

    def _members_called(self, key: str) -> Array:
        keys, numbers = self.keys
        own: Array = self.members[np.array([each == key for each in keys], bool)[numbers]]
        return own

    def for_pyarrow(self, keys: list[str]) -> tuple[Any, dict[str, Any]]:
        """The text for pyarrow to parse, and the columns that have been read without it.

        Those are the `keys` that have a list of integers in every record. A kernel reads such lists
        faster, and leaves them empty in the text.
        """
        if self.has_commas:
            return joined(pieces_of(self.data, self.rows["start"], self.rows["end"])), {}
        start, end = self.rows["start"][0], self.rows["end"][-1]
        columns, taken = {}, []
        for key in keys:
            own = self._members_called(key)
            if (lists := self._integer_lists(own)) is not None:
                columns[key] = lists
                taken.append(own)
        if not taken:
            return pa.py_buffer(self.data[start:end]), {}
        gaps = np.concatenate(taken)
        starts = np.sort(np.append(gaps["end"], start))
        ends = np.sort(np.append(gaps["start"], end))
        return joined(pieces_of(self.data, starts, ends)), columns

    def _integer_lists(self, members: Array) -> Any:
        """None unless each record has one. The members are narrowed to within their brackets."""
        if not np.array_equal(members["record"], np.arange(len(self.rows))):
            return None
        values = np.empty((members["end"] - members["start"]).sum() // 2, np.int64)
        offsets = np.zeros(len(members) + 1, np.int64)
        given = address_of(self.data), address_of(members), len(members)
        status = scanner.read_integer_lists(*given, address_of(values), address_of(offsets[1:]))
        return pa.ListArray.from_arrays(offsets, values[: offsets[-1]]) if status == OK else None

    def as_written(self, key: str, kept: Array) -> Any:
        """The text of one member of each of the `kept` records, or a null where it has no value."""
        own = self._members_called(key)
        is_null = self.data[own["start"]] == ord("n")  # no other value begins so
        places = np.full(len(self.rows), -1)
        places[own["record"]] = np.where(is_null, -1, np.arange(len(own)))
        texts = pieces_of(self.data, own["start"], own["end"])
        if not np.array_equal(places[kept], np.arange(len(own))):
            texts = texts.take(pa.array(places[kept], mask=places[kept] < 0))
        return texts.view(JSON)


def _key(spelled: bytes) -> str:
    try:
        return str(json.loads(spelled)).encode().decode()  # half of a surrogate pair fails here
    except ValueError:  # its record is refused when that is parsed
        return ""


def scan_records(content: Content) -> Iterator[JsonRecords | tuple[str, str]]:
    """A fault that lies in no record comes as its place and its description."""
    is_array = _enter_array(content)
    rows, members = np.empty(RECORD_ROOM, scanner.RECORD), np.empty(MEMBER_ROOM, scanner.MEMBER)
    parents = np.zeros(MAX_JSON_DEPTH + 1, np.int64)
    size, count = CHUNK_BYTES // 16, 0  # the first chunk shows the types, which speed up the rest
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
        columns = int(np.count_nonzero(paths))
        if len(found):
            yield JsonRecords(
                content,
                data=data[: max(used, found["end"].max())],
                position=content.position,
                first=count,
                rows=found,
                members=members[: scan["member_count"]].copy(),
                columns=columns,
                objects=int(scan["object_count"]),
                has_commas=bool(scan["has_commas"]),
            )
        content.advance(used)
        count += len(found)
        if is_array and len(found) and found["status"][-1]:
            where = content.where(count - 1, content.position - used + int(found["start"][-1]))
            yield where, "nothing shows where the array goes on, so the rest of it is lost"
            return
        if scan["is_closed"] or (is_last and used == len(data)):
            break
        size = chunk_bytes(columns) if used else content.grown(size, count)
    if is_array and not scan["is_closed"]:
        where = content.where(count, content.position)
        yield where, "the array is not closed, so the file was cut short. Fetch it again"
    elif rest := _after_spaces(content):
        where = content.where(count, content.position)
        yield where, f"{shown(rest)} follows the end of the array. Delete that"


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
