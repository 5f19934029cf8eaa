"""What a format must do to be written."""

from __future__ import annotations

import abc
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ragbag.batch.columns import Batch
from ragbag.errors import UsageError, place
from ragbag.schema import Schema
from ragbag.storage.publish import PendingFile


@dataclasses.dataclass(frozen=True)
class WriteOptions:
    compression: str | Mapping[str, str] | None = None
    metadata: Mapping[str, Any] | None = None
    describe: bool = True


class Sink(abc.ABC):
    """Writes one file into `folder`, unpublished.

    Columns arrive checked and flat: an array, a Ragged, a Blobs or a Nested of those.
    They are the caller's, and must not be kept. A later schema may be wider.
    """

    def __init__(self, folder: Path, name: str, options: WriteOptions) -> None:
        """`name` is the one that the file will have."""
        self.folder = folder
        self.start_file()

    def start_file(self) -> None:
        self.file = PendingFile(self.folder)
        self.file.sync_early()

    @abc.abstractmethod
    def write(self, columns: Batch, schema: Schema) -> None: ...

    @abc.abstractmethod
    def finish(self, schema: Schema) -> PendingFile:
        """Complete the file, and hand it over to be published."""

    def abort(self) -> None:
        self.file.discard()


def plain_metadata(metadata: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    """A copy, as it will read back."""
    try:
        return dict(json.loads(json.dumps(dict(metadata or {}))))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{place(name)}: metadata must be a dict of JSON values: {error}"
        ) from None
