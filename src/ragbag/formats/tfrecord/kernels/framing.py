"""A record on disk: an 8-byte length, its CRC, the payload, and the payload's CRC."""

from __future__ import annotations

from ragbag.kernels.crc import ALL_ONES, add_word, crc32c, crc32c_fetching
from ragbag.kernels.gather import FIRST_FORMAT_STATUS, OK
from ragbag.kernels.jit import inline
from ragbag.kernels.memory import WORD, load_i64, load_u32, store_i64, store_u32

HEADER_BYTES = 12
FRAME_BYTES = 16
MASK_DELTA = 0xA282EAD8

CUT_SHORT, BAD_LENGTH_CRC, BAD_PAYLOAD_CRC = range(FIRST_FORMAT_STATUS, FIRST_FORMAT_STATUS + 3)
FIRST_MESSAGE_STATUS = BAD_PAYLOAD_CRC + 1


@inline
def masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + MASK_DELTA) & ALL_ONES


@inline
def _length_crc(length: int) -> int:
    return masked(add_word(ALL_ONES, length) ^ ALL_ONES)


@inline
def check_header(record: int, end: int) -> int:
    """Whether a sound header lies at `record`, and its whole record before `end`."""
    if end - record < HEADER_BYTES:
        return CUT_SHORT
    length = load_i64(record)
    if _length_crc(length) != load_u32(record + WORD):
        return BAD_LENGTH_CRC
    return OK if 0 <= length <= end - record - FRAME_BYTES else CUT_SHORT


@inline
def check_record(record: int, end: int, wanted: int, wanted_end: int) -> int:
    """Check both CRCs, and meanwhile prefetch the range that is wanted next."""
    status = check_header(record, end)
    if status != OK:
        return status
    payload, length = record + HEADER_BYTES, load_i64(record)
    crc = crc32c_fetching(payload, length, 0, wanted, wanted_end)
    return OK if masked(crc) == load_u32(payload + length) else BAD_PAYLOAD_CRC


@inline
def write_frame(record: int, length: int) -> None:
    """Frame the payload that already lies HEADER_BYTES after `record`."""
    store_i64(record, length)
    store_u32(record + WORD, _length_crc(length))
    store_u32(record + HEADER_BYTES + length, masked(crc32c(record + HEADER_BYTES, length, 0)))
