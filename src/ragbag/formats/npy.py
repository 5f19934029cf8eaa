"""NumPy's .npy files: a record for each row."""

from __future__ import annotations

import io
import math
import re
import sys
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.errors import BadValueError, CorruptFileError, SchemaError, UndecodableError, place
from ragbag.reader.backend import ReadOptions
from ragbag.reader.fields import SameColumns
from ragbag.reader.format import Format, Index, Spans, Strided
from ragbag.reader.spans import SpanBackend
from ragbag.schema import Bytes, Field, Tensor, Text
from ragbag.schema.dtypes import Array, is_supported
from ragbag.storage.files import File

FIELD = "value"
MAGIC_BYTES = len(np.lib.format.MAGIC_PREFIX)
MAX_HEADER_BYTES = 2**20
COPIED_BYTES = 2**24


class Npy(Format):
    name, suffixes = "npy", (".npy",)

    def recognises(self, head: bytes) -> bool:
        return head.startswith(np.lib.format.MAGIC_PREFIX)

    def index(self, data: Array, file: File) -> Index:
        """A structured array has a field for each member."""
        if len(data) and not self.recognises(data[:MAGIC_BYTES].tobytes()):
            raise CorruptFileError(
                f"{place(file.name)} does not begin as a .npy file does. If it holds bare values, "
                "as np.memmap and tofile() write them, give it the suffix .bin and declare its "
                "field. Otherwise fetch or save it again."
            )
        try:
            array = np.atleast_1d(array_in(data))
        except UndecodableError as error:
            raise CorruptFileError(f"{place(file.name)}: {error}") from None
        except BadValueError as error:
            raise SchemaError(f"{place(file.name)}: {error}") from None
        columns = {name: array[name] for name in array.dtype.names or ()} or {FIELD: array}
        places = {name: _places(name, column, data, file) for name, column in columns.items()}
        times = {name: each.dtype.name for name, each in columns.items() if each.dtype.kind in "Mm"}
        return Index(places, type_names=times)


def array_in(data: Array) -> Array:
    """A view of the array in a file's bytes."""
    head, npy = io.BytesIO(data[:MAX_HEADER_BYTES].data), np.lib.format
    try:
        major, minor = npy.read_magic(head)
        if major not in (1, 2, 3) or minor:
            raise ValueError(f"there is no version {major}.{minor}")
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(head, MAX_HEADER_BYTES)
        if dtype.hasobject:
            raise BadValueError(
                "it holds pickled objects, which ragbag never loads. If you "
                "trust the file, load it with NumPy and pass its rows to rb.write()."
            )
        if dtype.shape:
            raise ValueError("its dtype has a shape, which NumPy never writes")
        if major == 3:  # which differs from version 2 only in that names are UTF-8
            dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names or ())
        size = head.tell() + math.prod(shape) * dtype.itemsize
        if size != len(data) or min(shape, default=0) < 0 or not dtype.itemsize:
            raise ValueError(f"it has {len(data)} bytes, but its header calls for {size}")
        return np.ndarray(shape, dtype, data, head.tell(), order="F" if is_fortran else "C")
    except BadValueError:
        raise
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise UndecodableError(
            f"it is cut short, damaged or not one .npy array ({str(error)!r}). "
            "Fetch or save it again."
        ) from None


def _places(name: str, column: Array, data: Array, file: File) -> Spans | Strided:
    if column.dtype.kind in "Mm":  # times, as counts of their own unit
        column = column.view(np.dtype(np.int64).newbyteorder(column.dtype.byteorder))
    dtype, count = column.dtype.newbyteorder("="), len(column)
    start = column.ctypes.data - data.ctypes.data if column.size else 0
    if is_supported(dtype):
        field = Tensor(dtype, column.shape[1:])
        if column.dtype.isnative and column[:1].flags.c_contiguous:
            return Strided(field, count, start, column.strides[0] if column.size else 0)
        return Strided(field, count, data=_in_c_order(column, dtype))
    if dtype.kind == "U" and column.ndim == 1:
        if column.astype(dtype).view(np.uint32).max(initial=0) > sys.maxunicode:
            raise CorruptFileError(
                f"{place(file.name, field=name)}: its text is damaged. Fetch or save it again."
            )
        return Spans.of(Text(), [text.encode(errors="surrogatepass") for text in column.tolist()])
    is_bytes = dtype.kind == "S" and column.ndim == 1
    if is_bytes or (dtype.kind == "V" and not dtype.names and column[:1].flags.c_contiguous):
        sizes = np.strings.str_len(column) if is_bytes else column[:1].nbytes
        return Spans(Bytes(), start + column.strides[0] * np.arange(count), sizes)
    raise SchemaError(
        f"{place(file.name, field=name)}: ragbag cannot read rows of {str(dtype)!r} in the shape "
        f"{column.shape[1:]}. Convert them with NumPy, and pass them to rb.write()."
    )


def _in_c_order(column: Array, dtype: Any) -> Iterator[Array]:
    step = 1 + COPIED_BYTES // (column[:1].nbytes + 1)
    for first in range(0, len(column), step):
        yield np.ascontiguousarray(column[first : first + step], dtype)


FORMAT = Npy()


class NpyBackend(SpanBackend):
    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(FORMAT, files, options)

    def stored_fields(
        self, name: str, wanted: Field | None, kinds: list[SameColumns]
    ) -> list[Field]:
        """Arrays of one length, with other names and shapes, are likely inputs and their labels."""
        stored = super().stored_fields(name, wanted, kinds)
        shapes = [field.shape if isinstance(field, Tensor) else () for field in stored]
        for kind, shape in zip(kinds, shapes, strict=True) if name == FIELD and not wanted else ():
            is_as_long = kind.records == kinds[0].records
            if is_as_long and shape != shapes[0] and _stem(kind.file) != _stem(kinds[0].file):
                raise SchemaError(
                    f"{place(kind.file)}: its rows have the shape {shape}, but those of "
                    f"{place(kinds[0].file)} have {shapes[0]}. If they are fields of the same "
                    "records, open each, rename its field and use rb.zip(). If they are more "
                    "records, declare the field in fields=, with None for the axes that differ."
                )
        return stored


def _stem(path: str) -> str:
    return re.sub(r"\d+", "", path.rpartition("/")[2].partition(".npy")[0])


BACKEND = NpyBackend
