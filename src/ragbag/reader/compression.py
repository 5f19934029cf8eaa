"""gzip, zlib, zstd, xz or bzip2 around a whole file."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator

import numpy as np

from ragbag.errors import CorruptFileError, place
from ragbag.schema.dtypes import Array
from ragbag.storage.cache import Entry, cached, refuse_oversized
from ragbag.storage.files import File

WINDOW_BITS = {"gzip": 31, "zlib": 15}
MAGICS = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a frame to skip
    "xz": rb"\xfd7zX",
    "bzip2": rb"BZh[1-9]",
}
SUFFIXES = r"(\.gz|\.gzip|\.zst|\.zstd|\.xz|\.bz2)?"
INPUT_BYTES = 2**18
OUTPUT_BYTES = 2**20


class DamagedStreamError(Exception):
    """Everything before the damage has been given."""


def codec_of(head: bytes) -> str | None:
    """The codec whose mark a file begins with."""
    return next((name for name, magic in MAGICS.items() if re.match(magic, head)), None)


def inflate(data: Array, codec: str, piece_bytes: int = OUTPUT_BYTES) -> Iterator[bytes]:
    """The content in pieces, through any number of streams that lie end to end."""
    return (_unzip if codec in WINDOW_BITS else _read_stream)(data, codec, piece_bytes)


def _unzip(data: Array, codec: str, piece_bytes: int) -> Iterator[bytes]:
    from isal import isal_zlib

    position = 0
    while position < len(data):
        stream = isal_zlib.decompressobj(WINDOW_BITS[codec])
        while not stream.eof:
            given = data[position : position + INPUT_BYTES]
            try:
                piece = stream.decompress(given.data, piece_bytes)
            except isal_zlib.error as error:  # type: ignore[misc]  # its stub is wrong
                raise DamagedStreamError(f"the {codec} stream is damaged ({error})") from None
            if not (piece or len(given) or stream.eof):
                raise DamagedStreamError(f"the {codec} stream is cut short")
            unused = stream.unused_data if stream.eof else stream.unconsumed_tail
            position += len(given) - len(unused)
            yield piece
        # Tools that write whole blocks, such as BSD's tar into a pipe, fill the last with zeros.
        if position < len(data) and not data[position] and not data[position:].any():
            return


def _read_stream(data: Array, codec: str, piece_bytes: int) -> Iterator[bytes]:
    import lzma

    import pyarrow as pa

    packed, name = pa.BufferReader(pa.py_buffer(data)), "bz2" if codec == "bzip2" else codec
    try:
        with lzma.open(packed) if codec == "xz" else pa.CompressedInputStream(packed, name) as file:
            while piece := file.read(piece_bytes):
                yield piece
    except (pa.ArrowException, OSError, EOFError, lzma.LZMAError) as error:
        raise DamagedStreamError(f"the {codec} stream is damaged or cut short ({error})") from None


def inflated_head(start: bytes, codec: str, size: int) -> bytes:
    """Up to `size` bytes of the content, from the start of a compressed file."""
    head = b""
    with contextlib.suppress(DamagedStreamError):
        for piece in inflate(np.frombuffer(start, np.uint8), codec, size):
            head += piece
            if len(head) >= size:
                break
    return head[:size]


def write_inflated(
    file: File, codec: str, copy: Entry, on_piece: Callable[[], None] = lambda: None
) -> str | None:
    """Write out all that can be decompressed, and say what stopped it early."""
    try:
        for piece in inflate(file.map(), codec):
            refuse_oversized(copy.size + len(piece), file.name)
            copy.write(piece)
            on_piece()
    except DamagedStreamError as error:
        return str(error)
    return None


def plain_content(file: File) -> tuple[Array, str | None]:
    """A file's bytes where they lie or, with its codec, their decompressed copy in the cache."""
    data = file.map()
    codec = codec_of(data[:4].tobytes())
    if codec is None:
        return data, None

    def build(copy: Entry) -> None:
        if problem := write_inflated(file, codec, copy):
            raise CorruptFileError(f"{place(file.name)}: {problem}. Fetch or write the file again.")

    return cached(f"{file.key}|plain", "data", build), codec
