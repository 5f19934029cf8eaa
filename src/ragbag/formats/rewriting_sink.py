"""Writing a format whose files cannot change their schema, while fields still widen."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import Generic, Self, TypeVar

from ragbag.batch.columns import Batch
from ragbag.formats.sink import Sink, WriteOptions
from ragbag.schema import Schema
from ragbag.storage.publish import PendingFile

REWRITE_AT_ONCE_BYTES = 256 * 2**20


class FilePart(abc.ABC):
    """A file of one schema, written batch by batch."""

    def __init__(self, file: PendingFile, schema: Schema) -> None:
        self.file, self.schema = file, dict(schema)

    @abc.abstractmethod
    def write(self, columns: Batch) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None: ...

    @abc.abstractmethod
    def abandon(self) -> None:
        """Stop using the file, finished or not."""

    @abc.abstractmethod
    def copy_to(self, wider: Self) -> None:
        """Once this is finished, write its records to a part whose fields may be wider."""


Part = TypeVar("Part", bound=FilePart)


class RewritingSink(Sink, Generic[Part]):
    """Begins a new part when a field widens.

    Early on, the old parts are copied into it at once. Later, all are joined at the end, in one
    more pass.
    """

    def __init__(self, folder: Path, name: str, options: WriteOptions) -> None:
        super().__init__(folder, name, options)
        self._parts: list[Part] = []

    @abc.abstractmethod
    def new_part(self, file: PendingFile, schema: Schema) -> Part: ...

    def write(self, columns: Batch, schema: Schema) -> None:
        if not self._parts or self._parts[-1].schema != schema:
            written = sum(part.file.size for part in self._parts)
            self._begin(schema, join=written < REWRITE_AT_ONCE_BYTES)
        self._parts[-1].write(columns)

    def _begin(self, schema: Schema, *, join: bool) -> None:
        if self._parts:
            self._parts[-1].finish()
            self.start_file()
        self._parts.append(self.new_part(self.file, schema))
        while join and len(self._parts) > 1:
            self._parts[0].copy_to(self._parts[-1])
            self._parts.pop(0).file.discard()

    def finish(self, schema: Schema) -> PendingFile:
        if len(self._parts) != 1 or self._parts[0].schema != schema:
            self._begin(schema, join=True)
        self._parts[0].finish()
        return self.file

    def abort(self) -> None:
        for part in self._parts:
            part.abandon()
            part.file.discard()
        super().abort()
