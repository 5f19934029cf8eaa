"""The places of a .beton file's values. Each of its pictures is a JPEG or bare pixels."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.batch.ragged import Ragged
from ragbag.errors import SchemaError, place
from ragbag.formats.beton import layout
from ragbag.formats.beton.layout import CHANNELS, Beton
from ragbag.kernels.crc import checksum
from ragbag.reader.backend import ReadOptions
from ragbag.reader.decode import Decoder, Reading, decoder
from ragbag.reader.fields import SameColumns
from ragbag.reader.format import Format, Index, Spans, Strided
from ragbag.reader.spans import SpanBackend
from ragbag.schema import Field, Image, Tensor
from ragbag.schema.dtypes import Array
from ragbag.source import Request
from ragbag.storage.files import File, Summary

DIGEST_BYTES = 2**16
PIXELS = Tensor("uint8", (None, None, CHANNELS))
PIXELS_OR_JPEG = Tensor("uint8", (None, None, None))
"""A JPEG of `n` bytes has the shape `(n, 1, 1)` here."""


class BetonFormat(Format):
    name, suffixes = "beton", (".beton",)

    def recognises(self, head: bytes) -> bool:
        return layout.recognises(head)

    def index(self, data: Array, file: File) -> Index:
        beton = Beton(file.name, data)
        # The start of the rows and of the pages tells files apart without reading them whole.
        first_blob = int(beton.blobs["pointer"][:1].clip(0, beton.table_start).sum())
        parts = (data[at : at + DIGEST_BYTES] for at in (0, beton.rows_start, first_blob))
        digest = "-".join(str(checksum(part)) for part in parts)
        return Index({name: _places(beton, name) for name in beton.fields}, digest=digest)


def _places(beton: Beton, name: str) -> Spans | Strided:
    stored = beton.fields[name]
    if stored.kind == layout.IN_ROW:
        return Strided(stored.field, beton.count, beton.rows_start + stored.offset, beton.row_size)
    starts, sizes = beton.checked_blobs(name)
    if stored.kind != layout.PICTURE:
        return Spans(stored.field, starts, sizes)
    jpeg_shapes = np.stack([sizes, *np.ones((2, beton.count), np.int64)], 1)
    shapes = np.where(beton.are_jpegs(stored)[:, None], jpeg_shapes, beton.picture_shapes(stored))
    return Spans(stored.field, starts, sizes, shapes)


FORMAT = BetonFormat()


class BetonBackend(SpanBackend):
    absent_is_null = False

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(FORMAT, files, options)

    def stored_field(self, name: str, wanted: Field | None, kind: SameColumns) -> Field:
        """If any file holds a JPEG, the field is an Image in all of them."""
        field = super().stored_field(name, wanted, kind)
        fields = [other.columns[name].field for other in self.kinds if name in other.columns]
        if isinstance(wanted, Tensor) and field == Image():
            raise SchemaError(
                f"{place(kind.file, field=name)}: it holds a JPEG, so it is no rb.Tensor. "
                "Declare rb.Image()."
            )
        return Image() if field == PIXELS and Image() in fields else field

    def reading(self, name: str, stored: Field, wanted: Field) -> Reading | None:
        if isinstance(wanted, Image) and stored in (Image(), PIXELS):
            empty = None if wanted.default is None else np.zeros((0, 0, 0), np.uint8)
            decode = functools.partial(_pictures, wanted, decoder(wanted, wanted.storage))
            return Reading(wanted, PIXELS_OR_JPEG.replace(default=empty), decode)
        return super().reading(name, stored, wanted)

    def problems(self, file: File, summary: Summary, reading: Iterator[str]) -> list[str]:
        return list(Beton(file.name, file.map()).conflicts()) or list(reading)


def _pictures(field: Image, decode: Decoder | None, column: Ragged, request: Request) -> Any:
    assert decode is not None
    values = [
        each if each.shape[2] == CHANNELS else each.tobytes() or field.default for each in column
    ]
    return decode(values, request)
