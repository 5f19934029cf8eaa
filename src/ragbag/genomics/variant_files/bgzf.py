"""Reads a plain or compressed file from any place in it, a block at a time.

A place is BGZF's virtual offset: the offset of a block in the file, above 16 bits that count the
bytes within it. A file that is not BGZF is taken as blocks of 64 KiB.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isal import igzip, isal_zlib

from ragbag.genomics.inputs.arguments import INFLATE_ERROR

PLACE_BITS = 16
BLOCK_BYTES = 1 << PLACE_BITS
DAMAGE: tuple[type[Exception], ...] = (EOFError, INFLATE_ERROR, igzip.BadGzipFile)
"""What reading a damaged file raises."""

_GZIP_START, _BGZF_START = b"\x1f\x8b", b"\x1f\x8b\x08\x04"
_EXTRA_FIELD, _EXTRA_FIELD_AT = b"\x06\x00BC\x02\x00", 10
_HEADER_BYTES, _TRAILER_BYTES = 18, 8
_LAST_BLOCK = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_WITH_GZIP_HEADER, _WITHOUT_HEADER = 31, -15
_WRITTEN_BYTES = 48 * 2**10
"""So few that a block fits even if compressing makes it larger."""


class BlockFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            start = file.read(_HEADER_BYTES)
            self.size = file.seek(0, os.SEEK_END)
            self._is_bgzf = _is_header(start, 0)
            self.is_compressed = start.startswith(_GZIP_START)
            self.can_seek = self._is_bgzf or not self.is_compressed
            """Ordinary gzip can only be read from its start."""
            file.seek(max(self.size - len(_LAST_BLOCK), 0))
            if self._is_bgzf and file.read() != _LAST_BLOCK:
                raise EOFError("it is cut short: copy or download it again")

    def read(self, begin: int = 0, end: int | None = None) -> Iterator[tuple[int, bytes]]:
        """The bytes between two places in pieces, each with its own place."""
        for offset, data in self._blocks(begin >> PLACE_BITS):
            place = offset << PLACE_BITS
            is_last = end is not None and end - place < BLOCK_BYTES
            if is_last:
                data = data[: max((end or 0) - place, 0)]
            if data := data[max(begin - place, 0) :]:
                yield max(place, begin), data
            if is_last:
                return

    def _open(self) -> Any:
        """Ordinary gzip is inflated as it is read."""
        opener: Any = open if self.can_seek else igzip.open
        return opener(self.path, "rb")

    def _blocks(self, offset: int) -> Iterator[tuple[int, bytes]]:
        with self._open() as file:
            file.seek(offset)
            while block := file.read(_HEADER_BYTES if self._is_bgzf else BLOCK_BYTES):
                data = block
                if self._is_bgzf:
                    if not _is_header(block, 0):
                        raise igzip.BadGzipFile("a compressed block has no header")
                    block += file.read(max(_block_size(block, 0) - _HEADER_BYTES, 0))
                    data = isal_zlib.decompress(block, _WITH_GZIP_HEADER, BLOCK_BYTES + 1)
                yield offset, data
                offset += len(block)

    def block_after(self, offset: int) -> int | None:
        """The place of a block that begins soon after this many bytes of the file."""
        if not self._is_bgzf:
            return -(-offset // BLOCK_BYTES) * BLOCK_BYTES << PLACE_BITS
        with self.path.open("rb") as file:
            file.seek(offset)
            data = file.read(2 * BLOCK_BYTES + _HEADER_BYTES)
        at = -1
        while (at := data.find(_BGZF_START, at + 1)) >= 0:
            if _is_header(data, at) and _is_header(data, at + _block_size(data, at)):
                return offset + at << PLACE_BITS
        return None

    def copy_as_bgzf(self, target: Path) -> BlockFile:
        with self._open() as source, target.open("wb") as out:
            while data := source.read(_WRITTEN_BYTES):
                packed = isal_zlib.compress(data, 1, _WITHOUT_HEADER)
                size = _HEADER_BYTES + len(packed) + _TRAILER_BYTES
                header = _LAST_BLOCK[: _HEADER_BYTES - 2] + struct.pack("<H", size - 1)
                out.write(header + packed + struct.pack("<2I", isal_zlib.crc32(data), len(data)))
            out.write(_LAST_BLOCK)
        return BlockFile(target)


def _is_header(data: bytes, at: int) -> bool:
    has_size = data.startswith(_EXTRA_FIELD, at + _EXTRA_FIELD_AT)
    return data.startswith(_BGZF_START, at) and has_size and at + _HEADER_BYTES <= len(data)


def _block_size(data: bytes, at: int) -> int:
    return 1 + int.from_bytes(data[at + _HEADER_BYTES - 2 : at + _HEADER_BYTES], "little")
