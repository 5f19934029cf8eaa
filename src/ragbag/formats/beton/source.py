"""Reading .beton files."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.batch.gather import Gather
from ragbag.errors import CorruptFileError, Error, SchemaError, UsageError, place
from ragbag.formats.beton import kernels
from ragbag.formats.beton.layout import REMEDY, Beton
from ragbag.formats.decode import Reading, decoder, reading
from ragbag.formats.file_set import ReadOptions
from ragbag.formats.files import FileSource
from ragbag.formats.plan import Plan
from ragbag.formats.shard import Shard
from ragbag.kernels.crc import checksum
from ragbag.kernels.memory import WORD, address_of
from ragbag.schema import Bytes, Field, Image, List, Tensor
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import cannot_read_as, disagreement, reading_field, unknown_field, widen
from ragbag.storage.files import File

DIGEST_BYTES = 2**16
IMAGE_ENTRY = struct.Struct("<BHH")  # mode, width, height


class BetonPlan(Plan):
    def __init__(self, readings: dict[str, Reading], slots: Sequence[str]) -> None:
        """`slots` names the fields that each shard's descriptor has, in order."""
        super().__init__(readings)
        numbers = {name: number for number, name in enumerate(slots)}
        columns = zip(self.layout.roots, readings, strict=True)
        self._wanted = np.array([(column.number, numbers[name]) for column, name in columns])

    def run(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        table, wanted = gather.address, self._wanted
        return kernels.locate(table, shards, indices, rows, count, address_of(wanted), len(wanted))

    def explain(self, status: int, gather: Gather, file: File, shard: Shard, record: int) -> Error:
        _, field, found, size = gather.fault
        where = place(file.name, record, field)
        if status == kernels.WRONG_MODE and found == kernels.JPEG_MODE:
            return SchemaError(
                f"{where}: this image is a JPEG, so it is no rb.Tensor. Declare rb.Image()."
            )
        problem = {
            kernels.WRONG_MODE: f"its row gives the unknown image mode {found}",
            kernels.OUTSIDE: f"its row puts {size} bytes at offset {found}, outside the pages",
            kernels.NOT_TERMINATED: f"the JSON at offset {found} lacks its closing NUL",
        }[status]
        return CorruptFileError(f"{where}: {problem}. {REMEDY}")


class BetonSource(FileSource):
    format = "beton"

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(files, options)
        if options.raw:
            raise UsageError(
                f"{place(files[0].name)}: raw=True is for TFRecord, and this is .beton."
            )
        opened = list(map(self._open, files))
        self.betons = [beton for beton in opened if beton is not None]
        if not self.betons:
            raise CorruptFileError(self.skipped[0])
        declared = options.fields or dict.fromkeys(n for b in self.betons for n in b.fields)
        readings = {name: self._reading(name, wanted) for name, wanted in declared.items()}
        self.plan = BetonPlan(readings, list(readings))
        self._shapes: dict[tuple[Any, ...], Int64Array] = {}
        self._listed_sizes: list[Int64Array] = []
        for beton in opened:
            self.add(self._shard(beton) if beton else _no_records())
        self.probe()

    def _open(self, file: File) -> Beton | None:
        """With no checksums to say which records are sound, a damaged file is skipped whole."""
        try:
            return Beton(file.name, file.map())
        except CorruptFileError as error:
            if not self.options.skip_corrupt:
                raise
            self.skipped.append(str(error))
            return None

    def _reading(self, name: str, wanted: Field | None) -> Reading:
        holders = [(b.name, b.fields[name].field) for b in self.betons if name in b.fields]
        if wanted is None or wanted.default is None:
            for lacking in (beton for beton in self.betons if name not in beton.fields):
                raise unknown_field(name, lacking.fields, lacking.name)
        are_images = all(
            b.fields[name].kind == kernels.IMAGE for b in self.betons if name in b.fields
        )
        if holders and are_images:
            has_jpegs = any(field == Image() for _, field in holders)
            if isinstance(wanted, Image) or (wanted is None and has_jpegs):
                return _image_reading(wanted or Image())
            if has_jpegs and wanted == Bytes():
                return reading(wanted, wanted)
        stored = holders[0][1] if holders else wanted
        assert stored is not None
        for file, field in holders:
            if (wider := widen(stored, field)) is None:
                raise disagreement(file, name, field, stored)
            stored = wider
        field = wanted or stored
        gathered = reading_field(stored, field)
        if gathered is None or (isinstance(field, Tensor) and field.shape_feature):
            raise cannot_read_as(holders[0][0] if holders else None, name, stored, field)
        return reading(field, gathered)

    def _shard(self, beton: Beton) -> Shard:
        start = address_of(beton.data)
        words = [start, start + beton.rows_start, beton.row_size, beton.rows_end, beton.table_start]
        for name in self.plan.names:
            words += self._slot(beton, name)
        # The start of the rows and of the pages tells files apart without reading them whole.
        first_blob = int(beton.blobs["pointer"][:1].clip(0, beton.table_start).sum())
        parts = (beton.data[at : at + DIGEST_BYTES] for at in (0, beton.rows_start, first_blob))
        digest = "-".join(str(checksum(part)) for part in parts)
        return Shard(beton.count, digest, np.array(words, np.int64), beton.data)

    def _slot(self, beton: Beton, name: str) -> list[int]:
        stored = beton.fields.get(name)
        if stored is None:
            return [kernels.ABSENT] + [0] * (kernels.SLOT_BYTES // WORD - 1)
        shape = stored.field.shape if isinstance(stored.field, Tensor) else ()
        sizes = self._shapes.setdefault(shape, np.array([size or 0 for size in shape], np.int64))
        listed = 0
        if isinstance(stored.field, Image):
            self._listed_sizes.append(beton.listed_sizes(name))
            listed = address_of(self._listed_sizes[-1])
        return [stored.kind, stored.offset, stored.size, len(shape), address_of(sizes), listed]

    def make_plan(self, names: Sequence[str]) -> Plan:
        return BetonPlan({name: self.plan.readings[name] for name in names}, self.plan.names)

    def describe(self) -> list[dict[str, Any]]:
        return [facts | {"checksums": False} for facts in super().describe()]

    def verify(self) -> Iterator[str]:
        conflicts = [message for beton in self.betons for message in beton.conflicts()]
        yield from conflicts or super().verify()


def _image_reading(field: Image) -> Reading:
    """Each record's image is a JPEG or bare pixels, as its writer chose."""
    decode = decoder(field, field.storage)
    assert decode is not None

    def image_of(parts: list[bytes]) -> Any:
        if not parts:  # its file lacks the field
            return field.default
        mode, width, height = IMAGE_ENTRY.unpack(parts[0])
        if mode == kernels.JPEG_MODE:
            return parts[1]
        return np.frombuffer(parts[1], np.uint8).reshape(height, width, kernels.CHANNELS)

    gathered = List(Bytes())
    return Reading(
        field, gathered, lambda rows, request: decode(list(map(image_of, rows)), request)
    )


def _no_records() -> Shard:
    return Shard(0, "skipped", np.zeros(1, np.int64), np.zeros(0, np.uint8))
