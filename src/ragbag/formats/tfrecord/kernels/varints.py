"""Packed varints, as an int64 list holds them, decoded with no branch on each one's length."""

from __future__ import annotations

from ragbag.formats.tfrecord.kernels import wide_varints
from ragbag.formats.tfrecord.kernels.wire import (
    MALFORMED,
    MAX_VARINT_BYTES,
    MORE,
    MORE_IN_EACH_BYTE,
    SQUEEZE_MASKS,
    last_bytes,
)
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
    store_i64,
    trailing_zeros,
    word_at,
)
from ragbag.kernels.span import Span, size_of
from ragbag.kernels.status import OK

GATHER_TOP_BITS = 0x0002040810204081  # a multiplier that lines up each byte's top bit in the last
BLOCK = 64
MAX_INT64 = 2**63 - 1


@inline
def _squeeze(word: int) -> int:
    """Join the low seven bits of each of eight bytes."""
    sevens, fourteens, twenty_eights = SQUEEZE_MASKS
    word = (word & sevens[0]) | ((word >> 1) & sevens[1])
    word = (word & fourteens[0]) | ((word >> 2) & fourteens[1])
    return (word & twenty_eights[0]) | ((word >> 4) & twenty_eights[1])


@inline
def is_one_varint(packed: Span) -> bool:
    """Whether these bytes are exactly one varint, of a word at most."""
    size = size_of(packed)
    if not 0 < size <= WORD:
        return False
    return trailing_zeros(~last_bytes(packed.end, size) & MORE_IN_EACH_BYTE) == 8 * size - 1


@inline
def one_varint(packed: Span) -> int:
    """The value of bytes that passed `is_one_varint`."""
    return _squeeze(last_bytes(packed.end, size_of(packed)))


@inline
def is_cut(packed: Span) -> bool:
    """Whether the last varint lacks its end."""
    return size_of(packed) > 0 and load_u8(packed.end - 1) >= MORE


@inline
def _last_byte_mask(block: int, end: int) -> int:
    """A bit for each of up to BLOCK bytes before `end`, set where a varint ends."""
    size = end - block
    if size >= BLOCK:
        return ~high_bits(block)
    mask = 0
    for start in range(0, size, WORD):
        count = min(WORD, size - start)
        tops = last_bytes(block + start + count, count) & MORE_IN_EACH_BYTE
        mask |= shift_right(tops * GATHER_TOP_BITS, 56) << start
    return ~mask & ~(-1 << size)


@inline
def count_varints(packed: Span) -> int:
    """How many varints end in these bytes."""
    size = size_of(packed)
    if 0 < size <= WORD:
        return size - count_ones(last_bytes(packed.end, size) & MORE_IN_EACH_BYTE)
    return _count_many(packed)


@helper
def _count_many(packed: Span) -> int:
    count = 0
    for block in range(packed.start, packed.end, BLOCK):
        count += count_ones(_last_byte_mask(block, packed.end))
    return count


@inline
def decode_varints(packed: Span, target: int) -> tuple[int, int]:
    """Decode as int64, and give their number. MALFORMED if one is cut or too long.

    `target` needs a word for each varint, so a word for each byte is always enough.
    """
    if is_one_varint(packed):
        store_i64(target, one_varint(packed))
        return OK, 1
    if size_of(packed) == 0 or is_cut(packed):
        return MALFORMED if size_of(packed) else OK, 0
    count, are_short = _decode_short(packed, target)
    return OK if are_short else _decode_long(packed, target), count


@helper
def _decode_on_any_cpu(packed: Span, target: int) -> tuple[int, bool]:
    """The number of varints, and whether each was under a word long. If not, values are wrong."""
    # First load the word that ends with each varint. Masks say where those are, so no branch
    # depends on a varint's length.
    count = 0
    for block in range(packed.start, packed.end, BLOCK):
        mask = _last_byte_mask(block, packed.end)
        while mask:
            set_word(target, count, load_i64(block + 1 - WORD + trailing_zeros(mask)))
            count, mask = count + 1, mask & (mask - 1)

    # What precedes the first varint is no varint's end, so make it look like one.
    first_ends = _last_byte_mask(packed.start, min(packed.end, packed.start + WORD))
    first_size = trailing_zeros(first_ends) + 1
    if first_size < WORD:
        set_word(target, 0, word_at(target, 0) & (-1 << (64 - 8 * first_size)))

    # Then drop from each word what belongs to earlier varints. This loop runs in vector registers.
    least_dropped = 64
    for index in range(count):
        word = word_at(target, index)
        earlier_ends = ~word & MORE_IN_EACH_BYTE & MAX_INT64
        dropped = 64 - leading_zeros(earlier_ends)
        least_dropped = min(least_dropped, dropped)
        set_word(target, index, _squeeze(shift_right(word, dropped)))
    return count, least_dropped > 0


_decode_short = wide_varints.decode if wide_varints.IS_SUPPORTED else _decode_on_any_cpu


@helper
def _decode_long(packed: Span, target: int) -> int:
    """For runs with a varint of a word or more: a negative number, or one past 2**49."""
    count, first = 0, packed.start
    for block in range(packed.start, packed.end, BLOCK):
        mask = _last_byte_mask(block, packed.end)
        while mask:
            after = block + trailing_zeros(mask) + 1
            length = after - first
            if length <= WORD:
                value = _squeeze(last_bytes(after, length))
            elif length <= MAX_VARINT_BYTES:
                top = _squeeze(last_bytes(after, length - WORD))
                value = _squeeze(load_i64(first)) | (top << 56)
            else:
                return MALFORMED
            set_word(target, count, value)
            count, first, mask = count + 1, after, mask & (mask - 1)
    return OK
