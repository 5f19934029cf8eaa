"""Protobuf's wire format: varints, and fields of a tag and a body."""

from __future__ import annotations

from ragbag.formats.tfrecord.kernels.framing import FIRST_MESSAGE_STATUS
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import WORD, load_i64, load_u8, shift_right
from ragbag.kernels.span import Span, size_of, skip, span_at
from ragbag.kernels.status import OK

MALFORMED = FIRST_MESSAGE_STATUS

# Wire types, the low three bits of a tag.
VARINT, FIXED64, SIZED, GROUP_START, GROUP_END, FIXED32 = range(6)
WIRE_TYPE = 7

# Tags of sized fields.
FIELD_1, FIELD_2, FIELD_3, FIELD_4 = (number << 3 | SIZED for number in (1, 2, 3, 4))
NO_TAG = 0
MAX_TAG = 0xFFFFFFFF

MORE = 0x80  # set in every byte of a varint but the last
MORE_IN_EACH_BYTE = -0x7F7F7F7F7F7F7F80  # 0x8080808080808080 as an int64
MAX_VARINT_BYTES = 10
MAX_TWO_BYTE_VARINT = 2**14 - 1
SQUEEZE_MASKS = (
    (0x007F007F007F007F, 0x3F803F803F803F80),
    (0x00003FFF00003FFF, 0x0FFFC0000FFFC000),
    (0x000000000FFFFFFF, 0x00FFFFFFF0000000),
)
"""A varint's groups of 7, then 14, then 28 bits are joined in pairs. In each round, these bits stay
where they are, and these are filled from 1, 2 and then 4 places higher."""


@inline
def last_bytes(end: int, size: int) -> int:
    """The `size` bytes before the address `end`, as a little-endian number.

    `size` must be from 1 to 8. All 8 bytes before `end` are loaded and must be readable, even
    where that is up to 7 bytes before the value.
    """
    return shift_right(load_i64(end - WORD), 64 - 8 * size)


@inline
def read_varint(data: Span) -> tuple[int, int, Span]:
    """The value that starts `data`, and what follows it. MALFORMED if it is cut or too long."""
    value = 0
    for place in range(min(MAX_VARINT_BYTES, size_of(data))):
        byte = load_u8(data.start + place)
        value |= (byte & ~MORE) << (7 * place)
        if byte < MORE:
            return OK, value, skip(data, place + 1)
    return MALFORMED, 0, data


@inline
def next_field(message: Span) -> tuple[int, int, Span, Span]:
    """The tag and body of a message's first field, and the rest of the message.

    If that is MALFORMED, the tag is NO_TAG and both spans are empty. So a caller that accepts only
    one tag need not look at the status.
    """
    if size_of(message) >= 3:  # nearly every field has a one-byte tag and under 16 KiB
        tag, size, start = load_u8(message.start), load_u8(message.start + 1), message.start + 2
        if size >= MORE:
            size, start = (size - MORE) | (load_u8(start) << 7), start + 1
        is_sized = tag & (MORE | WIRE_TYPE) == SIZED and tag > WIRE_TYPE
        if is_sized and size <= MAX_TWO_BYTE_VARINT and size <= message.end - start:
            return OK, tag, span_at(start, size), Span(start + size, message.end)
    status, tag, body = _read_any_field(message)
    return status, tag, body, Span(body.end, message.end)


@helper
def _read_any_field(message: Span) -> tuple[int, int, Span]:
    """A group counts as one field, whose body runs to the end of the group's last tag."""
    first_tag, first_start, open_groups = NO_TAG, 0, 0
    while True:
        status, tag, rest = read_varint(message)
        kind, size = tag & WIRE_TYPE, 0
        if status != OK or not WIRE_TYPE < tag <= MAX_TAG:
            break
        if kind == VARINT:
            status, _, after = read_varint(rest)
            size = after.start - rest.start
        elif kind == SIZED:
            status, size, rest = read_varint(rest)
        elif kind == GROUP_START:
            open_groups += 1
        elif kind == GROUP_END:
            open_groups -= 1
        elif kind == FIXED64 or kind == FIXED32:
            size = 8 if kind == FIXED64 else 4
        else:
            break
        if status != OK or not 0 <= size <= size_of(rest) or open_groups < 0:
            break
        if first_tag == NO_TAG:
            first_tag, first_start = tag, rest.start
        message = skip(rest, size)
        if not open_groups:
            return OK, first_tag, Span(first_start, message.start)
    return MALFORMED, NO_TAG, Span(message.end, message.end)
