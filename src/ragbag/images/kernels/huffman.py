"""Reading a baseline JPEG's Huffman codes, or only stepping over them (ITU-T T.81, annexes C, F).

A position counts bits from the address `scan`. The stuffed zeros have been removed from the data.
"""

from __future__ import annotations

from typing import Any

from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    WORD,
    fill_bytes,
    load_i64,
    load_u8,
    load_u16,
    load_u32,
    operation,
    set_word,
    shift_right,
    store_u16,
    store_u32,
    word_at,
)

LONGEST_CODE = 16
COEFFICIENTS = 64
SIXTEEN_ZEROS = 0xF0
MAX_BLOCK_BYTES = 4 * COEFFICIENTS
"""A coefficient takes at most 16 bits of code and 15 of value."""

# A table is a definition as in a DHT segment (a count for each code length, then the symbols),
# and then look-ups that follow from it.
WINDOW = 11
SYMBOLS = LONGEST_CODE
FIRST_LONG = SYMBOLS + 256
"""The first code that is longer than WINDOW, padded to 16 bits."""
FIRST_CODES = FIRST_LONG + 16
"""By the next WINDOW bits, 16 bits each: the symbol above its code's length; 0 for a long code."""
LONG_CODES, LONG_ENTRIES = FIRST_CODES + (2 << WINDOW), 256 << LONGEST_CODE - WINDOW - 1
"""The same by the next 16 bits, from FIRST_LONG on."""
NARROW_SKIPS = LONG_CODES + 2 * LONG_ENTRIES
SKIPS = NARROW_SKIPS + (4 << WINDOW)
"""A skip steps over all the codes that end in the next WINDOW bits. From the lowest of its four
bytes: the bits that they and their values take, the coefficients passed, and those before the last.
"""
VALUES = SKIPS + (4 << WINDOW)
"""By the next WINDOW bits, a word that says how to read one value; 0 unless they hold its code and
its first bit. The word has the bits that code and value take, the coefficients passed, and a bias
which, added to those bits, gives the value.
"""
PASSED_SHIFT, BIAS_SHIFT = 32, 48
TABLE_BYTES = VALUES + (WORD << WINDOW)
LONG_CODE_SKIP = COEFFICIENTS << 16
"""The skip of a window that begins a long code."""

INVALID = 1 << 40
"""A position past the end of any scan."""


@operation(1)
def swap_bytes(builder: Any, value: Any) -> Any:
    return builder.bswap(value)


@inline
def peek(scan: int, position: int) -> int:
    """At least 57 bits, the first of them at the top."""
    return swap_bytes(load_i64(scan + (position >> 3))) << (position & 7)


@inline
def symbol_count(definition: int) -> int:
    count = 0
    for length in range(LONGEST_CODE):
        count += load_u8(definition + length)
    return count


@helper
def fill_codes(table: int) -> bool:
    """False if the definition has more codes than fit."""
    fill_bytes(table + FIRST_CODES, 0, NARROW_SKIPS - FIRST_CODES)
    code, symbol = 0, table + SYMBOLS
    entries, first, index_bits = table + FIRST_CODES, 0, WINDOW
    for length in range(1, LONGEST_CODE + 1):
        count = load_u8(table + length - 1)
        if code + count >= 1 << length:  # the code of all ones is reserved
            return False
        if length == WINDOW + 1:
            entries, first, index_bits = table + LONG_CODES, code << LONGEST_CODE - length, 16
            store_u32(table + FIRST_LONG, first)
        spare = index_bits - length
        for number in range(count):
            entry = load_u8(symbol + number) << 8 | length
            for index in range(code + number << spare, code + number + 1 << spare):
                store_u16(entries + 2 * (index - first), entry)
        code, symbol = code + count << 1, symbol + count
    return True


