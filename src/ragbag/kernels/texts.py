"""Making long `str` values while holding the GIL only to allocate them.

Each text is measured, then allocated, then decoded into its place. Python keeps a text with one,
two or four bytes for each character, whichever is the least that holds its largest one (PEP 393).
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ragbag.kernels.jit import gil_kernel, inline, kernel
from ragbag.kernels.memory import (
    I8,
    I32,
    byte_comparison,
    call,
    copy_bytes,
    count_ones,
    load_u8,
    operation,
    pointer,
    prefetch,
    store_u8,
    store_u16,
    store_u32,
    struct,
    trailing_zeros,
    word_at,
)
from ragbag.kernels.objects import NOT_MADE, OBJECT, address_or_clear, prefetch_value, set_item
from ragbag.kernels.status import OK

# The largest character of each of Python's forms of text.
ASCII, LATIN_1, TWO_BYTES, FOUR_BYTES = 0x7F, 0xFF, 0xFFFF, 0x10FFFF
FIRST_SURROGATE, LAST_SURROGATE = 0xD800, 0xDFFF

# In UTF-8, the least byte that continues a character, and the least that begins one of each kind.
CONTINUES, BEGINS_TWO, BEGINS_THREE, BEGINS_FOUR, BEGINS_NONE = 0x80, 0xC0, 0xE0, 0xF0, 0xF8
BEGINS_PAST_LATIN_1 = 0xC4

# The characters follow the object's header, and a NUL follows them.
ASCII_HEADER_BYTES = "".__sizeof__() - 1
HEADER_BYTES = (chr(TWO_BYTES) * 2).__sizeof__() - 3 * 2

BLOCK = 32

TEXT, text_at = struct(
    "characters",
    "largest",  # ASCII, LATIN_1, TWO_BYTES or FOUR_BYTES
    "width",  # the bytes of each character
    "content",  # their address
)
TEXT_BYTES = TEXT.itemsize


_at_least = byte_comparison(">=", BLOCK)


def _block_copier(bits: int) -> Any:
    """Makes an operation that stores each of BLOCK bytes as a number of so many bits."""

    def emit(builder: Any, target: Any, source: Any) -> None:
        narrow, wide = ir.VectorType(I8, BLOCK), ir.VectorType(ir.IntType(bits), BLOCK)
        block = builder.load(pointer(builder, source, narrow), align=1)
        builder.store(builder.zext(block, wide), pointer(builder, target, wide), align=1)

    return operation(2, types.void)(emit)


_copy_to_8, _copy_to_16, _copy_to_32 = map(_block_copier, (8, 16, 32))


@operation(2)
def _new_text(builder: Any, characters: Any, largest: Any) -> Any:
    """A new `str` whose content is still to be written, or 0 with the Python error cleared."""
    made = call(builder, "PyUnicode_New", OBJECT, characters, builder.trunc(largest, I32))
    return address_or_clear(builder, made)


@kernel
def measure_texts(spans: int, count: int, texts: int) -> None:
    """Fill in all of each TEXT but its content. `decode_texts` finds out if it is not UTF-8."""
    for entry in range(count):
        prefetch_value(spans, entry, count)
        at, size = word_at(spans, 2 * entry), word_at(spans, 2 * entry + 1)
        end, continuing, past_ascii, past_latin_1, past_two_bytes = at + size, 0, 0, 0, 0
        following = word_at(spans, 2 * min(entry + 1, count - 1)) - at
        while at + BLOCK <= end:
            prefetch(at + following)  # as much of the next text, which may lie anywhere
            high = _at_least(at, CONTINUES)
            if high:
                continuing += count_ones(high & ~_at_least(at, BEGINS_TWO))
                past_ascii |= high
                past_latin_1 |= _at_least(at, BEGINS_PAST_LATIN_1)
                past_two_bytes |= _at_least(at, BEGINS_FOUR)
            at += BLOCK
        for place in range(at, end):
            byte = load_u8(place)
            continuing += (byte >= CONTINUES) & (byte < BEGINS_TWO)
            past_ascii |= byte >= CONTINUES
            past_latin_1 |= byte >= BEGINS_PAST_LATIN_1
            past_two_bytes |= byte >= BEGINS_FOUR
        text = text_at(texts + TEXT_BYTES * entry)
        text.characters = size - continuing
        if past_two_bytes:
            text.largest, text.width = FOUR_BYTES, 4
        elif past_latin_1:
            text.largest, text.width = TWO_BYTES, 2
        else:
            text.largest, text.width = LATIN_1 if past_ascii else ASCII, 1


@gil_kernel
def fill_list_with_blank_texts(items: int, count: int, texts: int) -> int:
    """Fill the list whose `id` is `items`, and note where each text's content belongs."""
    for entry in range(count):
        text = text_at(texts + TEXT_BYTES * entry)
        item = _new_text(text.characters, text.largest)
        if not item:
            return NOT_MADE
        text.content = item + (ASCII_HEADER_BYTES if text.largest == ASCII else HEADER_BYTES)
        set_item(items, entry, item)
    return OK


@inline
def _character(at: int, end: int) -> tuple[int, int, int]:
    """The character that begins at `at`, and the number of its bytes."""
    code = load_u8(at)
    if code < CONTINUES:
        return OK, code, 1
    if code < BEGINS_THREE:
        size, least = 2, ASCII + 1
    elif code < BEGINS_FOUR:
        size, least = 3, 0x800
    else:
        size, least = 4, TWO_BYTES + 1
    if not BEGINS_TWO <= code < BEGINS_NONE or at + size > end:
        return NOT_MADE, 0, 0
    code &= 0x7F >> size
    for place in range(at + 1, at + size):
        if not CONTINUES <= load_u8(place) < BEGINS_TWO:
            return NOT_MADE, 0, 0
        code = code << 6 | load_u8(place) - CONTINUES
    is_sound = code >= least and not FIRST_SURROGATE <= code <= LAST_SURROGATE
    return OK if is_sound else NOT_MADE, code, size


@inline
def _decode(at: int, end: int, address: int, width: int) -> int:
    text = text_at(address)
    target, room, largest = text.content, text.characters, text.largest
    while at < end and room:
        if load_u8(at) < CONTINUES and at + BLOCK <= end and room >= BLOCK:
            # A whole block is copied, of which only the ASCII at its start is kept.
            if width == 1:
                _copy_to_8(target, at)
            elif width == 2:
                _copy_to_16(target, at)
            else:
                _copy_to_32(target, at)
            size = characters = trailing_zeros(_at_least(at, CONTINUES) | 1 << BLOCK)
        else:
            status, code, size = _character(at, end)
            if status != OK or code > largest:
                return NOT_MADE
            if width == 1:
                store_u8(target, code)
            elif width == 2:
                store_u16(target, code)
            else:
                store_u32(target, code)
            characters = 1
        at, target, room = at + size, target + width * characters, room - characters
    return OK if at == end and not room else NOT_MADE


@kernel
def decode_texts(spans: int, count: int, texts: int) -> tuple[int, int]:
    """Write the contents, which nothing else can see yet. Stops at a text that is not UTF-8."""
    for entry in range(count):
        at, size = word_at(spans, 2 * entry), word_at(spans, 2 * entry + 1)
        text = text_at(texts + TEXT_BYTES * entry)
        if text.largest == ASCII:
            copy_bytes(text.content, at, size)
        elif _decode(at, at + size, texts + TEXT_BYTES * entry, text.width) != OK:
            return NOT_MADE, entry
    return OK, count
