"""`rb.Writer`."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from ragbag.batch.columns import Batch
from ragbag.errors import UsageError, place
from ragbag.formats.registry import TFRECORD, format_by_name
from ragbag.formats.sink import WriteOptions
from ragbag.schema import Schema
from ragbag.schema.merge import Declared, FieldsArgument, parse_fields
from ragbag.storage.failures import explained
from ragbag.storage.files import PathArgument
from ragbag.storage.find import StorageOptions, location_of
from ragbag.storage.location import LocalLocation
from ragbag.writing.collector import Collector
from ragbag.writing.folder import FolderTarget
from ragbag.writing.target import REMEDY, FileTarget, Target


class _Output:
    """A target that gives up for good at the first failure, so that no gap goes unnoticed."""

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self.state = "open"

    def write(self, columns: Batch, schema: Schema) -> None:
        try:
            with explained(self.name, REMEDY):
                self.target.write(columns, schema)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        self.state = "aborted"
        self.target.abort()


class BaseWriter:
    """Checks records, and passes them to a target."""

    def __init__(self, name: str, declared: Declared | None, target: Target) -> None:
        self._name, self._owner, output = name, os.getpid(), _Output(name, target)
        try:
            self._collector = Collector(name, declared, output.write)
        except BaseException:
            output.abort()
            raise
        self._lock = threading.Lock()
        self._output = output

    @property
    def target(self) -> Target:
        return self._output.target

    def _note_time_units(self, units: dict[str, str]) -> None:
        """For the columns that a worker sends next, whose times have become plain counts."""
        for name, unit in units.items():
            self._collector.note_time_unit(name, unit)

    def append(self, record: Any) -> None:
        """Add one record. One that raises SchemaError is left out, and the writer can go on.

        Args:
            record: A dict, or a tuple or bare array that matches `fields=` by position.

        Examples:
            >>> with rb.Writer("a.arrow") as writer:
            ...     writer.append({"n": 1})
            >>> len(writer)
            1
        """
        with self._lock:
            if self._output.state != "open":
                raise self._not_open()
            self._collector.append(record)

    def extend(self, batch: Any) -> None:
        """Add a batch of records, which is faster than adding each alone.

        Args:
            batch: A dict of arrays, Ragged or lists, or a data frame.

        Examples:
            >>> with rb.Writer("a.arrow") as writer:
            ...     writer.extend({"n": np.arange(100)})
            >>> len(writer)
            100
        """
        with self._lock:
            if self._output.state != "open":
                raise self._not_open()
            self._collector.extend(batch)

    def __len__(self) -> int:
        return self._collector.count

    def close(self) -> None:
        """Finish writing, and make the data visible. The end of a `with` block does this.

        Examples:
            >>> writer = rb.Writer("a.arrow")
            >>> writer.append({"n": 1})
            >>> writer.close()
            >>> len(rb.open("a.arrow"))
            1
        """
        with self._lock:
            if self._output.state == "closed":
                return
            if self._output.state != "open":
                raise self._not_open()
            try:
                self._collector.flush()
                with explained(self._name, REMEDY):
                    self.target.commit(self._collector.schema)
            except BaseException:
                self._output.abort()
                raise
            self._output.state = "closed"

    def _not_open(self) -> UsageError:
        why = "is closed" if self._output.state == "closed" else "failed, and published nothing"
        return UsageError(f"{place(self._name)}: this writer {why}. Start a new one.")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        elif self._output.state == "open":
            self._output.abort()

    def __del__(self) -> None:
        if hasattr(self, "_output") and self._output.state == "open" and self._owner == os.getpid():
            with contextlib.suppress(RuntimeError):  # collected on one of its own threads
                self._output.abort()
            message = f"{place(self._name)} was not written: its rb.Writer was never closed."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class Writer(BaseWriter):
    """Writes records to a file or a folder of shards. Use it in a `with` block.

    The data appears only when the writer closes. If an exception leaves the block, none appears.

    Args:
        path: A file or URL, whose suffix picks the format. One that ends in a slash, or is a
            folder, gets shards.
        fields: The types of some or all of the fields. The rest are inferred from the records.
        overwrite: Whether to replace what is at the path.
        append: Whether to add shards to those that a folder has.
        format: "arrow", "parquet" or "tfrecord", for a folder or a name whose suffix does not tell.
        shard_size: About how many bytes of values each shard holds, such as "1GB".
        compression: For Arrow "zstd" or "lz4", or a dict of them by field. For TFRecord "gzip" or
            "zlib". For Parquet "zstd", the default, or "snappy", "gzip", "lz4", "brotli" or "none".
        metadata: Any JSON, which is read back as `ds.metadata`.
        describe: Whether each TFRecord record also stores the types of its fields, so that readers
            need not declare them.
        storage_options: fsspec's options for a URL.

    Examples:
        >>> with rb.Writer("train.arrow") as writer:
        ...     writer.append({"tokens": [1, 2, 3], "text": "abc"})
        >>> rb.open("train.arrow")[0]["tokens"]
        array([1, 2, 3])
    """

    def __init__(
        self,
        path: PathArgument,
        fields: FieldsArgument = None,
        overwrite: bool = False,
        *,
        append: bool = False,
        format: str | None = None,
        shard_size: int | str | None = None,
        compression: str | Mapping[str, str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        describe: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        declared, options = parse_fields(fields), WriteOptions(compression, metadata, describe)
        location = location_of(path, storage_options)
        name = os.fspath(path) if isinstance(location, LocalLocation) else location.name
        # pathlib drops a trailing slash, so the options for folders also say what is meant.
        is_sharded, is_folder = append or shard_size is not None, _is_folder(path)
        if is_sharded and not is_folder and format_by_name(location.name):
            raise UsageError(
                f"{place(name)}: append= and shard_size= are for a folder of shards. "
                "End the path with a slash."
            )
        target: Target
        with explained(name, REMEDY):
            if is_folder or is_sharded:
                target = FolderTarget(
                    location, format, options, shard_size, append=append, overwrite=overwrite
                )
            else:
                target = FileTarget(location, format, options, overwrite=overwrite)
        super().__init__(name, declared, target)


def keeps_metadata(path: PathArgument, options: Mapping[str, Any]) -> bool:
    """All but a lone TFRecord file do. `options` are those of `Writer`."""
    is_sharded = _is_folder(path) or options.get("append") or options.get("shard_size") is not None
    return is_sharded or format_by_name(os.fspath(path), options.get("format")) != TFRECORD


def _is_folder(path: PathArgument) -> bool:
    name = os.fspath(path).removeprefix("file://")
    return name.endswith("/") or os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112
