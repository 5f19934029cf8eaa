"""One call of `rb.write`: its records read, transformed and written, here or by workers."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from ragbag.batch.columns import Batch, column_bytes
from ragbag.batch.flat import copy_flat
from ragbag.errors import SchemaError
from ragbag.progress import Progress
from ragbag.schema import Schema
from ragbag.schema.merge import Declared
from ragbag.turns import call_in_turn
from ragbag.workers import WorkerPool
from ragbag.writing.collector import CHUNK_BYTES, Collector
from ragbag.writing.frames import is_frame
from ragbag.writing.inputs import Input, InputChunk
from ragbag.writing.writer import BaseWriter

MAX_TASK_GROWTH = 4


class Output(Protocol):
    def append(self, record: Any) -> None: ...

    def extend(self, batch: Any) -> None: ...


class _Answer(NamedTuple):
    """What a worker made of its task."""

    input_records: int

    contents: list[Any]
    """Batches, and lists of records."""

    nbytes: int
    time_units: dict[str, str]


@dataclasses.dataclass(frozen=True)
class WriteJob:
    input: Input
    declared: Declared | None
    transform: Callable[[Any], Any] | None
    batch_size: int | None

    def run(self, writer: Output, progress: Progress) -> None:
        size = self.batch_size
        if size is None:
            contents = self.input.everything()
        else:
            contents = ((self._read(each), each.count) for each in self.input.pieces(lambda: size))
        for content, count in contents:
            _add(content, writer)
            progress.advance(count)

    def run_in_workers(self, writer: BaseWriter, progress: Progress, workers: int) -> None:
        """Workers read, transform and encode. This process only writes, so the order is kept."""
        pool = WorkerPool(self._work, workers)
        most_records = 1  # of a task; it grows as far as the size of the results allows

        def tasks() -> Iterator[list[InputChunk]]:
            start = 0

            def task_records() -> int:
                """Smaller tasks near the end keep every worker busy until then."""
                total = self.input.count
                share = most_records if total is None else (total - start) // pool.capacity
                return max(1, min(most_records, share))

            cut = self.input.pieces if self.transform else self.input.pieces_to_copy
            pieces = cut(lambda: self.batch_size or task_records())
            for first in pieces:
                batches = task_records() // self.batch_size if self.batch_size else 1
                task = [first, *itertools.islice(pieces, max(0, batches - 1))]
                start += sum(piece.count for piece in task)
                yield task

        with pool:
            for count, contents, nbytes, time_units in pool.map(tasks()):
                writer._note_time_units(time_units)
                for content in contents:
                    _add(content, writer)
                progress.advance(count)
                fitting = CHUNK_BYTES * count // (nbytes + 1)
                most_records = min(MAX_TASK_GROWTH * count, fitting, self.input.most_at_once)
        if not len(writer) and self.transform is None:
            self.run(writer, progress)  # an input with no records makes no task, but has fields

    def _work(self, task: list[InputChunk]) -> _Answer:
        output = _EncodedOutput(self.declared)
        for piece in task:
            _add(self._read(piece), output)
        output.finish()
        count = sum(piece.count for piece in task)
        return _Answer(count, output.contents, output.nbytes, output.time_units)

    def _read(self, piece: InputChunk) -> Any:
        if self.transform is None:
            return self.input.read(piece)
        records = f"records {piece.start} to {piece.start + piece.count - 1}"
        try:
            result = self.input.transformed(piece, self._call_transform)
        except Exception as error:
            error.add_note(f"The transform was given {records}.")
            raise
        is_records = isinstance(result, Iterable) and not isinstance(result, str | bytes)
        if not (is_records or is_frame(result)):
            raise SchemaError(
                f"the transform returned {type(result).__name__} for {records}. Return a batch, "
                "a data frame or a list of records; for no records, an empty list."
            )
        return result

    def _call_transform(self, batch: Any) -> Any:
        assert self.transform is not None
        return call_in_turn(self.transform, batch)


def _add(content: Any, output: Output) -> None:
    """Write a batch, a data frame or an iterable of records."""
    if isinstance(content, Mapping) or is_frame(content):
        output.extend(content)
    else:
        for record in content:
            output.append(record)


class _EncodedOutput:
    """Encodes a worker's records as flat columns, which are quick to send and to write.

    A worker does not know the types that earlier records had. So from the first value that it
    cannot encode, it passes all on as they are, and the writer takes or refuses them.
    """

    def __init__(self, declared: Declared | None) -> None:
        self.contents: list[Any] = []
        self.nbytes = 0
        self._collector: Collector | None = Collector("", declared, self._keep)
        self.time_units = self._collector.time_units

    def _keep(self, columns: Batch, schema: Schema) -> None:
        self.contents.append({name: copy_flat(column) for name, column in columns.items()})
        self.nbytes += sum(map(column_bytes, columns.values()))

    def append(self, record: Any) -> None:
        if not self._encodes(Collector.append, record):
            self.contents.append([copy.deepcopy(record)])

    def extend(self, batch: Any) -> None:
        if not self._encodes(Collector.extend, batch):
            self.contents.append(copy.deepcopy(batch))

    def _encodes(self, add: Callable[[Collector, Any], None], value: Any) -> bool:
        if self._collector is not None:
            try:
                add(self._collector, value)
            except SchemaError:
                self.finish()
                self.nbytes += CHUNK_BYTES  # the rest is not measured, so tasks must not grow
        return self._collector is not None

    def finish(self) -> None:
        if self._collector is not None:
            self._collector.flush()
            self._collector = None
