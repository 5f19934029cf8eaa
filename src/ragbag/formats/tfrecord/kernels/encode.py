"""Writing Examples from columns of encoded values."""

from __future__ import annotations

from typing import Any

from ragbag.formats.tfrecord.kernels import framing
from ragbag.formats.tfrecord.kernels.wire import FIELD_1, FIELD_2, MORE, MORE_IN_EACH_BYTE
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    copy_value,
    leading_zeros,
    set_word,
    shift_right,
    store_i64,
    store_u8,
    struct,
    word_at,
)
from ragbag.kernels.span import Span, size_of, span_at
from ragbag.kernels.status import OK
from ragbag.limits import MAX_TFRECORD_BYTES

TOO_LARGE = 1  # the one way in which writing fails
MAX_HEADER_BYTES = 6  # a tag, and a size under 2**35
SLACK_BYTES = 16  # varints are stored as whole words

# Values, and the fields that wrap each. `tags` has a byte for each field, the innermost lowest.
PIECES, pieces_at = struct(
    "data",
    "offsets",  # in bytes, or 0 if values have one `width`
    "width",
    "stride",  # `width`, or 0 to repeat one value
    "tags",
    "tags_if_empty",
    "key",  # the key's whole field, for an entry of a record
    "key_size",
)
PIECES_BYTES = PIECES.itemsize


@inline
def _varint_size(value: int) -> int:
    return (70 - leading_zeros(value | 1)) * 37 >> 8  # bits / 7, rounded up


@inline
def _write_varint(target: int, value: int) -> int:
    """Up to SLACK_BYTES at `target` are written over, however short the varint is."""
    size = _varint_size(value)
    word = (value & 0x000000000FFFFFFF) | ((value & 0x00FFFFFFF0000000) << 4)
    word = (word & 0x00003FFF00003FFF) | ((word & 0x0FFFC0000FFFC000) << 2)
    word = (word & 0x007F007F007F007F) | ((word & 0x3F803F803F803F80) << 1)
    if size <= 8:
        store_i64(target, word | (MORE_IN_EACH_BYTE & ~(-1 << (8 * size - 8))))
    else:
        store_i64(target, word | MORE_IN_EACH_BYTE)
        top = shift_right(value, 56)
        store_i64(target + 8, top | ((top & MORE) << 1))
    return target + size


@inline
def _write_header(target: int, tag: int, size: int) -> int:
    store_u8(target, tag)
    if size < MORE:
        store_u8(target + 1, size)
        return target + 2
    return _write_varint(target + 1, size)


@inline
def _field_size(size: int) -> int:
    return 1 + _varint_size(size) + size


@inline
def _piece(pieces: Any, row: int) -> tuple[Span, int]:
    """A value, and the tags that wrap it."""
    start, size = row * pieces.stride, pieces.width
    if pieces.offsets:
        start = word_at(pieces.offsets, row)
        size = word_at(pieces.offsets, row + 1) - start
    return span_at(pieces.data + start, size), pieces.tags if size else pieces.tags_if_empty


@inline
def _wrapped_size(size: int, tags: int) -> int:
    while tags:
        size, tags = _field_size(size), tags >> 8
    return size


@helper
def _write_wrapped(target: int, value: Span, tags: int) -> int:
    """Like the other steps that write, this returns the address after what it wrote."""
    size, shift = size_of(value), (63 - leading_zeros(tags)) & -8
    while shift >= 0:
        inner = _wrapped_size(size, tags & ~(-1 << shift))
        target = _write_header(target, (tags >> shift) & 0xFF, inner)
        shift -= 8
    copy_value(target, value.start, size)
    return target + size


@kernel
def encode_varints(values: int, offsets: int, count: int, target: int, target_offsets: int) -> None:
    """Pack each of `count` runs of int64 values, which `offsets` bound in elements."""
    end = target
    set_word(target_offsets, 0, 0)
    for row in range(count):
        for index in range(word_at(offsets, row), word_at(offsets, row + 1)):
            end = _write_varint(end, word_at(values, index))
        set_word(target_offsets, row + 1, end - target)


@kernel
def wrap_pieces(address: int, count: int, target: int, target_offsets: int) -> None:
    """Wrap each value in its tags, to make the items of a list."""
    end = target
    set_word(target_offsets, 0, 0)
    for row in range(count):
        value, tags = _piece(pieces_at(address), row)
        end = _write_wrapped(end, value, tags)
        set_word(target_offsets, row + 1, end - target)


@helper
def _entries_size(first: int, count: int, row: int) -> int:
    total = 0
    for number in range(count):
        pieces = pieces_at(first + number * PIECES_BYTES)
        value, tags = _piece(pieces, row)
        total += _field_size(pieces.key_size + _wrapped_size(size_of(value), tags))
    return total


@helper
def _write_entries(target: int, first: int, count: int, row: int) -> int:
    for number in range(count):
        pieces = pieces_at(first + number * PIECES_BYTES)
        value, tags = _piece(pieces, row)
        target = _write_header(
            target, FIELD_1, pieces.key_size + _wrapped_size(size_of(value), tags)
        )
        copy_value(target, pieces.key, pieces.key_size)
        target = _write_wrapped(target + pieces.key_size, value, tags)
    return target


@kernel
def write_records(
    features: int, feature_count: int, list_count: int, count: int, target: int
) -> tuple[int, int, int]:
    """Write framed records, up to one that is TOO_LARGE. Gives the rows and the bytes written."""
    lists, record = features + feature_count * PIECES_BYTES, target
    for row in range(count):
        features_size = _entries_size(features, feature_count, row)
        lists_size = _entries_size(lists, list_count, row)
        length = _field_size(features_size) + (_field_size(lists_size) if list_count else 0)
        if length > MAX_TFRECORD_BYTES:
            return TOO_LARGE, row, record - target
        end = _write_header(record + framing.HEADER_BYTES, FIELD_1, features_size)
        end = _write_entries(end, features, feature_count, row)
        if list_count:
            _write_entries(_write_header(end, FIELD_2, lists_size), lists, list_count, row)
        framing.write_frame(record, length)
        record += length + framing.FRAME_BYTES
    return OK, count, record - target
