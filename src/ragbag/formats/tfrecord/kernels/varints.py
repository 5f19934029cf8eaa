"""Packed varints, as an int64 list holds them, decoded with no branch on each one's length."""

from __future__ import annotations

from ragbag.formats.tfrecord.kernels import short_varints, wide_varints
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


@inline
def _squeeze_on_any_cpu(word: int) -> int:
    """Join the low seven bits of each of eight bytes."""
    sevens, fourteens, twenty_eights = SQUEEZE_MASKS
    word = (word & sevens[0]) | ((word >> 1) & sevens[1])
    word = (word & fourteens[0]) | ((word >> 2) & fourteens[1])
    return (word & twenty_eights[0]) | ((word >> 4) & twenty_eights[1])


_squeeze = wide_varints.squeeze if wide_varints.IS_SUPPORTED else _squeeze_on_any_cpu


@inline
def only_varint(packed: Span) -> tuple[bool, int]:
    """Whether these bytes are exactly one varint, and if so its value."""
    size = size_of(packed)
    if 0 < size <= WORD:
        word = last_bytes(packed.end, size)
        return _first_ends_at(word, size), _squeeze(word)
    if WORD < size <= MAX_VARINT_BYTES:
        low, high = load_i64(packed.start), last_bytes(packed.end, size - WORD)
        is_one = not ~low & MORE_IN_EACH_BYTE and _first_ends_at(high, size - WORD)
        return is_one, _squeeze(low) | _squeeze(high) << (7 * WORD)
    return False, 0


@inline
def _first_ends_at(word: int, size: int) -> bool:
    return trailing_zeros(~word & MORE_IN_EACH_BYTE) == 8 * size - 1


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
    is_one, value = only_varint(packed)
    if is_one:
        store_i64(target, value)
        return OK, 1
    if size_of(packed) == 0 or is_cut(packed):
        return MALFORMED if size_of(packed) else OK, 0
    return _decode_many(packed, target)


@helper
def decode_on_any_cpu(packed: Span, target: int) -> tuple[int, int]:
    """As `decode_varints`, for bytes whose last varint is whole."""
    leading, rest = short_varints.decode_leading(packed, target)
    status, count = _decode_words(rest, target + WORD * leading)
    return status, leading + count


@inline
def _decode_words(packed: Span, target: int) -> tuple[int, int]:
    # First take each varint's bytes. Masks say where those end, so no branch depends on a length.
    count, first, long_sizes = 0, packed.start, 0
    for block in range(packed.start, packed.end, BLOCK):
        mask = _last_byte_mask(block, packed.end)
        while mask:
            after = block + trailing_zeros(mask) + 1
            long_sizes |= after - first - 1
            set_word(target, count, last_bytes(after, (after - first - 1) % WORD + 1))
            count, first, mask = count + 1, after, mask & (mask - 1)
    if long_sizes >= WORD:
        return _decode_one_by_one(packed, target), count

    for index in range(count):  # this loop runs in vector registers
        set_word(target, index, _squeeze_on_any_cpu(word_at(target, index)))
    return OK, count


@helper
def _decode_one_by_one(packed: Span, target: int) -> int:
    """For runs with a varint of more than a word: a negative number, or one from 2**56 up."""
    count, first = 0, packed.start
    for block in range(packed.start, packed.end, BLOCK):
        mask = _last_byte_mask(block, packed.end)
        while mask:
            after = block + trailing_zeros(mask) + 1
            is_one, value = only_varint(Span(first, after))
            if not is_one:
                return MALFORMED
            set_word(target, count, value)
            count, first, mask = count + 1, after, mask & (mask - 1)
    return OK


_decode_many = wide_varints.decode if wide_varints.IS_SUPPORTED else decode_on_any_cpu
