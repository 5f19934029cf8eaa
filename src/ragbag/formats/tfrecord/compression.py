"""gzip and zlib around a whole TFRecord stream."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ragbag.formats.tfrecord.kernels.framing import HEADER_BYTES, masked
from ragbag.kernels.crc import checksum
from ragbag.kernels.memory import WORD
from ragbag.schema.dtypes import Array
from ragbag.storage.files import File

WINDOW_BITS = {"gzip": 31, "zlib": 15}
GZIP_MAGIC = b"\x1f\x8b\x08"
INPUT_BYTES = 2**18
OUTPUT_BYTES = 2**20
LEVEL = 1  # ISA-L's higher levels gain a few percent, at a fraction of the speed


class DamagedStreamError(Exception):
    """Everything before the damage has been given."""


def starts_with_record(head: bytes) -> bool:
    stored = int.from_bytes(head[WORD:HEADER_BYTES], "little")
    return len(head) >= HEADER_BYTES and masked(checksum(head[:WORD])) == stored


def compression_of(head: bytes) -> str | None:
    """Suffixes mislead, and a plain file's first length can look like either magic number."""
    if starts_with_record(head) or len(head) < 2:
        return None
    if head.startswith(GZIP_MAGIC):
        return "gzip"
    is_deflate, header_checks = head[0] & 0x8F == 8, int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_deflate and header_checks else None


def recognises(head: bytes, file: File) -> bool:
    return starts_with_record(head) or compression_of(head) is not None


def inflate(data: Array, compression: str) -> Iterator[bytes]:
    """The content in pieces, through any number of streams that lie end to end."""
    from isal import isal_zlib

    position = 0
    while position < len(data):
        stream = isal_zlib.decompressobj(WINDOW_BITS[compression])
        while not stream.eof:
            given = data[position : position + INPUT_BYTES]
            try:
                piece = stream.decompress(given.data, OUTPUT_BYTES)
            except isal_zlib.error as error:  # type: ignore[misc]  # its stub is wrong
                raise DamagedStreamError(f"the {compression} stream is damaged ({error})") from None
            if not (piece or len(given) or stream.eof):
                raise DamagedStreamError(f"the {compression} stream is cut short")
            position += len(given) - len(
                stream.unused_data if stream.eof else stream.unconsumed_tail
            )
            yield piece


def deflater(compression: str) -> Any:
    from isal import isal_zlib

    return isal_zlib.compressobj(LEVEL, wbits=WINDOW_BITS[compression])
