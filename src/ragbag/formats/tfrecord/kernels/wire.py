"""Protobuf's wire format: varints, and fields of a tag and a body."""

from __future__ import annotations

from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    WORD,
    count_ones,
    high_bits,
    leading_zeros,
    load_i64,
    load_u8,
    set_word,
    shift_right,
    trailing_zeros,
    word_at,
)

# Wire types, the low three bits of a tag.
VARINT, FIXED64, SIZED, GROUP_START, GROUP_END, FIXED32 = range(6)
WIRE_TYPE = 7

# Tags of sized fields.
FIELD_1, FIELD_2, FIELD_3, FIELD_4 = (number << 3 | SIZED for number in (1, 2, 3, 4))
MALFORMED_TAG = 0
MAX_TAG = 0xFFFFFFFF

MORE = 0x80  # set in every byte of a varint but the last
MAX_VARINT_BYTES = 10
MORE_IN_EACH_BYTE = -0x7F7F7F7F7F7F7F80  # 0x8080808080808080 as an int64
GATHER_TOP_BITS = 0x0002040810204081  # a multiplier that lines up each byte's top bit in the last
BLOCK = 64
MAX_INT64 = 2**63 - 1


@inline
def last_bytes(end: int, size: int) -> int:
    """The `size` bytes before `end`, from 1 to 8, as a number."""
    return shift_right(load_i64(end - WORD), 64 - 8 * size)


@inline
def squeeze(word: int) -> int:
    """Join the low seven bits of each of eight bytes."""
    word = (word & 0x007F007F007F007F) | ((word >> 1) & 0x3F803F803F803F80)
    word = (word & 0x00003FFF00003FFF) | ((word >> 2) & 0x0FFFC0000FFFC000)
    return (word & 0x000000000FFFFFFF) | ((word >> 4) & 0x00FFFFFFF0000000)


@inline
def read_varint(address: int, end: int) -> tuple[int, int]:
    """The value and the address after it, which is 0 if the varint is cut or too long."""
    value = 0
    for place in range(min(MAX_VARINT_BYTES, end - address)):
        byte = load_u8(address + place)
        value |= (byte & ~MORE) << (7 * place)
        if byte < MORE:
            return value, address + place + 1
    return 0, 0


@inline
def read_field(address: int, end: int) -> tuple[int, int, int]:
    """The tag, the body's start and the body's end, which is where the next field begins."""
    if end - address >= 3:  # nearly every field has a one-byte tag and under 16 KiB
        tag, size, body = load_u8(address), load_u8(address + 1), address + 2
        if size >= MORE:
            size, body = (size - MORE) | (load_u8(body) << 7), body + 1
        is_short = tag & (MORE | WIRE_TYPE) == SIZED and tag > WIRE_TYPE and size < 1 << 14
        if is_short and size <= end - body:
            return tag, body, body + size
    return _read_any_field(address, end)


@helper
def _read_any_field(address: int, end: int) -> tuple[int, int, int]:
    first_tag = first_body = open_groups = 0
    while True:
        tag, body = read_varint(address, end)
        kind, size = tag & WIRE_TYPE, 0
        if not body or not WIRE_TYPE < tag <= MAX_TAG:
            break
        if kind == VARINT:
            size = read_varint(body, end)[1] - body
        elif kind == SIZED:
            size, body = read_varint(body, end)
        elif kind == GROUP_START:
            open_groups += 1
        elif kind == GROUP_END:
            open_groups -= 1
        else:
            size = 8 if kind == FIXED64 else 4 if kind == FIXED32 else -1
        if not body or not 0 <= size <= end - body or open_groups < 0:
            break
        if not first_tag:
            first_tag, first_body = tag, body
        address = body + size
        if not open_groups:
            return first_tag, first_body, address
    return MALFORMED_TAG, end, end


@inline
def _last_byte_mask(address: int, size: int) -> int:
    """A bit for each of up to BLOCK bytes, set where a varint ends."""
    if size >= BLOCK:
        return ~high_bits(address)
    mask = 0
    for start in range(0, size, WORD):
        count = min(WORD, size - start)
        tops = last_bytes(address + start + count, count) & MORE_IN_EACH_BYTE
        mask |= shift_right(tops * GATHER_TOP_BITS, 56) << start
    return ~mask & ~(-1 << size)


@helper
def count_varints(address: int, size: int) -> int:
    count = 0
    for start in range(0, size, BLOCK):
        count += count_ones(_last_byte_mask(address + start, size - start))
    return count


@helper
def decode_varints(address: int, size: int, target: int) -> int:
    """Decode packed varints as int64. Returns their number, or -1 if one is cut or too long.

    `target` needs room for a word for each varint.
    """
    # First load the word that ends with each varint. Masks say where those are, so no branch
    # depends on a varint's length.
    count = 0
    for start in range(0, size, BLOCK):
        mask = _last_byte_mask(address + start, size - start)
        words = address + start + 1 - WORD
        while mask:
            set_word(target, count, load_i64(words + trailing_zeros(mask)))
            count, mask = count + 1, mask & (mask - 1)
    if not count or load_u8(address + size - 1) >= MORE:
        return -1 if size else 0

    # What precedes the first varint is no varint's end, so make it look like one.
    first_size = trailing_zeros(_last_byte_mask(address, min(size, WORD))) + 1
    if first_size < WORD:
        set_word(target, 0, word_at(target, 0) & (-1 << (64 - 8 * first_size)))

    # Then drop from each word what belongs to earlier varints. This loop runs in vector registers.
    least_dropped = 64
    for index in range(count):
        word = word_at(target, index)
        earlier_ends = ~word & MORE_IN_EACH_BYTE & MAX_INT64
        dropped = 64 - leading_zeros(earlier_ends)
        least_dropped = min(least_dropped, dropped)
        set_word(target, index, squeeze(shift_right(word, dropped)))
    return count if least_dropped else _decode_long_varints(address, size, target)


@helper
def _decode_long_varints(address: int, size: int, target: int) -> int:
    """For runs with a varint of a word or more: a negative number, or one past 2**49."""
    count, first = 0, address
    for start in range(0, size, BLOCK):
        mask = _last_byte_mask(address + start, size - start)
        while mask:
            after = address + start + trailing_zeros(mask) + 1
            length = after - first
            if length <= WORD:
                value = squeeze(last_bytes(after, length))
            elif length <= MAX_VARINT_BYTES:
                value = squeeze(load_i64(first)) | (squeeze(last_bytes(after, length - WORD)) << 56)
            else:
                return -1
            set_word(target, count, value)
            count, first, mask = count + 1, after, mask & (mask - 1)
    return count
