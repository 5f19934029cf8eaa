"""JSON Lines, a JSON array, or JSON values one after another."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.errors import LimitError, SchemaError
from ragbag.formats.jsonl import kernels as scanner
from ragbag.formats.jsonl import values as json_values
from ragbag.formats.jsonl.records import MEMBER_ROOM, SPACES, JsonRecords, scan_records
from ragbag.formats.text.column_types import INTEGER, JSON, NULL, Types
from ragbag.formats.text.content import Content, not_utf8, shown
from ragbag.formats.text.convert import Chunk, Parsed, Parser
from ragbag.limits import MAX_JSON_DEPTH
from ragbag.schema import Field, Json, Tensor, Text
from ragbag.schema.dtypes import Array

VALUE = "value"
"""The one field of records that are not objects."""

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class JsonParser(Parser):
    fallback = JSON

    @classmethod
    def is_as_written(cls, field: Field) -> bool:
        return isinstance(field, Json)

    def chunks(self, content: Content) -> Iterator[Chunk]:
        are_objects = None
        for records in scan_records(content):
            if isinstance(records, tuple):
                yield functools.partial(self._refuse, *records)
                continue
            if are_objects is None:
                are_objects = bool((records.data[records.rows["start"]] == ord("{")).any())
            yield functools.partial(self._objects if are_objects else self._values, records)

    def _refuse(self, where: str, problem: str, settled: Types) -> Parsed:
        return Parsed({}, 0, [self.fault(where, problem)])

    def _objects(self, records: JsonRecords, settled: Types) -> Parsed:
        """pyarrow parses nearly all files. Python's json takes, or finds fault with, the rest."""
        names = list(self.fields) if self.fields else None
        rows = records.rows
        is_sound = not rows["status"].any() and (records.data[rows["start"]] == ord("{")).all()
        if is_sound and not records.is_too_sparse(records.columns, records.objects):
            tokens = [name for name, kind in settled.items() if kind == pa.list_(INTEGER)]
            text, lists = records.for_pyarrow(tokens)
            read = functools.partial(json_values.read, text, records.block_bytes)
            columns = json_values.by_pyarrow(read, len(rows), names, settled, self._texts)
            if columns is not None:
                return self._completed(records, columns | lists, np.arange(len(rows)), [])
        return self._objects_by_python(records, names, settled)

    def _objects_by_python(
        self, records: JsonRecords, names: list[str] | None, settled: Types
    ) -> Parsed:
        objects, kept, skipped = self._loaded(records, dict)
        keys = dict.fromkeys(key for each in objects for key in each)
        if names is None and records.is_too_sparse(len(keys), len(objects)):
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

    def _values(self, records: JsonRecords, settled: Types) -> Parsed:
        values, kept, skipped = self._loaded(records, object)
        column = self._column(records, VALUE, values, kept, settled.get(VALUE, NULL), False)
        return Parsed({VALUE: column} if len(kept) else {}, len(kept), skipped)

    @functools.cached_property
    def _texts(self) -> set[str]:
        return {name for name, field in (self.fields or {}).items() if isinstance(field, Text)}

    def _completed(
        self, records: JsonRecords, columns: dict[str, Any], kept: Array, skipped: list[str]
    ) -> Parsed:
        """Fill in the columns that are kept as they were written."""
        for name, column in columns.items():
            columns[name] = records.as_written(name, kept) if column is None else column
        return Parsed(columns, len(kept), skipped, unchosen=[] if columns else records.keys[0])

    def _column(
        self,
        records: JsonRecords,
        name: str,
        values: list[Any],
        kept: Array,
        kind: Any,
        is_key: bool,
    ) -> Any:
        """An array of Python's values, or None if their text is to be kept as it was written.

        `kind` is the column's type so far. The field `is_key` unless it is a member of an object,
        or the one field of records that are not objects. Only a key's text can be kept.
        """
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
            texts = (None if value is None else json.dumps(value) for value in values)
            return None if is_key else pa.array(texts, JSON)
        return pa.array(values, kind)

    def _has_broken_text(self, value: Any) -> bool:
        """Whether a name, or a field that is not kept as written, could not be UTF-8."""
        record = value if isinstance(value, dict) else {VALUE: value}
        chosen = self.fields or dict.fromkeys(record)
        names = [name for name, field in chosen.items() if not isinstance(field, Json)]
        columns = [json_values.values_of([record], name) or [] for name in names]
        plain = [each for each in columns if json_values.type_of(each) != JSON]
        return json_values.is_broken_text([list(record), plain])

    def _loaded(self, records: JsonRecords, wanted: type) -> tuple[list[Any], Array, list[str]]:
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
                elif not problem and _SURROGATE.search(text) and self._has_broken_text(value):
                    problem = (
                        "it has half of a surrogate pair. Mend it, declare its field rb.Json()"
                    )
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
