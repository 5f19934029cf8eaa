"""The contract between datasets and whatever supplies their records."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.nested import Nested
from ragbag.batch.pad import PadArgument, pad_batches
from ragbag.batch.ragged import Ragged
from ragbag.batch.record import Record
from ragbag.errors import SchemaError, place
from ragbag.schema import Field, Schema
from ragbag.schema.dtypes import Int64Array


@dataclasses.dataclass(slots=True)
class Request:
    """Several batches to read at once, which spreads the cost of each Python call."""

    indices: Int64Array
    """Contiguous, writable and within range."""

    bounds: Sequence[int]
    """Batch `b` is `indices[bounds[b]:bounds[b + 1]]`."""

    seed: int = 0
    epoch: int = 0
    positions: Sequence[int] = (0,)
    """Where each batch stands in its epoch. No two batches of one epoch share a position."""

    encoded: bool = False
    """Leave images as the bytes that are stored, for copying."""

    def with_indices(self, indices: Int64Array) -> Request:
        return Request(indices, self.bounds, self.seed, self.epoch, self.positions, self.encoded)

    def rng(self, batch: int, stream: int) -> np.random.Generator:
        """Randomness for one batch. Each consumer of a request uses its own `stream`."""
        key = (stream, self.epoch, self.positions[batch])
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))


@dataclasses.dataclass(frozen=True)
class Placement:
    """How records lie in files, for orders that must keep reads together."""

    starts: Int64Array
    """The first record of each file, then the number of records."""

    sizes: Int64Array
    """The bytes that each file takes on local disk."""

    room: int | None
    """The cache's limit if files must pass through it; None if they are read where they lie."""


class Source(abc.ABC):
    """Numbered records. Any thread may read at any time, and a pickled copy reads the same."""

    is_random = False
    """Whether `read` uses the request's seed."""

    skipped: Sequence[str] = ()
    """A message for each damaged place that was left out."""

    @property
    @abc.abstractmethod
    def schema(self) -> Schema: ...

    def certain_fields(self) -> dict[str, Field | None]:
        """The schema, with None for each field that is only judged from a sample."""
        return dict(self.schema)

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, request: Request) -> list[Batch]:
        """The requested batches, in memory that nothing else holds."""

    def read_padded(self, request: Request, pad: PadArgument) -> list[Batch]:
        """`read`, then padding. Files pad values from where they lie."""
        return pad_batches(self.read(request), pad)

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Tells this data from other data, wherever its files lie and whichever fields are read."""

    @property
    def metadata(self) -> dict[str, Any]:
        """What the writer noted about the data as a whole."""
        return {}

    def record(self, index: int) -> Record | None:
        """One record by a short cut, if there is one. With None, `read` gets it or says why not."""
        return None

    def where(self, index: int, field: str | None = None) -> str:
        """Name a record's place for an error message."""
        return place(record=index, field=field)

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        """The size of a field's one varying axis in each record. Files answer without copying."""
        column = self.read(Request(indices, (0, len(indices))))[0][name]
        if not isinstance(column, Ragged | Nested):
            raise SchemaError(f"{place(field=name)}: it has no varying axis to measure.")
        lengths: Int64Array = column.lengths
        return lengths

    def count_up_to(self, wanted: int) -> int:
        """`min(wanted, len(self))`, which files can answer before all of them are indexed."""
        return min(wanted, len(self))

    def is_counted(self) -> bool:
        """Whether `len` and `placement` would answer without indexing more files."""
        return True

    def placement(self) -> Placement | None:
        return None

    def expect(self, indices: Int64Array) -> None:  # noqa: B027
        """A hint that these records will be read soon. It must not block."""
