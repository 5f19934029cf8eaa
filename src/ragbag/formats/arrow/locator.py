"""Running the Arrow kernels for some fields, and their statuses as errors."""

from __future__ import annotations

import functools

import numpy as np

from ragbag.batch.gather import Fault, Gather
from ragbag.errors import CorruptFileError, Error, SchemaError, place
from ragbag.formats.arrow.chains import ShardMaker
from ragbag.formats.arrow.kernels import general, levels, locate, pages
from ragbag.formats.arrow.objects import BY_PYARROW, read_objects
from ragbag.formats.arrow.seal import REMEDY
from ragbag.formats.arrow.value_compression import unpack
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.reader.backend import Derive, Locator, Place
from ragbag.reader.decode import Reading
from ragbag.schema import List, Tensor
from ragbag.schema.dtypes import Int64Array


class ArrowLocator(Locator):
    def __init__(self, readings: dict[str, Reading], first_chain: int = 0) -> None:
        """A shard has a chain of levels for each gathered field. These begin at `first_chain`."""
        derived: dict[str, Derive] = {
            name: functools.partial(read_objects, name, each.field)
            for name, each in readings.items()
            if each.gathered is BY_PYARROW
        }
        gathered = {name: each for name, each in readings.items() if name not in derived}
        super().__init__(gathered, derived, {name: each.field for name, each in readings.items()})
        self.shard_maker = ShardMaker(self.layout.fields)
        columns = [column.number for column in self.layout.roots]
        self._fields = np.array(list(enumerate(columns, first_chain)), locate.FIELD)
        self._address, self._count = address_of(self._fields), len(columns)

    def only(self, name: str) -> Locator:
        return ArrowLocator({name: self.readings[name]}, self.layout.names.index(name))

    def locate(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        """The quick kernel takes all the fields that it can, and the general one the rest."""
        records, done = (shards, indices, rows, count), 0
        while done < self._count:
            fields = self._address + done * locate.FIELD_BYTES
            status, taken = locate.locate(gather.address, fields, self._count - done, *records)
            done += taken
            if status == OK and done < self._count:
                status, done = self._locate_unusual(gather, done, *records), done + 1
            if status != OK:
                return status
        return OK

    def ask_for_pages(
        self, gather: Gather, shards: int, indices: Int64Array, first: int, stop: int
    ) -> None:
        fields = self._address, self._count
        pages.ask_for_records(gather.address, *fields, shards, address_of(indices), first, stop)

    def _locate_unusual(
        self, gather: Gather, number: int, shards: int, indices: int, rows: int, count: int
    ) -> int:
        field, packed = self._address + number * locate.FIELD_BYTES, np.zeros(count, general.PACKED)
        status = general.locate_field(
            gather.address, field, shards, indices, rows, count, address_of(packed)
        )
        if status != OK or not packed["codec"].any():
            return status
        return unpack(gather, self.layout.roots[number].number, packed[packed["codec"] > 0])

    def explain(self, status: int, fault: Fault, where: Place) -> Error:
        at, wanted = place(where.file, where.record, fault.field), self.schema[fault.field]
        if status == levels.BAD_CHECKSUM:
            offset = fault.found - address_of(where.shard.data)
            return CorruptFileError(
                f"{at}, offset {offset}: the data does not match its checksum. {REMEDY}"
            )
        if status == levels.UNEVEN and isinstance(wanted, Tensor):
            lists = List(wanted.replace(shape=(None, *wanted.shape[2:]), default=None))
            return SchemaError(
                f"{at}: its lists differ in length, so they are no array. Declare {lists}."
            )
        return CorruptFileError(
            f"{at}: its offsets, sizes or compressed data are damaged. {REMEDY}"
        )
