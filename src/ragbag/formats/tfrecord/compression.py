"""gzip and zlib around a whole TFRecord stream."""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels.framing import HEADER_BYTES, masked
from ragbag.formats.tfrecord.kernels.scan import find_next_record
from ragbag.kernels.crc import checksum
from ragbag.kernels.memory import WORD, address_of
from ragbag.reader.compression import WINDOW_BITS, codec_of, inflated_head
from ragbag.storage.files import File

ADLER_OF_NOTHING = (1).to_bytes(4)
LEVEL = 1  # ISA-L's higher levels gain a few percent, at a fraction of the speed


def starts_with_record(head: bytes) -> bool:
    stored = int.from_bytes(head[WORD:HEADER_BYTES], "little")
    return len(head) >= HEADER_BYTES and masked(checksum(head[:WORD])) == stored


def compression_of(head: bytes) -> str | None:
    """Suffixes mislead, and a plain file's first length can look like either magic number."""
    if starts_with_record(head) or len(head) < 2:
        return None
    is_deflate, header_checks = head[0] & 0x8F == 8, int.from_bytes(head[:2]) % 31 == 0
    return codec_of(head) or ("zlib" if is_deflate and header_checks else None)


def recognises(head: bytes) -> bool:
    """A stream with nothing in it is a shard with no records."""
    if compression_of(head) == "zlib":
        return _is_empty_zlib(head) or starts_with_record(inflated_head(head, "zlib", HEADER_BYTES))
    return not head or starts_with_record(head)


def _is_empty_zlib(head: bytes) -> bool:
    return head.endswith(ADLER_OF_NOTHING) and not inflated_head(head, "zlib", 1)


def holds_a_record(file: File) -> bool:
    """For a file whose first bytes are damaged."""
    data = file.map()
    return bool(find_next_record(address_of(data), len(data), 0) < len(data))


def deflater(compression: str) -> Any:
    from isal import isal_zlib

    return isal_zlib.compressobj(LEVEL, wbits=WINDOW_BITS[compression])
