"""Fields that are read only if they are used.

A user's function gets a `LazyBatch`, in which some fields are still `Deferred`. Whoever calls the
function notes which fields it asked for, and has those read beforehand the next time.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ragbag.batch.ragged import Ragged
from ragbag.kernels.crc import checksum
from ragbag.schema import Field
from ragbag.schema.media import Media
from ragbag.source import Change, Request, Source

MAX_SINGLE_READS = 3
"""After this many fields were read one by one, a request's fields are read together."""

_UNREAD = object()


class Deferred:
    """One field of one batch."""

    __slots__ = ("_digest", "_read", "column", "read_stored")

    def __init__(self, read: Callable[[], Any] | None = None, column: Any = _UNREAD) -> None:
        self._read, self.column, self._digest = read, column, 0
        self.read_stored: Callable[[], Any] | None = None
        """Gives the files of a media field, if the request was for copying."""

    @property
    def is_read(self) -> bool:
        return self.column is not _UNREAD

    def value(self) -> Any:
        if self.column is _UNREAD:
            assert self._read is not None
            self.column = self._read()
            self._digest = _digest(self.column) if self.read_stored else 0
        return self.column

    def has_stored_form(self) -> bool:
        """Whether the files can stand for the values, as nothing has written into those."""
        if self.read_stored is None:
            return False
        return not self.is_read or _digest(self.column) == self._digest

    def __repr__(self) -> str:
        return repr(self.column) if self.is_read else "<a field that has not been read>"


def _digest(column: Any) -> int:
    values = column.values if isinstance(column, Ragged) else column
    return checksum(np.ascontiguousarray(values).reshape(-1).view(np.uint8))


def value_of(column: Any) -> Any:
    return column.value() if type(column) is Deferred else column


def is_repeatable_media(field: Field | None) -> bool:
    """A picture that is read anew would get another crop, which moved boxes do not fit."""
    return isinstance(field, Media) and not (field.is_random or getattr(field, "report", False))


class FieldReader:
    """Reads some fields of a source at once, and leaves the others Deferred."""

    def __init__(self, source: Source) -> None:
        self.source = self.latest = source
        """`latest` is the form of the source that was last read, and so is likely to be next."""
        self._usual: dict[tuple[str, ...], Source] = {}
        self._brief: dict[tuple[str, ...], Source] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldReader, (self.source,)

    def with_only(self, names: Sequence[str], *, is_brief: bool) -> Source:
        """The source with just these fields. Making it may open all its files again."""
        kept, key = self._brief if is_brief else self._usual, tuple(names)
        if (source := self._usual.get(key, kept.get(key))) is None:
            with self._lock:
                if (source := kept.get(key)) is None:
                    source = kept[key] = self.source.rebuilt(Change(names, is_brief))
                    if not is_brief:  # those that served until now hold room in the cache
                        self._brief = {}
        return source

    def read(self, request: Request, names: Collection[str]) -> list[dict[str, Deferred]]:
        """Unpadded batches with every field, of which `names` are in memory."""
        if self.source.facts.has_map:  # a function may give other results if it is called again
            return [
                {n: c if type(c) is Deferred else Deferred(column=c) for n, c in batch.items()}
                for batch in self.source.read(request.replace(pad=False, used=frozenset(names)))
            ]
        reads = _Reads(self, request.replace(encoded=False, pad=False, used=None))
        schema = self.source.schema
        if at_once := [name for name in schema if name in names]:
            self.latest = reads.read(at_once, is_brief=False)
        batches = []
        for number in range(len(request.bounds) - 1):
            batch = {
                name: Deferred(functools.partial(reads.column, name, number)) for name in schema
            }
            for name, field in schema.items():
                if request.encoded and is_repeatable_media(field):
                    batch[name].read_stored = functools.partial(reads.files, name, number)
            batches.append(batch)
        return batches


class _Reads:
    """What has been read for one request."""

    def __init__(self, reader: FieldReader, request: Request) -> None:
        self._reader, self._request, self._single_reads = reader, request, 0
        self._columns: dict[str, list[Any]] = {}
        self._files: dict[str, list[Any]] = {}

    def read(self, names: list[str], *, is_brief: bool) -> Source:
        source = self._reader.with_only(names, is_brief=is_brief)
        batches = source.read(self._request)
        self._columns |= {name: [batch[name] for batch in batches] for name in names}
        return source

    def column(self, name: str, number: int) -> Any:
        if name not in self._columns:
            self._single_reads += 1
            names = [name] if self._single_reads <= MAX_SINGLE_READS else self._all_like(name)
            self.read(names, is_brief=True)
        return self._columns[name][number]

    def _all_like(self, name: str) -> list[str]:
        """Media take long to decode, so none are read but the one that was asked for."""
        fields = self._reader.source.schema.items()
        return [other for other, field in fields if field.delivered == field or other == name]

    def files(self, name: str, number: int) -> Any:
        if name not in self._files:
            source = self._reader.with_only([name], is_brief=False)
            batches = source.read(self._request.replace(encoded=True))
            self._files[name] = [batch[name] for batch in batches]
        return self._files[name][number]
