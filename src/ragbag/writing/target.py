"""Where a writer's columns go."""

from __future__ import annotations

import abc
from pathlib import Path

from ragbag.batch.columns import Batch
from ragbag.errors import UsageError, place
from ragbag.formats.registry import format_by_name
from ragbag.formats.sink import WriteOptions
from ragbag.schema import Schema
from ragbag.storage.publish import refuse_existing


class Target(abc.ABC):
    """Nothing that it is given shows to readers until `commit`."""

    @abc.abstractmethod
    def write(self, columns: Batch, schema: Schema) -> None:
        """As `Sink.write`."""

    @abc.abstractmethod
    def commit(self, schema: Schema) -> None: ...

    @abc.abstractmethod
    def abort(self) -> None: ...


class FileTarget(Target):
    """One local file."""

    def __init__(
        self, path: Path, format: str | None, options: WriteOptions, *, overwrite: bool
    ) -> None:
        known = format_by_name(path.name, format)
        if known is None:
            raise UsageError(
                f"{place(path)}: the suffix picks the format. End the name with .arrow, .tfrecord or "
                ".tfrecord.gz, or with / for a folder of shards; or pass format=."
            )
        if not overwrite:
            refuse_existing(path)
        self._path, self._overwrite = path.resolve(), overwrite
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._sink = known.sink(self._path.parent, str(path), options)

    def write(self, columns: Batch, schema: Schema) -> None:
        self._sink.write(columns, schema)

    def commit(self, schema: Schema) -> None:
        self._sink.finish(schema).publish(self._path, overwrite=self._overwrite)

    def abort(self) -> None:
        self._sink.abort()
