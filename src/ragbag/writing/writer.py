"""`rb.Writer` and `rb.write`."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from ragbag.batch.columns import Batch
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError, place
from ragbag.formats.sink import WriteOptions
from ragbag.progress import Progress
from ragbag.schema import Schema
from ragbag.schema.merge import FieldsArgument, parse_fields
from ragbag.storage.files import PathArgument
from ragbag.writing.collector import RUN_BYTES, Collector
from ragbag.writing.target import FileTarget, Target

MAX_COPY_RECORDS = 2**18
PROGRESS_RECORDS = 64


class _Output:
    """A target that gives up for good at the first failure, so that no gap goes unnoticed."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.state = "open"

    def write(self, columns: Batch, schema: Schema) -> None:
        try:
            self.target.write(columns, schema)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        self.state = "aborted"
        self.target.abort()


class Writer:
    """Writes records to `path`, whose suffix picks the format. Use it in a `with` block.

    The data appears only on a clean close: an exception that leaves the block publishes nothing.
    """

    def __init__(
        self,
        path: PathArgument,
        fields: FieldsArgument = None,
        overwrite: bool = False,
        *,
        format: str | None = None,
        compression: str | Mapping[str, str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        describe: bool = True,
    ) -> None:
        self._name, declared = os.fspath(path), parse_fields(fields)
        options = WriteOptions(compression, metadata, describe)
        output = _Output(FileTarget(Path(path).expanduser(), format, options, overwrite=overwrite))
        self._collector = Collector(self._name, declared, output.write)
        self._lock = threading.Lock()
        self._output = output

    def append(self, record: Any) -> None:
        """Add one record: a dict, or a tuple or bare array that matches `fields=` by position.

        A record that raises SchemaError is left out, and the writer can go on.
        """
        with self._lock:
            if self._output.state != "open":
                raise self._not_open()
            self._collector.append(record)

    def extend(self, batch: Mapping[str, Any]) -> None:
        """Add a batch: a dict of arrays, Ragged or lists. This is the fast way."""
        with self._lock:
            if self._output.state != "open":
                raise self._not_open()
            self._collector.extend(batch)

    def __len__(self) -> int:
        return self._collector.count

    def close(self) -> None:
        """Publish what was written."""
        with self._lock:
            if self._output.state == "closed":
                return
            if self._output.state != "open":
                raise self._not_open()
            try:
                self._collector.flush()
                self._output.target.commit(self._collector.schema)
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
        if hasattr(self, "_output") and self._output.state == "open":
            message = f"{place(self._name)} was not written: its rb.Writer was never closed."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def write(
    path: PathArgument,
    records: Any,
    fields: FieldsArgument = None,
    overwrite: bool = False,
    **options: Any,
) -> int:
    """Write all `records` and return their number. The options are those of `Writer`.

    `records` is any iterable, an object with `__len__` and `__getitem__`, a Dataset or one batch.
    """
    if isinstance(records, Dataset):
        given = parse_fields(fields) or {}
        fields = {name: given.pop(name, None) or field for name, field in records.schema.items()}
        fields = (fields | given) or None
    with Writer(path, fields, overwrite, **options) as writer:
        add_all(writer, records)
    return len(writer)


def add_all(writer: Writer, records: Any) -> None:
    if isinstance(records, Mapping):
        writer.extend(records)
        return
    is_indexed = hasattr(records, "__len__") and not hasattr(records, "__iter__")
    total = len(records) if is_indexed or isinstance(records, Dataset | list) else None
    with Progress("writing", total, unit="records") as progress:
        if isinstance(records, Dataset):
            for batch, count in records.batches(RUN_BYTES, MAX_COPY_RECORDS):
                writer.extend(batch)
                progress.advance(count)
            return
        each: Iterable[Any] = map(records.__getitem__, range(total or 0)) if is_indexed else records
        for count, record in enumerate(each, 1):
            writer.append(record)
            if not count % PROGRESS_RECORDS:
                progress.advance(PROGRESS_RECORDS)
