"""From a text file's chunks to one Arrow file, whose types hold every value of them all."""

from __future__ import annotations

import abc
import collections
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, ClassVar, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from ragbag.errors import CorruptFileError, LimitError, SchemaError, place
from ragbag.formats.arrow.stream import OPTIONS
from ragbag.formats.arrow.types import TYPE_KEY
from ragbag.formats.text import column_types as types
from ragbag.formats.text.column_types import JSON, NULL, Types
from ragbag.formats.text.content import SKIP_REMEDY, Content, shown
from ragbag.limits import MAX_FIELDS
from ragbag.progress import Progress
from ragbag.schema import Field, Json
from ragbag.schema.dtypes import Array
from ragbag.schema.merge import Declared
from ragbag.schema.notation import format_field
from ragbag.storage.threads import result_of, stop_if_exiting, submit

REPORT_KEY = b"ragbag.report"
UNCHOSEN_NAMED = 20


@dataclasses.dataclass
class Parsed:
    """One chunk's records."""

    columns: dict[str, Any]
    count: int
    skipped: list[str] = dataclasses.field(default_factory=list)
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)
    """By column, a warning that its type may not be the one that was meant."""

    unchosen: list[str] = dataclasses.field(default_factory=list)
    """If it has none of the chosen columns, the names of those that it has."""


Chunk: TypeAlias = Callable[[Types], Parsed]
"""Parses some records. A column whose type so far is the parser's `fallback` gets that type."""


class Parser(abc.ABC):
    """Cuts one file into chunks, which any thread may parse."""

    fallback: ClassVar[Any]
    """The type that holds any column as it was written."""

    has_words_for_null: ClassVar[bool] = False
    """Whether a column of nulls may be something else when it is read as written."""

    def __init__(self, data: Array, name: str, fields: Declared | None, *, skips: bool) -> None:
        self.data, self.name, self.fields, self.skips = data, name, fields, skips

    @abc.abstractmethod
    def chunks(self, content: Content) -> Iterator[Chunk]: ...

    @classmethod
    @abc.abstractmethod
    def is_as_written(cls, field: Field) -> bool:
        """Whether a column that is declared so gets the fallback type."""

    @classmethod
    def bearing_on_values(cls, fields: Declared) -> dict[str, str]:
        """For each field whose declaration may change its values in a copy, what matters of it."""
        bearings = {name: "member" for name in fields if "/" in name}
        for name, field in fields.items():
            if field is not None:
                bearings[name] = str(types.declared_number(field) or type(field).__name__)
        return bearings

    def declared_types(self) -> Types:
        fields = (self.fields or {}).items()
        return {
            name: self.fallback for name, field in fields if field and self.is_as_written(field)
        }

    def fault(self, where: str, problem: str) -> str:
        """The message for a record that is left out. Raises if none may be left out."""
        if not self.skips:
            raise CorruptFileError(f"{where}: {problem}, {SKIP_REMEDY}.")
        return f"{where}: {problem}."


class StartAgainError(Exception):
    """The parser has learned that it misread the file, and will now read it another way."""


def convert(
    parser: Parser,
    new_stream: Callable[[], Any],
    as_written: list[str],
    threads: int,
    facts: dict[str, Any],
    progress: Progress,
) -> Any:
    """Write the Arrow file, and give its stream. The columns `as_written` get the fallback type.

    The types of the first chunk nearly always hold. If they do not, the rest of that pass only
    settles them, and the file is parsed again into a new stream.
    """
    known = parser.declared_types() | dict.fromkeys(as_written, parser.fallback)
    conversion = _Conversion(parser, known, threads, progress)
    while True:
        try:
            if conversion.write(stream := new_stream(), facts):
                return stream
        except StartAgainError:
            conversion = _Conversion(parser, known, threads, progress)


def report_of(data: Array) -> dict[str, Any]:
    """The facts that `convert` was given, with messages under "skipped" and "doubts"."""
    reader = pa.ipc.open_file(pa.py_buffer(data))
    last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
    return dict(json.loads(last.custom_metadata[REPORT_KEY]))


