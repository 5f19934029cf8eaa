"""Token files named .bin: Megatron's, beside their .idx, and bare values with no index at all."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

import numpy as np

from ragbag.errors import CorruptFileError, NotFoundError, SchemaError, UndeclaredError, place
from ragbag.progress import Progress
from ragbag.reader.backend import Found, ReadOptions
from ragbag.reader.format import Format, Index, Places, Spans, Strided
from ragbag.reader.spans import SpanBackend
from ragbag.schema import Tensor
from ragbag.schema.dtypes import Array
from ragbag.storage.files import File

FIELD = "tokens"
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents
MEGATRON_DTYPES = dict(
    enumerate(("uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"), 1)
)

LLMC_HEADER, LLMC_HEADER_BYTES = struct.Struct("<iii"), 1024  # magic, version, tokens
LLMC_DTYPES = {20240520: "uint16", 20240801: "uint32"}
"""llm.c and the nanoGPT speedruns put a header before their tokens."""


class Tokens(Format):
    name, suffixes = "tokens", (".bin",)

    def index(self, data: Array, file: File) -> Places:
        if (sequences := index_beside(file)) is not None:
            return {FIELD: _megatron_sequences(sequences, len(data))}
        if (tokens := _after_llmc_header(data, file)) is not None:
            return {FIELD: tokens}
        raise UndeclaredError(
            f"{place(file.name)} has no .idx beside it, so only you know what it holds. For bare "
            'tokens, declare them, as in fields={"tokens": rb.Tensor("uint16", (None,))}.'
        )


def index_beside(file: File) -> File | None:
    stem = file.name.rpartition("/")[2].rpartition(".bin")[0]
    try:
        return file.beside(f"{stem}.idx")
    except NotFoundError:
        return None


def _megatron_sequences(index: File, size: int) -> Spans:
    """A record for each sequence, as Megatron's own IndexedDataset has."""
    table = index.map()
    try:
        magic, version, code, count, _ = MEGATRON_HEADER.unpack_from(table.data)
        if (magic, version) != (MEGATRON_MAGIC, 1) or code not in MEGATRON_DTYPES:
            raise ValueError("its header is not that of version 1")
        lengths = np.frombuffer(table, "<i4", count, MEGATRON_HEADER.size)
        starts = np.frombuffer(table, "<i8", count, MEGATRON_HEADER.size + lengths.nbytes)
    except (struct.error, ValueError, OverflowError) as error:
        raise CorruptFileError(
            f"{place(index.name)} is cut short, damaged or not Megatron's index ({error}). "
            "Fetch or write it again."
        ) from None
    field = Tensor(MEGATRON_DTYPES[code], (None,))
    sizes = lengths * np.int64(field.dtype.itemsize)
    sizes[lengths < 0] = size + 1  # which is refused, where -1 would mean a missing value
    if (unlisted := size - int((starts + sizes).max(initial=0))) > 0:
        raise CorruptFileError(
            f"{place(index.name)} does not list the last {unlisted} bytes of its .bin file, so "
            "the two do not belong together. Fetch or write both again."
        )
    return Spans(field, starts, sizes)


def _after_llmc_header(data: Array, file: File) -> Spans | None:
    if len(data) < LLMC_HEADER_BYTES:
        return None
    magic, _, count = LLMC_HEADER.unpack_from(data.data)
    if magic not in LLMC_DTYPES:
        return None
    field = Tensor(LLMC_DTYPES[magic], (None,))
    size, found = count * field.dtype.itemsize, len(data) - LLMC_HEADER_BYTES
    if size != found:
        raise CorruptFileError(
            f"{place(file.name)}: its llm.c header calls for {size} bytes of tokens, but {found} "
            "follow it. Fetch it again or, if it was joined from several files, open those."
        )
    return Spans(field, [LLMC_HEADER_BYTES], size)


FORMAT = Tokens()


class TokensBackend(SpanBackend):
    absent_is_null = False

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(FORMAT, files, options)

    @functools.cached_property
    def _has_any_index(self) -> bool:
        return any(map(index_beside, self.files))

    def variant(self, file: File) -> str:
        index = index_beside(file)
        return f"{super().variant(file)}|{index.key if index else self.options.fields!r}"

    def look(self, file: File, progress: Progress) -> Found:
        if self._has_any_index and not index_beside(file):  # it would pass for bare values
            raise NotFoundError(
                f"{place(file.name)} has no .idx beside it, though other files have theirs. "
                "Fetch that too or, if it holds bare values, open it apart and use rb.concat()."
            )
        return super().look(file, progress)

    def index(self, data: Array, file: File) -> Index:
        (name, field), *others = (self.options.fields or {FIELD: None}).items()
        if others or not isinstance(field, Tensor) or index_beside(file):
            return super().index(data, file)
        return Index(
            {name: _after_llmc_header(data, file) or _bare_values(name, field, data, file)}
        )


def _bare_values(name: str, field: Tensor, data: Array, file: File) -> Spans | Strided:
    """With an axis that varies, the file is one record. Otherwise it is a record for each value."""
    unit, field = field.fixed_size * field.dtype.itemsize, field.replace(default=None)
    if not unit or len(data) % unit or field.needs_shapes:
        raise SchemaError(
            f"{place(file.name, field=name)}: its {len(data)} bytes are not whole values of "
            f"{field}. Correct the dtype or the shape or, if it was cut short, fetch it again."
        )
    return Spans(field, [0], len(data)) if field.varying_axes else Strided(field, len(data) // unit)


BACKEND = TokensBackend
