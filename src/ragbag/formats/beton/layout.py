"""Where things lie in a .beton file.

In order: a header, a descriptor for each field, a row for each record, pages of blobs, and a table
of every blob. A row holds numbers, and pointers to blobs. There is no magic and no checksum.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import struct
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from ragbag.errors import CorruptFileError, LimitError, SchemaError, place
from ragbag.schema import Bytes, Field, Image, Json, Tensor
from ragbag.schema.dtypes import Array, is_supported

REMEDY = "Copy the file again, or write it again."

VERSION = 2
SMALLEST_PAGE = 2**21
HEADER = struct.Struct("<HHIQQ")  # version, fields, page size, records, where the table begins
DESCRIPTOR = struct.Struct("<B16s1024s")  # type, name, arguments
ARRAY_ARGUMENTS = struct.Struct("<32QQ")  # the shape, then the length of the dtype's text
BLOB = np.dtype([("record", "<i8"), ("pointer", "<i8"), ("size", "<i8")])

FLOAT, INT, IMAGE, BYTES, ARRAY, JSON, TENSOR, CUSTOM = 0, 1, 2, 3, 4, 5, 6, 255

# What a field has in a row.
IN_ROW = 1  # its value
FIXED = 2  # a pointer
SIZED = 3  # a pointer and a size
TERMINATED = 4  # likewise, and the size counts a last NUL
PICTURE = 5  # u8 mode, u16 width, u16 height and a pointer

JPEG_MODE, RAW_MODE = 0, 1
WIDTH_AT, HEIGHT_AT, PICTURE_POINTER_AT = 1, 3, 5
CHANNELS = 3

# NumPy's description of a plain dtype, as JSON: [["", "<f2"]]. Object arrays do not match.
_DTYPE_TEXT = re.compile(rb'\[\["", "([<>|][biufcmMSUV][0-9]{1,9}(?:\[\w+\])?)"\]\]')


@dataclasses.dataclass(frozen=True)
class BetonField:
    """One field of a file."""

    field: Field
    kind: int
    """What it has in a row."""

    size: int = 0
    """The bytes in each value, if the row does not say."""

    offset: int = 0
    """Of its entry in a row."""


_PLAIN = {
    FLOAT: BetonField(Tensor("float64"), IN_ROW, 8),
    INT: BetonField(Tensor("int64"), IN_ROW, 8),
    IMAGE: BetonField(Tensor("uint8", (None, None, CHANNELS)), PICTURE),
    BYTES: BetonField(Bytes(), SIZED),
    JSON: BetonField(Json(), TERMINATED),
}
# The size and alignment of an entry in a row, by NumPy's rule for aligned structs.
_ENTRIES = {
    IN_ROW: (8, 8),
    FIXED: (8, 8),
    SIZED: (16, 1),
    TERMINATED: (16, 1),
    PICTURE: (13, 1),
}


def recognises(head: bytes) -> bool:
    """The first 8 bytes would be a TFRecord's length only if it were past two petabytes."""
    return len(head) >= HEADER.size and _is_plausible(*HEADER.unpack_from(head)[:3])


def _is_plausible(version: int, fields: int, page_size: int) -> bool:
    is_page = page_size >= SMALLEST_PAGE and page_size.bit_count() == 1
    return version == VERSION and fields > 0 and is_page


