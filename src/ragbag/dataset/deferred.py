"""Fields that are read only if they are used.

A user's function gets a `LazyBatch`, in which some fields are still `Deferred`. Whoever calls the
function notes which fields it asked for, and has those read beforehand the next time.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ragbag.batch.ragged import Ragged
from ragbag.batch.record import Record
from ragbag.kernels.crc import checksum
from ragbag.schema import Field
from ragbag.schema.media import Media
from ragbag.source import Change, Request, Source

MAX_SINGLE_READS = 3
"""After this many fields were read one by one, a request's fields are read together."""

TREE_MODULES = {"jax.tree_util", "torch.utils._pytree"}

_UNREAD = object()
_registered: set[str] = set()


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


class LazyBatch(Record):
    """A batch or record whose Deferred values are read when they are asked for."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        return value_of(super().__getitem__(name))

    def __iter__(self) -> Iterator[str]:
        """With its own `__iter__`, a dict's values go through `__getitem__` in `{**batch}` too."""
        return super().__iter__()

    def _plain(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def get(self, name: str, default: Any = None) -> Any:
        return value_of(super().get(name, default))

    def pop(self, name: str, *default: Any) -> Any:
        return value_of(super().pop(name, *default))

    def popitem(self) -> tuple[str, Any]:
        name, column = super().popitem()
        return name, value_of(column)

    def setdefault(self, name: str, default: Any = None) -> Any:
        return value_of(super().setdefault(name, default))

    def values(self) -> Any:
        return self._plain().values()

    def items(self) -> Any:
        return self._plain().items()

    def copy(self) -> LazyBatch:
        return LazyBatch(unread(self))

    def __or__(self, other: Any) -> Any:
        return LazyBatch(unread(self) | unread(other))

    def __ror__(self, other: Any) -> Any:
        return LazyBatch(unread(other) | unread(self))

    def __eq__(self, other: object) -> bool:
        return self._plain() == other

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._plain(),)


def register_as_tree() -> None:
    """The `tree_map` of JAX and of torch would otherwise pass over a LazyBatch as one leaf."""
    for name in TREE_MODULES - _registered:
        if register := getattr(sys.modules.get(name), "register_pytree_node", None):
            with contextlib.suppress(ValueError):  # another thread was first
                register(LazyBatch, _flatten, _unflatten)
            _registered.add(name)


def _flatten(batch: LazyBatch) -> tuple[list[Any], tuple[str, ...]]:
    return list(batch.values()), tuple(batch)


def _unflatten(first: Any, second: Any) -> dict[str, Any]:
    """JAX passes the names first, and torch the values."""
    is_jax = type(first) is tuple and all(type(name) is str for name in first)
    return dict(zip(*((first, second) if is_jax else (second, first)), strict=True))


def unread(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A plain dict in which what is Deferred stays so."""
    return dict(dict.items(batch) if type(batch) is LazyBatch else batch)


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
