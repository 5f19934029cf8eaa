"""Running the Arrow kernels for some fields, and their statuses as errors."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.gather import Gather
from ragbag.errors import CorruptFileError, Error, SchemaError, place
from ragbag.formats.arrow.columns import CODECS
from ragbag.formats.arrow.kernels import general, levels, locate
from ragbag.formats.arrow.seal import REMEDY
from ragbag.formats.decode import Reading
from ragbag.formats.plan import Plan
from ragbag.formats.shard import Shard
from ragbag.kernels.gather import OK
from ragbag.kernels.memory import address_of, load_word
from ragbag.schema import List, Tensor
from ragbag.schema.dtypes import Array
from ragbag.storage.files import File


class ArrowPlan(Plan):
    def __init__(self, readings: dict[str, Reading], chain_numbers: list[int]) -> None:
        super().__init__(readings)
        columns = [column.number for column in self.layout.roots]
        self._fields = np.array(list(zip(chain_numbers, columns, strict=True)), locate.FIELD)
        self._address, self._count = address_of(self._fields), len(columns)

    def run(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        """The quick kernel takes all the fields that it can, and the general one the rest."""
        table, first = gather.address, 0
        while first < self._count:
            fields = self._address + first * locate.FIELD_BYTES
            status = locate.locate(table, fields, self._count - first, shards, indices, rows, count)
            if status != levels.DECLINED:
                return status
            first += gather.fault[3]
            field = self._address + first * locate.FIELD_BYTES
            packed = np.zeros(count, general.PACKED)
            status = general.locate_field(
                table, field, shards, indices, rows, count, address_of(packed)
            )
            if status == OK and packed["codec"].any():
                status = _unpack(gather, load_word(field, 1), packed[packed["codec"] > 0])
            if status != OK:
                return status
            first += 1
        return OK

    def explain(self, status: int, gather: Gather, file: File, shard: Shard, record: int) -> Error:
        _, name, found, _ = gather.fault
        where, wanted = place(file.name, record, name), self.schema[name]
        if status == levels.BAD_CHECKSUM:
            offset = found - address_of(shard.data)
            return CorruptFileError(
                f"{where}, offset {offset}: the data does not match its checksum. {REMEDY}"
            )
        if status == levels.UNEVEN and isinstance(wanted, Tensor):
            lists = List(wanted.replace(shape=(None, *wanted.shape[2:]), default=None))
            return SchemaError(
                f"{where}: its lists differ in length, so they are no array. Declare {lists}."
            )
        return CorruptFileError(
            f"{where}: its offsets, sizes or compressed data are damaged. {REMEDY}"
        )


def _unpack(gather: Gather, column: int, packed: Array) -> int:
    """Decompress values, and put them. pyarrow lets other threads run meanwhile."""
    codecs = {number: pa.Codec(CODECS[number]) for number in set(packed["codec"].tolist())}
    addresses = packed["address"]
    for row, (address, size, codec, header, _, _, position) in enumerate(packed.tolist()):
        raw_size = load_word(header, 0)
        if size != raw_size and not gather.is_measuring:
            try:
                raw = _decompressed(codecs[codec], pa.foreign_buffer(address, size), raw_size)
            except (pa.ArrowException, OSError):
                gather.blame(position)
                return levels.OUT_OF_BOUNDS
            gather.held.append(raw)
            addresses[row] = raw.address
    return general.put_unpacked(gather.address, column, address_of(packed), len(packed))


def _decompressed(codec: Any, frame: Any, size: int) -> Any:
    if codec.name != "lz4":
        return codec.decompress(frame, size)
    # `decompress` would not say that an LZ4 frame fell short, and would leave the rest unwritten.
    raw = pa.CompressedInputStream(pa.BufferReader(frame), codec.name).read_buffer(size + 1)
    if raw.size != size:
        raise pa.ArrowInvalid("the frame has another size")
    return raw
