"""A text file's bytes, a stretch at a time, and the errors that name a place in them."""

from __future__ import annotations

import codecs
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.errors import CorruptFileError, LimitError, place
from ragbag.limits import MAX_TEXT_RECORD_BYTES
from ragbag.reader.compression import DamagedStreamError, codec_of, inflate
from ragbag.schema.dtypes import Array
from ragbag.storage.cache import refuse_oversized

CHUNK_BYTES, MOST_CHUNK_BYTES = 2 * 2**20, 64 * 2**20
BYTES_FOR_EACH_COLUMN = 2**13
SHOWN_CHARACTERS = 40
WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
SKIP_REMEDY = 'or pass on_corrupt="skip" to leave it out'


class Content:
    """Reads forwards through a file, which is decompressed on the way if need be."""

    def __init__(self, data: Array, name: str, *, may_be_cut: bool = False) -> None:
        """If it `may_be_cut`, a damaged stream ends the content, and `damage` says so."""
        self.name, self.position = name, 0
        self.damage: str | None = None
        self._data, self._may_be_cut = data, may_be_cut
        self._ahead, self._pieces = data, self._inflated()
        if self._pieces:
            self._ahead = data[:0]
        self._lock, self._counter = threading.Lock(), _LineCounter(self)
        start = self.peek(len(codecs.BOM_UTF32_BE))[0].tobytes()
        if start.startswith(WIDE_MARKS):
            raise CorruptFileError(f"{place(name)}: it is in UTF-16 or UTF-32. Save it as UTF-8.")
        if start.startswith(codecs.BOM_UTF8):
            self.advance(len(codecs.BOM_UTF8))

    def _inflated(self) -> Iterator[bytes] | None:
        codec = codec_of(self._data[:4].tobytes())
        return inflate(self._data, codec) if codec else None

    def peek(self, size: int) -> tuple[Array, bool]:
        """The next `size` bytes or fewer, and whether they are the last."""
        if self._pieces and len(self._ahead) <= size:
            pieces, total = [self._ahead], len(self._ahead)
            while total <= size and (piece := self._next_piece()) is not None:
                pieces.append(np.frombuffer(piece, np.uint8))
                total += len(piece)
                refuse_oversized(self.position + total, self.name)
            self._ahead = np.concatenate(pieces)
        return self._ahead[:size], len(self._ahead) <= size

    def _next_piece(self) -> bytes | None:
        try:
            piece = next(self._pieces or iter(()), None)
        except DamagedStreamError as error:
            piece, self.damage = None, f"{place(self.name)}: {error}. Fetch or write it again."
            if not self._may_be_cut:
                raise CorruptFileError(self.damage) from None
        if piece is None:
            self._pieces = None
        return piece

    def advance(self, size: int) -> None:
        self._ahead = self._ahead[size:]
        self.position += size

    def grown(self, size: int, record: int) -> int:
        """The size to try next, when `size` bytes do not hold the whole of the next record."""
        if size > MAX_TEXT_RECORD_BYTES:
            raise LimitError(
                f"{self.where(record, self.position)}: it is past the limit of "
                f"{MAX_TEXT_RECORD_BYTES:,} bytes. Look for a quote or bracket that is not closed."
            )
        return min(4 * size, MAX_TEXT_RECORD_BYTES + 1)

    def where(self, record: int | None, position: int, field: str | None = None) -> str:
        """Name a record by its number and by the line, counted from 1, that holds `position`."""
        with self._lock:
            return f"{place(self.name, record, field)}, line {self._counter.line_at(position)}"

    def from_the_start(self) -> Iterator[bytes]:
        steps = range(0, len(self._data), CHUNK_BYTES)
        return self._inflated() or (self._data[at : at + CHUNK_BYTES].tobytes() for at in steps)


class _LineCounter:
    """Lines are counted only for a message, by reading the file again up to that place."""

    def __init__(self, content: Content) -> None:
        self._restart = content.from_the_start
        self._pieces: Iterator[bytes] = iter(())
        self._piece, self._offset, self._position = b"", 0, -1
        self._feeds = self._returns = 0

    def line_at(self, position: int) -> int:
        if not 0 <= self._position <= position:
            self._pieces, self._piece, self._offset = self._restart(), b"", 0
            self._position = self._feeds = self._returns = 0
        while self._position < position:
            if self._offset == len(self._piece):
                self._piece, self._offset = next(self._pieces), 0
            stop = min(len(self._piece), self._offset + position - self._position)
            self._feeds += self._piece.count(b"\n", self._offset, stop)
            self._returns += self._piece.count(b"\r", self._offset, stop)
            self._position += stop - self._offset
            self._offset = stop
        return 1 + max(self._feeds, self._returns)


def chunk_bytes(columns: int, least: int = CHUNK_BYTES) -> int:
    """How much to parse at once. Each column costs a few calls, so a wide table takes more."""
    return min(max(least, BYTES_FOR_EACH_COLUMN * columns), MOST_CHUNK_BYTES)


def pieces_of(data: Array, starts: Array, ends: Array) -> Any:
    """A copy of these stretches as an Arrow array. They must be in order, and not overlap."""
    edges = np.append(np.stack([starts, ends], axis=1), len(data))
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    return with_gaps.take(np.arange(0, len(with_gaps), 2))


def joined(pieces: Any) -> Any:
    """The bytes of what `pieces_of` gave, end to end."""
    return pieces.buffers()[2].slice(0, pieces.total_values_length)


def shown(text: bytes | str) -> str:
    """The start of some text, for a message."""
    start = text[: SHOWN_CHARACTERS + 1]
    start = start.decode(errors="replace") if isinstance(start, bytes) else start
    return repr(start[:SHOWN_CHARACTERS] + ("..." if len(text) > SHOWN_CHARACTERS else ""))


def not_utf8(error: UnicodeDecodeError) -> str:
    return f"the byte 0x{error.object[error.start]:02x} is not UTF-8. Save the file as UTF-8"
