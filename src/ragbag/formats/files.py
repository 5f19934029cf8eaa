"""What all formats share: numbering records across files, and turning spans into batches."""

from __future__ import annotations

import abc
import dataclasses
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from ragbag.batch.columns import Batch, split_batch
from ragbag.batch.gather import Gather, Layout
from ragbag.cpus import usable_cpus
from ragbag.errors import BadValueError, Error, SchemaError, place
from ragbag.formats.decode import Reading
from ragbag.kernels.memory import address_of
from ragbag.schema import Field, List, Schema, Tensor
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.merge import Declared, unknown_field
from ragbag.source import Placement, Request, Source
from ragbag.storage.files import File

NOT_COUNTED = np.iinfo(np.int64).max
PASS_BYTES = 4 * 2**20
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    fields: Declared | None = None
    raw: bool = False
    skip_corrupt: bool = False


@dataclasses.dataclass
class Shard:
    """One file, ready to read."""

    count: int
    digest: str
    """Follows from the content, and not from where the file lies."""

    descriptor: Array
    """What the format's kernel needs to find a record in this file."""

    data: Array
    """The mapped bytes."""


class Plan(abc.ABC):
    """How to find some fields in a source's files. It never changes once made."""

    def __init__(self, readings: dict[str, Reading]) -> None:
        self.readings = readings
        self.names = list(readings)
        self.schema = {name: reading.field for name, reading in readings.items()}
        self.layout = Layout([reading.gathered for reading in readings.values()])
        self.decoders = [(n, r.decode) for n, r in enumerate(readings.values()) if r.decode]

    @abc.abstractmethod
    def run(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        """Call the format's kernel, and return its status. The middle three are addresses."""

    @abc.abstractmethod
    def explain(self, status: int, gather: Gather, file: File, shard: Shard, record: int) -> Error:
        """The error for one of the format's own statuses."""


class FileSource(Source):
    """Files of one format. A subclass adds each as a Shard, and makes a Plan for the fields."""

    format: ClassVar[str]
    plan: Plan

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        self.files, self.options = list(files), options
        self.shards: list[Shard] = []
        self.skipped: list[str] = []
        """With on_corrupt="skip", a message for each damaged stretch."""
        self._table = np.full(2 * len(files) + 2, NOT_COUNTED, np.int64)
        self._table[:2] = len(files), 0
        self._table_address = address_of(self._table)
        self._starts = self._table[1 : len(files) + 2]
        self._count = 0
        self._adding = threading.RLock()
        self._single_field_plans: dict[str, Plan] = {}

    @abc.abstractmethod
    def make_plan(self, names: Sequence[str]) -> Plan:
        """A plan for some of the fields in `self.plan`, perhaps to measure them."""

    def add_more(self, *, everything: bool) -> None:
        """For formats that can start before all their files have been added."""
        raise NotImplementedError

    def add(self, shard: Shard) -> None:
        """Add the next file."""
        number = len(self.shards)
        self._table[len(self.files) + 2 + number] = address_of(shard.descriptor)
        self._starts[number + 1] = self._count + shard.count
        self._count += shard.count
        self.shards.append(shard)

    def probe(self) -> None:
        """Read one record, so that a wrong declaration shows at once and not inside a worker."""
        if self._count and any((self.options.fields or {}).values()):
            self.read(Request(np.zeros(1, np.int64), (0, 1)))

    @property
    def schema(self) -> Schema:
        return self.plan.schema

    def __len__(self) -> int:
        if len(self.shards) < len(self.files):
            with self._adding:
                self.add_more(everything=True)
        return self._count

    def count_up_to(self, wanted: int) -> int:
        while self._count < wanted and len(self.shards) < len(self.files):
            with self._adding:
                self.add_more(everything=False)
        return min(wanted, self._count)

    def read(self, request: Request) -> list[Batch]:
        plan, indices = self.plan, request.indices
        gather = plan.layout.locate(len(indices), self._locate, plan, indices, None)
        number = None
        try:
            columns = gather.finish()
            for number, decode in plan.decoders:
                columns[number] = decode(columns[number], request)
        except BadValueError as error:
            name = plan.names[error.column if number is None else number]
            raise SchemaError(f"{self.where(int(indices[error.row]), name)}: {error}") from None
        return split_batch(dict(zip(plan.names, columns, strict=True)), request.bounds)

    def locate(self, indices: Int64Array, rows: Int64Array | None, gather: Gather) -> None:
        """Put records into the given rows of a gather, whose layout must equal `plan.layout`."""
        self._locate(gather, self.plan, indices, rows)

    def _locate(
        self, gather: Gather, plan: Plan, indices: Int64Array, rows: Int64Array | None
    ) -> None:
        row_table = 0 if rows is None else address_of(rows)
        status = plan.run(gather, self._table_address, address_of(indices), row_table, len(indices))
        if status:
            position, field, _, _ = gather.fault
            number, record = self._find(int(indices[position]))
            file = self.files[number]
            if problem := gather.explain(status):
                raise SchemaError(f"{place(file.name, record, plan.names[field])}: {problem}")
            raise plan.explain(status, gather, file, self.shards[number], record)

    def _plan_for(self, name: str) -> Plan:
        if name not in self.schema:
            raise unknown_field(name, self.schema)
        if name not in self._single_field_plans:
            len(self)
            self._single_field_plans[name] = self.make_plan([name])
        return self._single_field_plans[name]

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        plan = self._plan_for(name)
        if not _is_measured_by_spans(plan.readings[name]):
            return super().lengths(name, indices)
        lengths = np.empty(len(indices), np.int64)
        step = self._records_per_step()
        for start in range(0, len(indices), step):
            part = indices[start : start + step]
            gather = plan.layout.locate(len(part), self._measure, plan, part)
            lengths[start : start + len(part)] = gather.lengths()
        return lengths

    def _measure(self, gather: Gather, plan: Plan, indices: Int64Array) -> None:
        gather.only_measure()
        self._locate(gather, plan, indices, None)

    def spans(self, name: str, indices: Int64Array) -> Int64Array:
        """Each checked value's (address, bytes), for kernels that read it where it lies.

        The field must vary in size and be stored raw. The addresses last as long as this source.
        """
        plan = self._plan_for(name)
        return plan.layout.locate(len(indices), self._locate, plan, indices, None).spans()

    def _find(self, index: int) -> tuple[int, int]:
        """The number of a record's file, and its number in that file."""
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        return number, index - int(self._starts[number])

    def where(self, index: int, field: str | None = None) -> str:
        number, record = self._find(index)
        return place(self.files[number].name, record, field)

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        len(self)
        digests = "".join(f"{shard.count}:{shard.digest};" for shard in self.shards)
        return hashlib.sha256(digests.encode()).hexdigest()

    def placement(self) -> Placement | None:
        len(self)
        sizes = np.array([len(shard.data) for shard in self.shards], np.int64)
        return Placement(self._starts.copy(), sizes, None)

    def describe(self) -> list[dict[str, Any]]:
        """Facts about each file, as plain JSON."""
        len(self)
        return [
            {"file": file.name, "format": self.format, "records": shard.count, "bytes": file.size}
            for file, shard in zip(self.files, self.shards, strict=True)
        ]

    def hints(self) -> dict[str, list[Field]]:
        """For each field that is undeclared bytes, the declarations that would fit."""
        return {}

    def verify(self) -> Iterator[str]:
        """Read everything afresh, and say where each damaged place is."""
        step = self._records_per_step()
        for start in range(0, len(self), step):
            indices = np.arange(start, min(start + step, len(self)))
            try:
                self.read(Request(indices, (0, len(indices))))
            except Error as error:
                yield str(error)

    def _records_per_step(self) -> int:
        """For a pass over many records in little memory."""
        return 1 + PASS_BYTES * len(self) // (sum(file.size for file in self.files) + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._reopen, (self.files, self.options, self.fingerprint())

    @classmethod
    def _reopen(cls, files: list[File], options: ReadOptions, fingerprint: str) -> Self:
        source = cls([file.refreshed() for file in files], options)
        if source.fingerprint() != fingerprint:
            others = " or a file after it" if len(files) > 1 else ""
            raise Error(
                f"{place(files[0].name)}{others} changed since it was opened. Open it again."
            )
        return source


def _is_measured_by_spans(reading: Reading) -> bool:
    field, gathered = reading.field, reading.gathered
    if not isinstance(field, Tensor):
        return isinstance(gathered, List) or reading.decode is None
    if isinstance(gathered, List):
        return field.varying_axes == (0,)
    return isinstance(gathered, Tensor) and len(field.varying_axes) == 1


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` on a thread for each CPU. After an error or Ctrl-C, nothing more is started."""
    threads = min(len(items), usable_cpus())
    if threads < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, "ragbag-open")
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
