"""Data that pyarrow decodes to Arrow: it is kept in memory while that is little, else in the cache.

Writing to the cache takes about as long as decoding does, and small data gains nothing by it.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import pyarrow as pa

from ragbag.formats.arrow.contents import Contents, NotInPlaceError
from ragbag.formats.arrow.foreign import (
    contents_in_place,
    contents_of_batches,
    is_whole,
    write_batches,
)
from ragbag.progress import Unseen
from ragbag.storage import cache
from ragbag.storage.threads import stop_if_exiting

MEMORY_BYTES = 512 * 2**20
"""How much decoded data all the datasets of a process may keep in memory."""

MOST_IN_MEMORY = 1024
"""A limit on the number of lists that are kept, as each new one adds up the others' sizes."""

Decode: TypeAlias = Callable[[], tuple[Any, Iterable[Any]]]
"""Gives a schema with no dictionaries, and valid batches of it."""

_in_memory: dict[int, int] = {}
"""The bytes of each list of batches that is kept. Each change is one operation, so no lock."""


class _Batches(list[Any]):
    """A list that counts against the memory for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        weakref.finalize(self, _in_memory.pop, id(self), None).atexit = False

    def take(self, batches: Iterator[Any]) -> bool:
        """Take batches while there is room. Says whether that was all of them."""
        size, room = 0, min(MEMORY_BYTES, cache.cache_limit()) - sum(_in_memory.copy().values())
        while size < room:
            stop_if_exiting()
            if (batch := next(batches, None)) is None:
                return True
            self.append(batch)
            _in_memory[id(self)] = size = size + batch.get_total_buffer_size()
        return False

    def drained(self) -> Iterator[Any]:
        self.reverse()
        while self:
            yield self.pop()


def decoded_contents(key: str, digest: str, decode: Decode, *, is_costly: bool = False) -> Contents:
    """The decoded data, from the cache if it is there. `key` must begin with the file's key.

    Data that `is_costly` to get again always goes into the cache.
    """
    if (copy := cache.load(key, "data")) is not None and is_whole(copy):
        return contents_in_place(copy, digest)
    begun: list[tuple[Any, Iterable[Any]]] = []  # a decoding that memory had no room to finish
    if not is_costly and len(_in_memory) < MOST_IN_MEMORY:
        (schema, batches), kept = decode(), _Batches()
        rest = iter(batches)
        if kept.take(rest):
            return contents_in_memory(schema, kept, digest)
        begun.append((schema, itertools.chain(kept.drained(), rest)))

    def build(entry: cache.Entry) -> None:
        write_batches(entry, *(begun.pop() if begun else decode()), Unseen())

    return contents_in_place(cache.cached(key, "data", build, is_whole), digest)


def contents_in_memory(schema: Any, batches: list[Any], digest: str) -> Contents:
    try:
        contents = contents_of_batches(schema, batches, None, digest)
    except NotInPlaceError:  # they are slices, and a copy makes their arrays begin at 0
        batches[:] = [pa.ipc.read_record_batch(batch.serialize(), schema) for batch in batches]
        contents = contents_of_batches(schema, batches, None, digest)
    contents.all_batches = lambda: batches
    return contents
