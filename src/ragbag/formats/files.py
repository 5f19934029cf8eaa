"""What all formats share: having a Plan find values, and turning them into batches."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import ClassVar

import numpy as np

from ragbag.batch.columns import Batch, join_columns, take_rows
from ragbag.batch.gather import OUT_OF_ROOM, Gather
from ragbag.errors import BadValueError, CorruptFileError, Error, SchemaError, place
from ragbag.formats.file_set import FileSet, ReadOptions
from ragbag.formats.plan import Plan, is_measured_by_spans
from ragbag.formats.residency import TooScatteredError
from ragbag.kernels.gather import FIRST_FORMAT_STATUS
from ragbag.kernels.memory import address_of
from ragbag.schema import Field, Schema
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import unknown_field
from ragbag.source import Facts, Request
from ragbag.storage.files import File

PASS_BYTES = 4 * 2**20


class FileSource(FileSet):
    """A subclass makes a Plan for the fields, and adds each file."""

    plan: Plan
    skips_records: ClassVar[bool] = True
    """Whether on_corrupt="skip" is done with once the source is made. If not, see `salvage`."""

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(files, options)
        self._single_field_plans: dict[str, Plan] = {}
        self._lent: dict[int, object] = {}

    @abc.abstractmethod
    def make_plan(self, names: Sequence[str]) -> Plan:
        """A plan for some of the fields in `self.plan`, perhaps to measure them."""

    def probe(self) -> None:
        """Read one record, so that a wrong declaration shows at once and not inside a worker."""
        if self._count and any((self.options.fields or {}).values()):
            passed_over = (CorruptFileError,) if self.options.skip_corrupt else ()
            with contextlib.suppress(*passed_over):
                self.read(Request(np.zeros(1, np.int64), (0, 1)))

    @property
    def schema(self) -> Schema:
        return self.plan.schema

    @property
    def facts(self) -> Facts:
        plan, is_counted = self.plan, len(self.shards) == len(self.files)
        return Facts(
            self.fingerprint,
            self.placement,
            lambda: self.metadata,
            count_up_to=None if is_counted else self.count_up_to,
            skipped=self.skipped,
            is_random=plan.is_random,
            layout=None if plan.decoders else plan.layout,
        )

    def read(self, request: Request) -> list[Batch]:
        plan, indices = self.plan, request.indices
        try:
            gather = self.gather(plan, indices)
        except TooScatteredError:
            return request.split_and_pad(self._read_in_halves(request))
        name, left = None, plan.layout.padded(request.pad).difference(plan.decoders)
        try:
            columns = gather.finish(left, request.bounds)
            for name, decode in plan.decoders.items():
                columns[name] = decode(columns[name], request)
        except BadValueError as error:
            name = plan.names[error.column] if name is None else name
            raise SchemaError(f"{self.where(int(indices[error.row]), name)}: {error}") from None
        return plan.layout.batches(columns, request.bounds, request.pad)

    def _read_in_halves(self, request: Request) -> Batch:
        order, plain = np.argsort(request.indices), request.replace(pad=False)
        halves = [
            FileSource.read(self, plain.replace(indices=half, bounds=(0, len(half))))[0]
            for half in np.array_split(request.indices[order], 2)
        ]
        rows = np.argsort(order)
        return {n: take_rows(join_columns([half[n] for half in halves]), rows) for n in halves[0]}

    def gather(self, plan: Plan, indices: Int64Array, *, measuring: bool = False) -> Gather:
        while True:
            gather = Gather(plan.layout, len(indices))
            if measuring:
                gather.only_measure()
            if self._locate(gather, plan, indices, None):
                return gather

    def locate(self, gather: Gather, indices: Int64Array, rows: Int64Array | None) -> bool:
        return self._locate(gather, self.plan, indices, rows)

    def _locate(
        self, gather: Gather, plan: Plan, indices: Int64Array, rows: Int64Array | None
    ) -> bool:
        if monotonic() > self._next_check or self._residency:
            self._prepare(gather, indices)
        row_table = 0 if rows is None else address_of(rows)
        status = plan.run(gather, self._table_address, address_of(indices), row_table, len(indices))
        if status in OUT_OF_ROOM:
            gather.ask_for_more_room(status)
            return False
        if status:
            position, field, _, _ = gather.fault
            number, record = self._find(int(indices[position]))
            file = self.files[number]
            if status >= FIRST_FORMAT_STATUS:
                raise plan.explain(status, gather, file, self.shard(number), record)
            problem = gather.problem(status, is_raw=field in plan.raw_fields)
            raise SchemaError(f"{place(file.name, record, field)}: {problem}")
        return True

    def _plan_for(self, name: str) -> Plan:
        if name not in self.schema:
            raise unknown_field(name, self.schema)
        if name not in self._single_field_plans:
            self.add_all()
            self._single_field_plans[name] = self.make_plan([name])
        return self._single_field_plans[name]

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        plan = self._plan_for(name)
        if not is_measured_by_spans(plan.readings[name]):
            return super().lengths(name, indices)
        lengths = np.empty(len(indices), np.int64)
        step = 1 + PASS_BYTES * self._count // (sum(self._sizes) + 1)
        for start in range(0, len(indices), step):
            part = indices[start : start + step]
            lengths[start : start + len(part)] = self.gather(plan, part, measuring=True).lengths()
        return lengths

    def spans(self, name: str, indices: Int64Array) -> Int64Array:
        """Each checked value's (address, bytes), for kernels that read it where it lies.

        The field must vary in size and be stored raw. The addresses last as long as this source.
        """
        plan = self._plan_for(name)
        if self._residency:
            self._lent |= {number: self.shard(number) for number in self._files_of(indices)}
        return self.gather(plan, indices).spans()

    def hints(self) -> dict[str, list[Field]]:
        """For each field that is undeclared bytes, the declarations that would fit."""
        return {}

    def verify(self) -> Iterator[str]:
        """Read everything afresh, and say where each damaged place is."""
        self.add_all()
        for number in range(len(self.files)):
            yield from self.read_through(number)

    def read_through(self, number: int) -> Iterator[str]:
        for indices in self.steps_through(number):
            try:
                self.read(Request(indices, (0, len(indices))))
            except Error as error:
                yield str(error)

    def steps_through(self, number: int) -> Iterator[Int64Array]:
        """One file's records, a few megabytes at a time."""
        first, stop = self._starts[number : number + 2].tolist()
        step = 1 + PASS_BYTES * (stop - first) // (self._sizes[number] + 1)
        return (np.arange(start, min(start + step, stop)) for start in range(first, stop, step))
