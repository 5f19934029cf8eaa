"""The one Source of records in files, whatever their format."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ragbag.audio.codecs import header_of
from ragbag.audio.decode import lengths_of_sounds
from ragbag.batch.columns import Batch, join_columns, take_rows
from ragbag.batch.gather import OUT_OF_ROOM, Gather
from ragbag.errors import BadValueError, CorruptFileError, Error, SchemaError, place
from ragbag.kernels.gather import FIRST_FORMAT_STATUS
from ragbag.kernels.memory import address_of, view_at
from ragbag.reader.backend import Backend, Locator, Place, ReadOptions, Shard
from ragbag.reader.decode import is_measured_by_spans
from ragbag.reader.file_list import FileList
from ragbag.schema import Audio, Bytes, List, Schema, Tensor, Text
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.fields import leaf_of
from ragbag.schema.merge import unknown_field
from ragbag.source import Change, Facts, Origin, Placement, Request
from ragbag.storage.files import File

PASS_BYTES = 4 * 2**20
"""How much is touched at a time in a pass over many records."""

PROBED_BYTES = 16 * 2**20
"""A larger record is only measured at opening, and not copied."""

MakeBackend = Callable[[Sequence[File], ReadOptions], Backend]


class GatherShare(NamedTuple):
    """Some of a request's records that one gather can take."""

    locator: Locator
    rows: Any
    """Their places in the request: an array or, for all of them, a slice."""


