"""The kinds of input that `rb.write` takes, each read piece by piece."""

from __future__ import annotations

import abc
import dataclasses
import itertools
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch, column_bytes
from ragbag.dataset.calls import Calls
from ragbag.dataset.dataset import Dataset
from ragbag.errors import SchemaError, UsageError
from ragbag.schema import Field, Tensor
from ragbag.schema.media import Media
from ragbag.schema.merge import Declared
from ragbag.source import Request
from ragbag.writing.collector import CHUNK_BYTES
from ragbag.writing.transform import batch_of_records, copied, joined, with_stored_values

MAX_COPY_RECORDS = 2**18
PROGRESS_RECORDS = 64
LIST_RECORDS = 1024
TASKS_IN_CACHE = 16


@dataclasses.dataclass(frozen=True)
class InputChunk:
    """Consecutive records of an input. It is small enough to send to a worker."""

    start: int
    count: int
    content: Any = None
    """The records themselves, if the input cannot be read by index."""


class Input(abc.ABC):
    count: int | None = None
    """The number of records, if it is known beforehand."""

    is_indexed = True
    """Whether workers can read pieces for themselves."""

    most_at_once = 128
    """The records that a worker may hold at once. Small ones can be followed by large ones."""

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker needs no copy of records that it is sent in pieces."""
        return self.__dict__ if self.is_indexed else {}

    def fields(self) -> Declared:
        """Those that are known before any record is read."""
        return {}

    def native_field(self, name: str) -> Field | None:
        """How the input itself reads a field, for the options that a declaration leaves open."""
        return self.fields().get(name)

    def metadata(self) -> dict[str, Any] | None:
        return None

    def pieces(self, size: Callable[[], int]) -> Iterator[InputChunk]:
        """All the records, in pieces of `size()` each, which is asked anew for every piece."""
        start = 0
        while count := min(size(), (self.count or 0) - start):
            yield InputChunk(start, count)
            start += count

    def pieces_to_copy(self, size: Callable[[], int]) -> Iterator[InputChunk]:
        """Like `pieces`, for records that go to no transform. A piece may be shorter."""
        return self.pieces(size)

    @abc.abstractmethod
    def read(self, piece: InputChunk) -> Any:
        """A batch or an iterable of records, to be written as it is."""

    @abc.abstractmethod
    def everything(self) -> Iterator[tuple[Any, int]]:
        """What `read` gives and the number of its records, in the pieces that are quickest."""

    @abc.abstractmethod
    def transformed(self, piece: InputChunk, transform: Callable[[Any], Any]) -> Any:
        """What the user's function returns for the piece as a batch."""


