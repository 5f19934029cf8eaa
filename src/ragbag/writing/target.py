"""Where a writer's columns go."""

from __future__ import annotations

import abc

from ragbag.batch.columns import Batch
from ragbag.errors import UsageError, place
from ragbag.formats.registry import format_by_name
from ragbag.formats.sink import WriteOptions
from ragbag.schema import Schema
from ragbag.storage.files import refuse_special
from ragbag.storage.location import LocalLocation, Location

REMEDY = "Nothing was published. Check the path, its permissions and the space that is free."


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
    """One file."""

    def __init__(
        self, location: Location, format: str | None, options: WriteOptions, *, overwrite: bool
    ) -> None:
        known = format_by_name(location.name, format)
        if known is None:
            raise UsageError(
                f"{place(location.name)}: the suffix picks the format. End the name with .arrow, "
                ".parquet, .tfrecord or .tfrecord.gz, or with / for a folder of shards; or pass "
                "format=."
            )
        sink, name = known.sink, location.name
        if isinstance(location, LocalLocation) and location.path.exists():
            refuse_special(name, location.path.stat())
        if not overwrite:
            location.refuse_existing()
        if isinstance(location, LocalLocation):  # a link is followed, and not replaced
            location = LocalLocation(location.path.resolve())
        self._location, self._overwrite = location, overwrite
        self._sink = sink(location.parent.workplace(), name, options)

    def write(self, columns: Batch, schema: Schema) -> None:
        self._sink.write(columns, schema)

    def commit(self, schema: Schema) -> None:
        self._location.put(self._sink.finish(schema), overwrite=self._overwrite)

    def abort(self) -> None:
        self._sink.abort()