class FileSource(Origin):
    def __init__(
        self, format: str, make_backend: MakeBackend, files: Sequence[File], options: ReadOptions
    ) -> None:
        self.format, self._make_backend, self.options = format, make_backend, options
        self.list = FileList(make_backend(files, options))
        self.shards = self.list.shards
        self._single_fields: dict[tuple[Locator, str], Locator] = {}
        self._lent: dict[int, Shard] = {}
        self._digest: str | None = None
        self._given, self._files_of_parts = files, np.zeros(0, np.int64)
        self._probe()

    def _probe(self) -> None:
        """Read one record, so that a wrong declaration shows at once and not inside a worker."""
        if not (self.shards.records and any((self.options.fields or {}).values())):
            return
        entry, first = self.shards.entries[self.shards.find(0)[0]], np.zeros(1, np.int64)
        if self.list.backend.starts_small and (
            entry.file.is_remote or entry.part.size > PROBED_BYTES
        ):
            return  # opening promises to read little more than footers
        with contextlib.suppress(*(Error,) if self.options.skip_corrupt else ()):
            if entry.part.size // entry.part.records > PROBED_BYTES:
                self.gather(entry.locator, first, measuring=True)
            else:
                self.read(Request.for_batch(first))

    @property
    def files(self) -> list[File]:
        return self.list.files

    @property
    def schema(self) -> Schema:
        return self.list.locators[0].schema

    @property
    def facts(self) -> Facts:
        locator, is_counted = self.list.locators[0], self.list.is_counted
        is_plain = not (locator.decoders or locator.derived) and self._is_one_piece()
        return Facts(
            self._fingerprint,
            self._placement,
            self._metadata,
            meanings=self._meanings,
            count_up_to=None if is_counted else self.list.count_up_to,
            skipped=self.list.skipped,
            is_random=any(locator.schema[name].is_random for name in locator.decoded_last),
            can_slice=all(each.can_slice for each in set(self.list.locators)),
            layout=locator.layout if is_plain else None,
            files=[self],
        )

    def __len__(self) -> int:
        return self.list.count_all()

    def read(self, request: Request) -> list[Batch]:
        self.shards.cold_reads.is_in_epoch = any(request.positions)
        pieces = self._pieces(request.indices)
        locator = pieces[0].locator
        if len(pieces) == 1:
            is_direct = not locator.derived  # or else padding must wait for the finished columns
            left = locator.layout.padded(is_direct and request.pad).difference(locator.decoders)
            if is_direct and not request.encoded:
                left |= locator.viewed_fields
            columns = self._columns(locator, request, left)
        else:
            columns = self._columns_in_pieces(pieces, request)
        self._decode(locator, columns, request, locator.decoded_last)
        if locator.derived:
            return request.split_and_pad({name: columns[name] for name in locator.schema})
        return locator.layout.batches(columns, request.bounds, request.pad)

    def _is_one_piece(self) -> bool:
        locators = self.list.locators
        return self.shards.fit_at_once and locators.count(locators[0]) == len(locators)

    def _pieces(self, indices: Int64Array) -> list[GatherShare]:
        """Files that differ in a dtype, or are too many to hold at once, are gathered apart."""
        locators = self.list.locators
        if self._is_one_piece() or not len(indices):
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
            raise self._bad_value(error, request, locator.layout.names[error.column]) from None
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
            raise self._bad_value(error, request, name) from None

    def _records(self, indices: Int64Array) -> Iterator[tuple[Shard, int]]:
        numbers = self.shards.numbers_of(indices)
        shards = {number: self.shards.get(number) for number in set(numbers.tolist())}
        records = indices - self.shards.starts[numbers]
        yield from zip(map(shards.__getitem__, numbers.tolist()), records.tolist(), strict=True)

    def _bad_value(self, error: BadValueError, request: Request, name: str) -> SchemaError:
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

    def _only(self, locator: Locator, name: str) -> Locator:
        if (locator, name) not in self._single_fields:
            self._single_fields[locator, name] = locator.only(name)
        return self._single_fields[locator, name]

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        if name not in self.schema:
            raise unknown_field(name, self.schema)
        self.list.count_all()  # a locator is made for the files that are known by then
        sizes = sum(summary.size for summary in self.list.summaries)
        step = 1 + PASS_BYTES * self.shards.records // (sizes + 1)
        lengths = np.empty(len(indices), np.int64)
        for start in range(0, len(indices), step):
            part = indices[start : start + step]
            for locator, rows in self._pieces(part):
                lengths[start : start + step][rows] = self._measure(locator, name, part[rows])
        return lengths

    def _measure(self, locator: Locator, name: str, indices: Int64Array) -> Int64Array:
        if name not in locator.derived and is_measured_by_spans(locator.readings[name]):
            return self.gather(self._only(locator, name), indices, measuring=True).lengths()
        if isinstance(field := self.schema[name], Audio):
            try:
                return lengths_of_sounds(field, self._stored_files(locator, name, indices))
            except BadValueError as error:
                raise self._bad_value(error, Request.for_batch(indices), name) from None
        if not isinstance(field, List) and type(field) not in (Bytes, Text):
            return super().lengths(name, indices)
        column = self.read(Request(indices, (0, len(indices)), encoded=True))[0][name]
        if isinstance(field, Bytes | Text):  # as for stored ones: in bytes, and a null has none
            column = [each.encode() if isinstance(each, str) else each or b"" for each in column]
        return np.fromiter(map(len, column), np.int64)

    def _stored_files(self, locator: Locator, name: str, indices: Int64Array) -> Iterator[Any]:
        """Each record's bytes where they lie, so that looking at a header reads no more."""
        if name not in locator.derived:
            gather = self.gather(self._only(locator, name), indices)
            yield from (view_at(address, size).data for address, size in gather.spans().tolist())
        elif (mapped := locator.map_files(name, indices)) is not None:
            yield from mapped
        else:
            yield from self.read(Request(indices, (0, len(indices)), encoded=True))[0][name]

    def spans(self, name: str, indices: Int64Array) -> Int64Array:
        """Each checked value's (address, bytes), for kernels that read it where it lies.

        The field must vary in size and be stored raw. The addresses last as long as this source.
        """
        numbers = set(self.shards.numbers_of(indices).tolist())
        self._lent |= {number: self.shards.get(number) for number in numbers}
        return self.gather(self._only(self.list.locators[0], name), indices).spans()

    def rebuilt(self, change: Change) -> FileSource:
        options, declared = self.options, self.options.fields or {}
        if change.names and list(change.names) != list(self.schema):
            options = options.replace(fields={name: declared.get(name) for name in change.names})
        if change.as_version_1 and self.list.backend.has_changed_since_version_1:
            options = options.replace(as_version_1=True)
        if options is self.options:
            return self
        if change.is_brief and (shared := self._sharing_shards(change.names or ())) is not None:
            return shared
        # What looking found of remote files holds only for the fields that were wanted then.
        files = self._given if len(self._given) == len(self.files) else self.files
        source = FileSource(self.format, self._make_backend, files, options)
        source.list.skipped = self.list.skipped
        return source

    def _sharing_shards(self, names: Sequence[str]) -> FileSource | None:
        """One field of the files as they are open, unless loading them decodes the others too."""
        is_in_place = self.list.is_counted and self._placement().room is None
        if len(names) > 1 or not is_in_place or any(each.derived for each in self.list.locators):
            return None
        source = object.__new__(FileSource)
        vars(source).update(vars(self), list=copy.copy(self.list))
        source.list.locators = [self._only(each, names[0]) for each in self.list.locators]
        return source

    def file_numbers(self, indices: Int64Array) -> Int64Array:
        """Which file each of these records lies in."""
        if len(self._files_of_parts) < len(self.shards.entries):
            self._files_of_parts = (
                np.cumsum([not entry.number for entry in self.shards.entries]) - 1
            )
        return self._files_of_parts[self.shards.numbers_of(indices)]

    def where(self, index: int, field: str | None = None) -> str:
        number, record = self.shards.find(index)
        own = self.list.backend.where(index, field)
        return own or place(self.shards.entries[number].file.name, record, field)

    def expect(self, indices: Int64Array) -> None:
        self.shards.expect(indices)

    def _metadata(self) -> dict[str, Any]:
        own = list(map(self.list.backend.metadata, self.list.summaries))
        given = {id(file.metadata): file.metadata or {} for file in self.files}
        return {key: value for each in (*own, *given.values()) for key, value in each.items()}

    def _meanings(self) -> dict[str, Any]:
        classes = self._metadata().get("class_names")
        found = self.list.backend.time_units() | (classes if isinstance(classes, dict) else {})
        numbers = {name for name, f in self.schema.items() if isinstance(leaf_of(f), Tensor)}
        return {name: each for name, each in found.items() if name in numbers} | self._sound_rates()

    def _sound_rates(self) -> dict[str, int]:
        """The first record's, in each field whose sounds must all have one rate."""
        rates, first = {}, np.zeros(1, np.int64)
        for name, field in self.schema.items():
            if isinstance(field, Audio) and field.needs_one_rate and len(self):
                with contextlib.suppress(Error):  # reading the record will say what is wrong
                    stored = self.read(Request(first, (0, 1), encoded=True))[0]
                    rates[name] = header_of(stored[name][0]).rate
        return rates

    def _placement(self) -> Placement:
        self.list.count_all()
        return self.shards.placement()

    def _fingerprint(self) -> str:
        if self._digest is None:
            self.list.count_all()
            digests = "".join(f"{each.count}:{each.digest};" for each in self.list.summaries)
            self._digest = hashlib.sha256(digests.encode()).hexdigest()
        return self._digest

    def __reduce__(self) -> tuple[Any, ...]:
        fingerprint, backend = self._fingerprint(), self.list.backend
        unchecked = [not backend.has_checksums(summary) for summary in self.list.summaries]
        arguments = self.format, self._make_backend, self.files, self.options
        return _reopen, (*arguments, fingerprint, unchecked, socket.gethostname())


def _reopen(
    format: str,
    make_backend: MakeBackend,
    files: list[File],
    options: ReadOptions,
    fingerprint: str,
    unchecked: list[bool],
    machine: str,
) -> FileSource:
    """Another machine may have its own copies. Here, only checksums show a file to be the same."""
    is_here = machine == socket.gethostname()
    pairs = zip(files, unchecked, strict=True)
    files = [file if is_here and is_unchecked else file.refreshed() for file, is_unchecked in pairs]
    source = FileSource(format, make_backend, files, options)
    if source.facts.fingerprint() != fingerprint:
        others = " or a file after it" if len(files) > 1 else ""
        raise Error(f"{place(files[0].name)}{others} changed since it was opened. Open it again.")
    return source


def _error_for(status: int, gather: Gather, locator: Locator, where: Place) -> Error:
    fault = gather.fault
    if status >= FIRST_FORMAT_STATUS:
        return locator.explain(status, fault, where)
    problem = gather.problem(status, is_raw=locator.is_raw(fault.field))
    return SchemaError(f"{place(where.file, where.record, fault.field)}: {problem}")