class _Conversion:
    def __init__(self, parser: Parser, known: Types, threads: int, progress: Progress) -> None:
        self._parser, self._known, self._progress = parser, known, progress
        # Lines are counted for each message, which is quick only if the messages come in order.
        self._threads = 1 if parser.skips else threads
        self._settled: Types = {}
        self._doubts: dict[str, str] = {}
        self._count = 0

    def write(self, stream: Any, facts: dict[str, Any]) -> bool:
        """One pass through the file. Says whether the types held to its end."""
        parser = self._parser
        content = Content(parser.data, parser.name, may_be_cut=parser.skips)
        chunks, first, skipped = self._parsed(content), [], []
        for parsed in chunks:
            first.append(parsed)
            if parsed.count:
                break
        if first and not self._settled:
            # An Arrow file needs a column, and the error for a misspelled field lists these.
            self._settled = dict.fromkeys(first[-1].unchosen[:UNCHOSEN_NAMED], NULL)
        tried, schema, self._count = dict(self._settled), self._schema(), 0
        with pa.ipc.new_file(stream, schema, options=OPTIONS) as writer:
            for parsed in itertools.chain(first, chunks):
                stop_if_exiting()
                self._progress.advance(0)
                skipped += parsed.skipped
                if parsed.count and self._settled == tried:
                    writer.write_batch(self._batch(parsed.columns, parsed.count, schema))
                self._count += parsed.count
            skipped += filter(None, [content.damage])
            report = json.dumps(facts | {"skipped": skipped, "doubts": self._doubts})
            writer.write_batch(self._batch({}, 0, schema), custom_metadata={REPORT_KEY: report})
        if self._count and not self._settled:
            raise SchemaError(f"{place(parser.name)}: its records have no fields.")
        return self._settled == tried

    def _parsed(self, content: Content) -> Iterator[Parsed]:
        """Each chunk in order. Other threads parse those that follow, with the types so far."""
        waiting: collections.deque[tuple[Chunk, Future[Parsed]]] = collections.deque()
        for number, chunk in enumerate(self._parser.chunks(content)):
            if not number or self._threads < 2:
                yield self._checked(chunk, chunk(self._known | self._settled))
                continue
            parse = functools.partial(chunk, self._known | self._settled)
            waiting.append((chunk, submit(parse, "ragbag-parse")))
            if len(waiting) > self._threads:
                chunk, future = waiting.popleft()
                yield self._checked(chunk, result_of(future))
        for chunk, future in waiting:
            yield self._checked(chunk, result_of(future))

    def _checked(self, chunk: Chunk, parsed: Parsed) -> Parsed:
        """Widen the types to hold a chunk. It is parsed again if a column must be as written."""
        fallback, settled = self._parser.fallback, self._settled
        for name, column in parsed.columns.items():
            if settled.get(name) != fallback and name in parsed.doubts:
                self._doubts[name] = parsed.doubts[name]
            common = types.common_type(settled.get(name, NULL), column.type)
            settled[name] = fallback if common is None or not _fits(column, common) else common
        if len(settled) > MAX_FIELDS:
            raise LimitError(
                f"{place(self._parser.name)} has more than {MAX_FIELDS:,} fields. Name those that "
                "you need in fields=."
            )
        if any(settled[name] == fallback != each.type for name, each in parsed.columns.items()):
            return chunk(self._known | settled)
        return parsed

    def _stored_type(self, name: str) -> Any:
        """Decimal text is rounded to a declared float, and 12.0 may be declared an integer."""
        kind = self._settled[name]
        declared = types.declared_number((self._parser.fields or {}).get(name))
        leaf = types.leaf_type(kind)
        if declared is None or leaf not in types.NUMBERS:
            return kind
        is_cast = leaf == types.FLOAT or pa.types.is_floating(declared)
        return types.with_leaf_type(kind, declared) if is_cast else kind

    def _schema(self) -> Any:
        note = {TYPE_KEY: format_field(Json())}
        return pa.schema(
            pa.field(name, self._stored_type(name), metadata=note if kind == JSON else None)
            for name, kind in self._settled.items()
        )

    def _batch(self, columns: dict[str, Any], count: int, schema: Any) -> Any:
        arrays = []
        for field in schema:
            column = columns.get(field.name)
            is_absent = column is None or column.type == NULL
            arrays.append(pa.nulls(count, field.type) if is_absent else self._cast(column, field))
        return pa.record_batch(arrays, schema)

    def _cast(self, column: Any, field: Any) -> Any:
        if column.type == field.type:
            return column
        cast = _cast_exactly(column, field.type)
        if cast is None:
            row = next(n for n in range(len(column)) if not _fits(column[n : n + 1], field.type))
            raise SchemaError(
                f"{place(self._parser.name, self._count + row, field.name)}: "
                f"{shown(str(column[row].as_py()))} does not fit "
                f"{types.leaf_type(field.type).to_pandas_dtype().__name__}. Declare a wider dtype."
            )
        return cast


def _fits(column: Any, kind: Any) -> bool:
    return column.type in (kind, NULL) or _cast_exactly(column, kind) is not None


def _cast_exactly(column: Any, kind: Any) -> Any:
    """None if a value would change by more than the rounding of a float."""
    try:
        cast = column.cast(kind)
    except pa.ArrowInvalid:
        return None
    if pa.types.is_floating(types.leaf_type(kind)) and types.leaf_type(kind) != types.FLOAT:
        before, after = (types.leaves(each).cast(types.FLOAT) for each in (column, cast))
        if pc.any(pc.not_equal(pc.is_inf(before), pc.is_inf(after))).as_py():
            return None
    return cast