class DatasetInput(Input):
    most_at_once = 4096

    def __init__(self, dataset: Dataset, declared: Declared) -> None:
        arrays = {name for name, field in declared.items() if isinstance(field, Tensor)}
        if media := [name for name in arrays if isinstance(dataset.schema.get(name), Media)]:
            # A slice is another object, so these no longer count as files that are left alone.
            dataset = dataset.map(lambda b: b | {name: b[name][:] for name in media}, threads=True)
        self._dataset, self.count = dataset, len(dataset)
        self._seed = secrets.randbits(63)  # outside a Loader, random draws are fresh each time
        self._calls: Calls | None = None
        if (placement := dataset.source.facts.placement()) and placement.room is not None:
            # Workers that are far apart would evict the files that the others have fetched ahead.
            fitting = self.count * placement.room // (1 + int(placement.sizes.sum()))
            self.most_at_once = max(1, min(self.most_at_once, fitting // TASKS_IN_CACHE))

    def fields(self) -> Declared:
        guessed, schema = self._dataset.source.facts.guessed_fields(), self._dataset.schema
        return {name: None if name in guessed else field for name, field in schema.items()}

    def metadata(self) -> dict[str, Any]:
        return self._dataset.metadata

    def _request(self, piece: InputChunk) -> Request:
        indices = np.arange(piece.start, piece.start + piece.count)
        return Request(indices, (0, piece.count), self._seed, 0, (piece.start,), encoded=True)

    def read(self, piece: InputChunk) -> Batch:
        return self._dataset.source.read(self._request(piece))[0]

    def everything(self) -> Iterator[tuple[Any, int]]:
        return self._dataset.batches(CHUNK_BYTES, MAX_COPY_RECORDS, encoded=True)

    def transformed(self, piece: InputChunk, transform: Callable[[Any], Any]) -> Any:
        self._calls = self._calls or Calls(self._dataset.source, transform, batched=True)
        ((given, result),) = self._calls.results(self._request(piece))
        return with_stored_values(result, given, self.fields())


class BatchInput(Input):
    """A dict of columns."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self._batch = batch

    def pieces(self, size: Callable[[], int]) -> Iterator[InputChunk]:
        lengths = {name: len(column) for name, column in self._batch.items()}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"a batch's columns must be equally long, but found {lengths}.")
        self.count = max(lengths.values(), default=0)
        return super().pieces(size)

    def read(self, piece: InputChunk) -> Batch:
        rows = slice(piece.start, piece.start + piece.count)
        return {name: column[rows] for name, column in self._batch.items()}

    def everything(self) -> Iterator[tuple[Any, int]]:
        yield self._batch, 0

    def transformed(self, piece: InputChunk, transform: Callable[[Any], Any]) -> Any:
        return transform({name: joined(name, each) for name, each in self.read(piece).items()})


class RecordsInput(Input):
    """An iterable of records, or an object with `__len__` and `__getitem__`."""

    def __init__(self, records: Any, *, by_index: bool) -> None:
        """With `by_index`, it is read by index if it can be, even if it can be iterated."""
        self._records = records
        has_index = hasattr(records, "__len__") and hasattr(records, "__getitem__")
        self.count = len(records) if has_index else None
        self.is_indexed = has_index and (by_index or not hasattr(records, "__iter__"))

    def pieces(self, size: Callable[[], int]) -> Iterator[InputChunk]:
        if self.is_indexed:
            yield from super().pieces(size)
            return
        start, stream = 0, iter(self._records)
        while records := list(map(copied, itertools.islice(stream, size()))):
            yield InputChunk(start, len(records), records)
            start += len(records)

    def read(self, piece: InputChunk) -> Iterable[Any]:
        indices = range(piece.start, piece.start + piece.count)
        return piece.content or (self._records[index] for index in indices)

    def everything(self) -> Iterator[tuple[Any, int]]:
        if type(self._records) is list:
            for start in range(0, len(self._records), LIST_RECORDS):
                records = self._records[start : start + LIST_RECORDS]
                yield _as_columns(records) or records, len(records)
            return
        # Each record is written before the next is made, as it may reuse the same memory.
        stream = iter(
            self.read(InputChunk(0, self.count or 0)) if self.is_indexed else self._records
        )
        for first in stream:
            rest = itertools.islice(stream, PROGRESS_RECORDS - 1)
            yield itertools.chain([first], rest), PROGRESS_RECORDS

    def transformed(self, piece: InputChunk, transform: Callable[[Any], Any]) -> Any:
        records = piece.content or map(copied, self.read(piece))
        return transform(batch_of_records(records, piece.start))


def _as_columns(records: list[Any]) -> Batch | None:
    """The records as a batch, which is written faster, if they are like dicts of small values."""
    first = records[0]
    if any(type(record) is not dict or record.keys() != first.keys() for record in records):
        return None
    if not all(isinstance(value, int | float | str | np.generic) for value in first.values()):
        return None
    batch = {name: [record[name] for record in records] for name in first}
    return batch if sum(map(column_bytes, batch.values())) <= CHUNK_BYTES else None


def refuse_non_records(records: Any) -> None:
    if getattr(records, "batch_size", None) and hasattr(records, "sampler"):
        raise UsageError("a loader gives batches. Write its dataset, or extend() an rb.Writer.")
    if hasattr(type(records), "collect_schema") and not hasattr(records, "__len__"):
        raise UsageError("a LazyFrame has no records yet. Pass frame.collect_batches().")
    if isinstance(records, str | bytes | os.PathLike) or not (
        hasattr(records, "__iter__") or hasattr(records, "__getitem__")
    ):
        raise UsageError(f"rb.write(path, records) needs records, not {type(records).__name__}.")