class Beton:
    """A mapped file whose rows, pages and table have been checked to lie within it."""

    def __init__(self, name: str, data: Array) -> None:
        self.name, self.data = name, data
        if len(data) < HEADER.size:
            self._damaged(len(data), "the file ends inside its header")
        version, fields, page_size, self.count, self.table_start = HEADER.unpack_from(data.data)
        if not _is_plausible(version, fields, page_size):
            self._damaged(0, f"this is not the header of a .beton file of version {VERSION}")
        if not self.table_start:
            raise CorruptFileError(
                f"{place(name)}: FFCV never finished writing this file, so it does not say where "
                "its values lie. Wait for the writer to end, or write it again."
            )
        self.rows_start = HEADER.size + fields * DESCRIPTOR.size
        if not self.rows_start <= self.table_start <= len(data):
            self._damaged(len(data), "the file ends before its table of blobs, so it was cut short")
        self.fields: dict[str, BetonField] = {}
        self.row_size = self._read_descriptors()
        self.rows_end = self.rows_start + self.count * self.row_size
        if self.rows_end > self.table_start:
            self._damaged(self.rows_start, f"{self.count} records do not fit in the file")

        self.blob_names = [n for n, stored in self.fields.items() if stored.kind != IN_ROW]
        table_end = self.table_start + self.count * len(self.blob_names) * BLOB.itemsize
        if table_end != len(data):
            problem = f"the file has {len(data)} bytes, but its records need exactly {table_end}"
            self._damaged(min(table_end, len(data)), problem)
        self.blobs = data[self.table_start :].view(BLOB).reshape(self.count, len(self.blob_names))
        """Each record's blobs in field order. The records are in the order they were written."""
        self._check_array_sizes()
        for name, stored in self.fields.items():
            if stored.kind == PICTURE and self.are_jpegs(stored).any():
                self.fields[name] = dataclasses.replace(stored, field=Image())

    def _damaged(self, offset: int, problem: str, field: str | None = None) -> NoReturn:
        where = place(self.name, field=field)
        raise CorruptFileError(f"{where}, offset {offset}: {problem}. {REMEDY}")

    def _read_descriptors(self) -> int:
        """Fill `fields`, and return the size of a row."""
        end, row_alignment = 0, 1
        for number, offset in enumerate(range(HEADER.size, self.rows_start, DESCRIPTOR.size)):
            kind, padded_name, arguments = DESCRIPTOR.unpack_from(self.data.data, offset)
            name = padded_name.rstrip(b"\0").decode("ascii", "backslashreplace")
            while name in self.fields:  # FFCV cuts names to 16 letters, which can make them equal
                name += f"#{number}"
            if kind == CUSTOM:
                raise SchemaError(
                    f"{place(self.name, field=name)}: this is a custom FFCV field. Only its Python "
                    "class knows its size, so no field of the file can be found without it. Read "
                    "the file with FFCV, and pass the records to rb.write()."
                )
            if kind in (ARRAY, TENSOR):
                stored = self._array(arguments, offset, name)
            elif kind in _PLAIN:
                stored = _PLAIN[kind]
            else:
                self._damaged(offset, f"FFCV has no field of type {kind}", name)
            size, alignment = _ENTRIES[stored.kind]
            end += -end % alignment
            self.fields[name] = dataclasses.replace(stored, offset=end)
            end, row_alignment = end + size, max(row_alignment, alignment)
        return end + -end % row_alignment

    def _array(self, arguments: bytes, offset: int, name: str) -> BetonField:
        *shape, text_size = ARRAY_ARGUMENTS.unpack_from(arguments)
        while shape and not shape[-1]:
            shape.pop()
        match = _DTYPE_TEXT.fullmatch(arguments[ARRAY_ARGUMENTS.size :][:text_size])
        try:
            dtype = np.dtype(match[1].decode() if match else "no dtype")
            size = Tensor("uint8", shape).fixed_size * dtype.itemsize
            # What ragbag has no dtype for, big-endian numbers too, is given as the bytes it is.
            field = Tensor(dtype, shape) if is_supported(dtype) else Bytes()
        except (TypeError, ValueError, LimitError):
            self._damaged(offset, "the array's dtype or shape cannot be read", name)
        return BetonField(field, FIXED, min(size, len(self.data)))

    def _check_array_sizes(self) -> None:
        """Rows give no size for arrays, so a wrong shape would go unnoticed but for the table."""
        for name, sizes in zip(self.blob_names, self.blobs["size"].T, strict=True):
            stored = self.fields[name]
            if stored.kind != FIXED or not self.count or sizes[0] == stored.size:
                continue
            if sizes.any() or not isinstance(stored.field, Tensor):
                problem = f"{stored.field} cannot take {sizes[0]} bytes"
                self._damaged(self.table_start, problem, name)
            # A last axis of size 0 looks like the zeros that pad the shape.
            empty = stored.field.replace(shape=(*stored.field.shape, 0))
            self.fields[name] = dataclasses.replace(stored, field=empty, size=0)

    def blobs_by_record(self) -> Array:
        """`blobs` in record order."""
        blobs: Array = self.blobs[np.argsort(self.blobs["record"][:, 0], kind="stable")]
        wrong = (blobs["record"] != np.arange(self.count)[:, None]).any(axis=1)
        if wrong.any():
            self._damaged(self.table_start, f"the table of blobs lacks record {wrong.argmax()}")
        return blobs

    def checked_blobs(self, name: str) -> tuple[Array, Array]:
        """The offset and the size of a field's value in each record."""
        stored = self.fields[name]
        has_jpegs = stored.field == Image()  # only the table has their sizes
        listed = self.blobs_by_record()["size"][:, self.blob_names.index(name)] if has_jpegs else 0
        pointers, claimed = self._claimed(stored, listed)
        sizes = np.broadcast_to(claimed, self.count)
        starts = np.where(sizes == 0, self.rows_end, pointers)  # FFCV's pointer can be anywhere
        is_outside = (sizes < 0) | (starts < self.rows_end) | (sizes > self.table_start - starts)
        self._refuse(name, is_outside, "its row puts its value outside the pages")
        if stored.kind == PICTURE:
            self._refuse(name, self._column(stored, "u1") > RAW_MODE, "its image mode is unknown")
        if stored.kind != TERMINATED:
            return starts, sizes
        is_open = (sizes == 0) | (self.data[starts + sizes - 1] != 0)
        self._refuse(name, is_open, "its JSON lacks the closing NUL")
        return starts, sizes - 1

    def _refuse(self, name: str, is_wrong: Array, problem: str) -> None:
        if is_wrong.any():
            where = place(self.name, int(is_wrong.argmax()), name)
            raise CorruptFileError(f"{where}: {problem}. {REMEDY}")

    def picture_shapes(self, stored: BetonField) -> Array:
        sides = [self._column(stored, "<u2", offset) for offset in (HEIGHT_AT, WIDTH_AT)]
        return np.stack([*sides, np.full(self.count, CHANNELS)], 1)

    def _column(self, stored: BetonField, dtype: str, offset: int = 0) -> Array:
        """One number from each row."""
        start = self.rows_start + stored.offset + offset if self.count else 0
        return np.ndarray(self.count, dtype, self.data, start, (self.row_size,))

    def are_jpegs(self, stored: BetonField) -> Array:
        are_jpegs: Array = self._column(stored, "u1") == JPEG_MODE
        return are_jpegs

    def conflicts(self) -> Iterator[str]:
        """Pointers and sizes are stored twice, in the rows and in the table. Compare the two."""
        if not (self.blob_names and self.count):
            return
        try:
            blobs = self.blobs_by_record()
        except CorruptFileError as error:
            yield str(error)
            return
        for name, listed in zip(self.blob_names, blobs.T, strict=True):
            pointers, sizes = self._claimed(self.fields[name], listed["size"])
            wrong = (pointers != listed["pointer"]) | (sizes != listed["size"])
            for record in np.flatnonzero(wrong).tolist():
                offset = self.rows_start + record * self.row_size + self.fields[name].offset
                yield (
                    f"{place(self.name, record, name)}, offset {offset}: its row and the table of "
                    "blobs disagree about where it lies"
                )

    def _claimed(self, stored: BetonField, listed_sizes: Array | int) -> tuple[Array, Array | int]:
        """The pointers and sizes that the rows give for a field."""
        column = functools.partial(self._column, stored)
        if stored.kind != PICTURE:
            return column("<i8"), stored.size if stored.kind == FIXED else column("<i8", 8)
        is_jpeg, raw_sizes = self.are_jpegs(stored), self.picture_shapes(stored).prod(1)
        return column("<i8", PICTURE_POINTER_AT), np.where(is_jpeg, listed_sizes, raw_sizes)
