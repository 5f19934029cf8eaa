"""Reading batches from files, whatever their format: gathering, decoding and wording errors."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from ragbag.batch.columns import Batch, join_columns, take_rows
from ragbag.batch.gather import OUT_OF_ROOM, Gather
from ragbag.errors import BadValueError, CorruptFileError, Error, SchemaError, place
from ragbag.kernels.gather import FIRST_FORMAT_STATUS
from ragbag.kernels.memory import address_of
from ragbag.reader.backend import Locator, Place, Shard
from ragbag.reader.file_list import FileList
from ragbag.schema import Schema
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Origin, Request
from ragbag.storage.files import File


class GatherShare(NamedTuple):
    """Some of a request's records that one gather can take."""

    locator: Locator
    rows: Any
    """Their places in the request: an array or, for all of them, a slice."""


class FileReader(Origin):
    """The half of a FileSource that reads records."""

    def __init__(self, files: FileList) -> None:
        self.list, self.shards = files, files.shards
        self._single_fields: dict[tuple[Locator, str], Locator] = {}

    @property
    def files(self) -> list[File]:
        return self.list.files

    @property
    def schema(self) -> Schema:
        return self.list.locators[0].schema

    def __len__(self) -> int:
        return self.list.count_all()

    def read(self, request: Request) -> list[Batch]:
        self.shards.cold_reads.is_in_epoch = any(request.positions)
        pieces = self.pieces(request.indices)
        locator = pieces[0].locator
        if len(pieces) == 1:
            columns = self._columns(locator, request, locator.left_in_place(request))
        else:
            columns = self._columns_in_pieces(pieces, request)
        if locator.decoded_last:
            self._decode(locator, columns, request, locator.decoded_last)
        if locator.derived:
            return request.split_and_pad({name: columns[name] for name in locator.schema})
        return locator.layout.batches(columns, request.bounds, request.pad)

    def stored_values(self, name: str, indices: Int64Array) -> Any:
        """A field's column, with pictures and sounds left as the bytes of their files."""
        return self.read(Request(indices, (0, len(indices)), encoded=True))[0][name]

    def is_one_piece(self) -> bool:
        locators = self.list.locators
        return self.shards.fit_at_once and locators.count(locators[0]) == len(locators)

    def pieces(self, indices: Int64Array) -> list[GatherShare]:
        """Files that differ in a dtype, or are too many to hold at once, are gathered apart."""
        locators = self.list.locators
        if self.is_one_piece() or not len(indices):
            return [GatherShare(locators[0], slice(None))]
        distinct = list(dict.fromkeys(locators))
        numbers, inverse = np.unique(self.shards.numbers_of(indices), return_inverse=True)
        own = [locators[self.list.locator_numbers[number]] for number in numbers.tolist()]
        keys = np.array([distinct.index(locator) for locator in own])[inverse]
        if not self.shards.fit_at_once:
            keys += len(distinct) * self.shards.groups_that_fit(indices)
        order = np.argsort(keys, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        return [GatherShare(distinct[keys[rows[0]] % len(distinct)], rows) for rows in groups]

    def _columns_in_pieces(self, pieces: list[GatherShare], request: Request) -> Batch:
        parts = []
        for locator, rows in pieces:
            slices = None if request.slices is None else request.slices[rows]
            indices = request.indices[rows]
            own = request.replace(indices=indices, bounds=(0, len(indices)), slices=slices)
            parts.append(self._columns(locator, own, ()))
        places = np.argsort(np.concatenate([rows for _, rows in pieces]))
        shared = [name for name in parts[0] if all(name in part for part in parts)]
        return {n: take_rows(join_columns([part[n] for part in parts]), places) for n in shared}

    def _columns(self, locator: Locator, request: Request, left: Collection[str]) -> Batch:
        """Gather records, and decode the fields that need not wait for whole batches."""
        slices = request.slices
        gather = self.gather(locator, request.indices, left=left, slices=slices)
        try:
            columns = (
                gather.finish(left, request.bounds)
                if slices is None
                else gather.sliced(slices, locator.schema)
            )
        except BadValueError as error:
            raise self.bad_value(error, request, locator.layout.names[error.column]) from None
        if locator.decoders or locator.derived:
            names = (locator.decoders | locator.derived).keys() - locator.decoded_last
            self._decode(locator, columns, request, names)
        return columns

    def _decode(
        self, locator: Locator, columns: Batch, request: Request, names: Collection[str]
    ) -> None:
        name = ""
        try:
            for name, decode in locator.decoders.items():
                if name in names:
                    columns[name] = decode(columns[name], request)
            for name, derive in locator.derived.items():
                if name in names:
                    columns[name] = derive(columns, request, self._records(request.indices))
        except BadValueError as error:
            raise self.bad_value(error, request, name) from None

    def _records(self, indices: Int64Array) -> Iterator[tuple[Shard, int]]:
        numbers = self.shards.numbers_of(indices)
        shards = {number: self.shards.get(number) for number in set(numbers.tolist())}
        records = indices - self.shards.starts[numbers]
        yield from zip(map(shards.__getitem__, numbers.tolist()), records.tolist(), strict=True)

    def bad_value(self, error: BadValueError, request: Request, name: str) -> SchemaError:
        return SchemaError(f"{self.where(int(request.indices[error.row]), name)}: {error}")

    def gather(
        self,
        locator: Locator,
        indices: Int64Array,
        *,
        measuring: bool = False,
        left: Collection[str] | None = None,
        slices: Int64Array | None = None,
    ) -> Gather:
        """Put records into a new Gather, and start again until that has room for them.

        `left` is what the caller will pass to `Gather.finish`, if it is going to call that.
        """
        while True:
            gather = Gather(locator.layout, len(indices))
            if measuring:
                gather.only_measure()
            elif slices is not None:
                gather.only_slice(slices)
            elif left is not None and locator.reads_whole_records:
                gather.copy_early(left)
            if self.locate(gather, indices, None, locator):
                return gather

    def locate(
        self,
        gather: Gather,
        indices: Int64Array,
        rows: Int64Array | None,
        locator: Locator | None = None,
    ) -> bool:
        locator, shards = locator or self.list.locators[0], self.shards
        refetches, row_table = shards.refetches, 0 if rows is None else address_of(rows)
        gather.held.append(shards.pin(indices))
        if shards.cold_reads.may_be_cold() and not gather.is_measuring:
            ask = functools.partial(locator.ask_for_pages, gather, shards.address, indices)
            shards.cold_reads.before_reading(indices, ask)
        status = locator.locate(
            gather, shards.address, address_of(indices), row_table, len(indices)
        )
        if status in OUT_OF_ROOM:
            gather.ask_for_more_room(status)
        elif status:
            number, record = shards.find(int(indices[gather.fault.position]))
            where = Place(shards.entries[number].file.name, record, shards.get(number))
            error = _error_for(status, gather, locator, where)
            is_damage = isinstance(error, CorruptFileError)
            if not (is_damage and (shards.refetches > refetches or shards.refetch(number))):
                raise error
        return not status

    def only(self, locator: Locator, name: str) -> Locator:
        """`locator.only(name)`, which is kept for later reads."""
        if (locator, name) not in self._single_fields:
            self._single_fields[locator, name] = locator.only(name)
        return self._single_fields[locator, name]

    def where(self, index: int, field: str | None = None) -> str:
        number, record = self.shards.find(index)
        own = self.list.backend.where(index, field)
        return own or place(self.shards.entries[number].file.name, record, field)

    def expect(self, indices: Int64Array) -> None:
        self.shards.expect(indices)


def _error_for(status: int, gather: Gather, locator: Locator, where: Place) -> Error:
    fault = gather.fault
    if status >= FIRST_FORMAT_STATUS:
        return locator.explain(status, fault, where)
    problem = gather.problem(status, is_raw=locator.is_raw(fault.field))
    return SchemaError(f"{place(where.file, where.record, fault.field)}: {problem}")