@helper
def fill_skips(table: int) -> None:
    """A window's skip is its first code's, and then the skip of the narrower window after it."""
    skips = table + NARROW_SKIPS  # those of `width` bits begin at entry 2**width
    store_u32(skips + 4, 0)
    for width in range(1, WINDOW + 1):
        window = 0
        while window < 1 << width:
            entry = load_u16(table + FIRST_CODES + 2 * (window << WINDOW - width))
            length, here = entry & 0xFF, skips + 4 * ((1 << width) + window)
            if not 0 < length <= width:
                store_u32(here, LONG_CODE_SKIP if width == WINDOW else 0)
                window += 1
                continue
            bits, passed = _bits_of(entry), _coefficients_of(entry)
            rest = max(width - bits, 0) if passed < COEFFICIENTS else 0
            for number in range(1 << width - length):
                later = load_u32(skips + 4 * ((1 << rest) + (number & (1 << rest) - 1)))
                is_joined = later != 0 and (later >> 16) + passed < COEFFICIENTS
                more = later + (passed << 16) if is_joined else 0
                store_u32(here + 4 * number, (bits | passed << 8) + more)
            window += 1 << width - length


@helper
def fill_dc_skips(table: int) -> None:
    for window in range(1 << WINDOW):
        entry = load_u16(table + FIRST_CODES + 2 * window)
        store_u32(table + SKIPS + 4 * window, _bits_of(entry) | 1 << 8 if entry else LONG_CODE_SKIP)


@inline
def single_skip(table: int, bits: int, is_dc: bool) -> int:
    """Over the next code alone or, where no code begins, over one bit and the rest of the block."""
    entry = _next_code(table, bits)
    return max(_bits_of(entry), 1) | (1 if is_dc else _coefficients_of(entry)) << 8


@inline
def _bits_of(entry: int) -> int:
    return (entry & 0xFF) + (entry >> 8 & 15)


@inline
def _coefficients_of(entry: int) -> int:
    symbol = entry >> 8
    return (symbol >> 4) + 1 if symbol & 15 or symbol == SIXTEEN_ZEROS else COEFFICIENTS


@inline
def _next_code(table: int, bits: int) -> int:
    """An entry as in FIRST_CODES, or 0 if no code begins so."""
    entry = load_u16(table + FIRST_CODES + 2 * shift_right(bits, 64 - WINDOW))
    if entry:
        return entry
    number = shift_right(bits, 64 - LONGEST_CODE) - load_u32(table + FIRST_LONG)
    return load_u16(table + LONG_CODES + 2 * number) if 0 <= number < LONG_ENTRIES else 0


@helper
def fill_values(table: int) -> None:
    window = 0
    while window < 1 << WINDOW:
        entry = load_u16(table + FIRST_CODES + 2 * window)
        fits = 0 < entry & 0xFF < WINDOW
        word = _value_word(entry, window << 64 - WINDOW) if fits else 0
        stop = window + (1 << WINDOW - 1 - (entry & 0xFF) if fits else 1)
        for each in range(window, stop):
            set_word(table + VALUES, each, word)
        window = stop


@inline
def _value_word(entry: int, bits: int) -> int:
    length, size = entry & 0xFF, entry >> 8 & 15
    is_negative = ~(bits << length) >> 63  # a value that begins with 0 counts up from 1 - 2**size
    bias = (is_negative & 1 - (1 << size)) - (shift_right(bits, 64 - length) << size)
    return _bits_of(entry) | _coefficients_of(entry) << PASSED_SHIFT | bias << BIAS_SHIFT


@inline
def read_value(table: int, scan: int, position: int) -> tuple[int, int]:
    """A word as in VALUES, or 0 if no code begins here; and the value, in the low 16 bits."""
    bits = peek(scan, position)
    word = word_at(table + VALUES, shift_right(bits, 64 - WINDOW))
    if not word:
        entry = _next_code(table, bits)
        if not entry:
            return 0, 0
        word = _value_word(entry, bits)
    return word, shift_right(bits, -word & 63) + (word >> BIAS_SHIFT)


@inline
def skip_ac(table: int, scan: int, position: int) -> int:
    """The position after a block's 63 AC coefficients."""
    coefficient, ahead = 1, peek(scan, position)
    while coefficient < COEFFICIENTS:
        # The look-up waits only for `ahead`, the rest of the last load, and not for this one.
        bits = peek(scan, position)
        skip = load_u32(table + SKIPS + 4 * shift_right(ahead, 64 - WINDOW))
        if coefficient + (skip >> 16) >= COEFFICIENTS:  # a long code, or the block ends sooner
            entry = _next_code(table, bits)
            if not entry:
                return INVALID
            skip = _bits_of(entry) | _coefficients_of(entry) << 8
        ahead = bits << (skip & 63)
        position, coefficient = position + (skip & 0xFF), coefficient + (skip >> 8 & 0xFF)
    return position
