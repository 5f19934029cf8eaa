"""A record on disk: an 8-byte length, its CRC, the payload, and the payload's CRC."""

from __future__ import annotations

from ragbag.kernels.crc import ALL_ONES, add_word, crc32c, crc32c_fetching
from ragbag.kernels.gather import FIRST_FORMAT_STATUS
from ragbag.kernels.jit import inline
from ragbag.kernels.memory import WORD, load_i64, load_u32, store_i64, store_u32
from ragbag.kernels.span import Span, size_of, span_at
from ragbag.kernels.status import OK

HEADER_BYTES = 12
FRAME_BYTES = 16
MASK_DELTA = 0xA282EAD8

CUT_SHORT, BAD_LENGTH_CRC, BAD_PAYLOAD_CRC = range(FIRST_FORMAT_STATUS, FIRST_FORMAT_STATUS + 3)
FIRST_MESSAGE_STATUS = BAD_PAYLOAD_CRC + 1


@inline
def masked(crc: int) -> int:
    """A CRC as TFRecord stores it."""
    return (((crc >> 15) | (crc << 17)) + MASK_DELTA) & ALL_ONES


@inline
def _length_crc(length: int) -> int:
    return masked(add_word(ALL_ONES, length) ^ ALL_ONES)


@inline
def read_header(data: Span) -> tuple[int, Span]:
    """The payload of the record that starts `data`. It and its CRC lie within `data`."""
    if size_of(data) < HEADER_BYTES:
        return CUT_SHORT, data
    length = load_i64(data.start)
    if _length_crc(length) != load_u32(data.start + WORD):
        return BAD_LENGTH_CRC, data
    if not 0 <= length <= size_of(data) - FRAME_BYTES:
        return CUT_SHORT, data
    return OK, span_at(data.start + HEADER_BYTES, length)


@inline
def stored_crc(payload: Span) -> int:
    return load_u32(payload.end)


@inline
def check_payload(payload: Span, wanted_next: Span) -> int:
    """Check the CRC of a payload that `read_header` gave, and meanwhile prefetch another span."""
    crc = crc32c_fetching(payload.start, size_of(payload), 0, wanted_next.start, wanted_next.end)
    return OK if masked(crc) == stored_crc(payload) else BAD_PAYLOAD_CRC


@inline
def write_frame(record: int, length: int) -> None:
    """Frame the payload that already lies HEADER_BYTES after `record`."""
    store_i64(record, length)
    store_u32(record + WORD, _length_crc(length))
    store_u32(record + HEADER_BYTES + length, masked(crc32c(record + HEADER_BYTES, length, 0)))
