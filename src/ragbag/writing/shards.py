"""Rolling columns into shards of a set size."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from concurrent.futures import Future, wait

from ragbag.batch.columns import Batch, batch_length, column_bytes
from ragbag.batch.flat import split_by_bytes
from ragbag.formats.registry import Registered
from ragbag.formats.sink import Sink, WriteOptions
from ragbag.progress import Unseen
from ragbag.reader.backend import ReadOptions
from ragbag.schema import Schema
from ragbag.storage.files import file_of
from ragbag.storage.job import StagingArea
from ragbag.storage.manifest import ListedFile
from ragbag.storage.publish import PendingFile
from ragbag.storage.threads import is_exiting, result_of, submit
from ragbag.writing.target import Target

STORED_AT_ONCE = 2
"""Full shards that may be on their way to the disk or server while the next is written."""

INTERRUPTED_SECONDS = 0.3
"""How long Ctrl-C waits for them."""


@dataclasses.dataclass(frozen=True)
class Sharding:
    """How one job makes its shards. Any process or machine may be given it."""

    staging: StagingArea
    format: Registered
    suffix: str
    options: WriteOptions
    size: int

    def sink(self, name: str) -> Sink:
        folder = self.staging.folder
        return self.format.sink(folder.workplace(), (folder / name).name, self.options)


@dataclasses.dataclass(frozen=True)
class WrittenShards:
    """What one writer adds to a job."""

    shards: list[ListedFile]
    schema: Schema

    @property
    def count(self) -> int:
        return sum(shard.summary.count for shard in self.shards)


class ShardTarget(Target):
    """Its commit only completes `part`, which the job's own commit makes visible."""

    def __init__(self, sharding: Sharding, label: str = "") -> None:
        """`label` tells this writer from the job's others, and sorts as their records should."""
        self._sharding, self._prefix = sharding, f"part-{sharding.staging.job}{label}"
        self._sink: Sink | None = None
        self._number = self._bytes = 0
        self._storing: collections.deque[Future[ListedFile]] = collections.deque()
        self._stored: list[ListedFile] = []
        self.part = WrittenShards([], {})

    @property
    def _name(self) -> str:
        return f"{self._prefix}-{self._number:05d}{self._sharding.suffix}"

    @property
    def is_empty(self) -> bool:
        return not self._number and self._sink is None

    def write(self, columns: Batch, schema: Schema) -> None:
        size = self._sharding.size
        first = next(split_by_bytes(columns, size - self._bytes))
        self._add(first, schema)
        if (done := batch_length(first)) < batch_length(columns):
            rest = {name: column[done:] for name, column in columns.items()}
            self.roll(schema)
            for piece in split_by_bytes(rest, size):
                self._add(piece, schema)

    def _add(self, columns: Batch, schema: Schema) -> None:
        self.begin().write(columns, schema)
        self._bytes += sum(map(column_bytes, columns.values()))
        if self._bytes >= self._sharding.size:
            self.roll(schema)

    def begin(self) -> Sink:
        self._sink = self._sink or self._sharding.sink(self._name)
        return self._sink

    def roll(self, schema: Schema) -> None:
        """End the shard that has been begun, if any has."""
        if self._sink is not None:
            pending = self._sink.finish(schema)
            self._wait(STORED_AT_ONCE - 1)
            store = functools.partial(self._store, self._name, pending)
            self._storing.append(submit(store, "ragbag-store"))
            self._sink, self._number, self._bytes = None, self._number + 1, 0

    def _store(self, name: str, pending: PendingFile) -> ListedFile:
        try:
            path = pending.path  # `local_file` may wait for the file's time to pass
            file = file_of(str(path), str(path.resolve()), path.stat()).replace(inode=0)
            summary = self._sharding.format.backend([file], ReadOptions()).look(file, Unseen())[0]
            self._sharding.staging.put(name, pending)
        finally:
            pending.discard()
        return ListedFile(name, file.size, summary)

    def _wait(self, left: int) -> None:
        while len(self._storing) > left:
            self._stored.append(result_of(self._storing[0]))
            self._storing.popleft()

    def commit(self, schema: Schema) -> None:
        self.roll(schema)
        self._wait(0)
        self.part = WrittenShards(self._stored, schema)

    def abort(self) -> None:
        if self._sink is not None:
            self._sink.abort()
        is_interrupted = isinstance(sys.exception(), KeyboardInterrupt) or is_exiting()
        wait(self._storing, INTERRUPTED_SECONDS if is_interrupted else None)

    @property
    def has_stopped(self) -> bool:
        """Whether no shard is still on its way."""
        return all(future.done() for future in self._storing)
