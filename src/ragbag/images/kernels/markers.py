"""JPEG's markers, and the zeros that keep coded data from looking like them."""

from __future__ import annotations

from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import WORD, load_i64, load_u8, store_i64, store_u8, trailing_zeros

MARKER = 0xFF
BASELINE, EXTENDED, HUFFMAN_TABLES, LAST_FRAME_KIND = 0xC0, 0xC1, 0xC4, 0xCF
FIRST_RESTART, START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN = 0xD0, 0xD8, 0xD9, 0xDA
QUANTISERS, RESTART_INTERVAL, FIRST_APPLICATION, EXIF_OR_XMP, COMMENT = 0xDB, 0xDD, 0xE0, 0xE1, 0xFE
PROGRESSIVE, ARITHMETIC, ARITHMETIC_PROGRESSIVE, ARITHMETIC_TABLES = 0xC2, 0xC9, 0xCA, 0xCC

DCT_FRAMES = frozenset({BASELINE, EXTENDED, PROGRESSIVE, ARITHMETIC, ARITHMETIC_PROGRESSIVE})
TABLES_AND_NOTES = frozenset(
    {HUFFMAN_TABLES, ARITHMETIC_TABLES, QUANTISERS, RESTART_INTERVAL, COMMENT}
    | set(range(FIRST_APPLICATION, FIRST_APPLICATION + 16))
)

LOW_BITS, HIGH_BITS = 0x0101_0101_0101_0101, 0x8080_8080_8080_8080 - 2**64


@inline
def _copy_to_marker(target: int, source: int, end: int) -> int:
    """Copy up to and including the next 0xFF, and perhaps more. Returns how many came before it."""
    done = 0
    while source + done + WORD <= end:
        word = load_i64(source + done)
        store_i64(target + done, word)
        markers = (~word - LOW_BITS) & word & HIGH_BITS
        if markers:
            return done + (trailing_zeros(markers) >> 3)
        done += WORD
    while source + done < end:
        store_u8(target + done, load_u8(source + done))
        if load_u8(source + done) == MARKER:
            break
        done += 1
    return done


@helper
def remove_stuffing(scan: int, source: int, end: int) -> int:
    """Drop the zero after each 0xFF, and keep restart markers. 0 unless the image then ends."""
    size = 0
    while True:
        plain = _copy_to_marker(scan + size, source, end)
        size, source = size + plain, source + plain
        if source + 2 > end:
            return 0
        kind = load_u8(source + 1)
        if kind and not FIRST_RESTART <= kind < START_OF_IMAGE:
            return size if kind == END_OF_IMAGE else 0
        store_u8(scan + size + 1, kind)
        size, source = size + (2 if kind else 1), source + 2


@helper
def add_stuffing(target: int, source: int, size: int) -> int:
    end = source + size
    while True:
        plain = _copy_to_marker(target, source, end)
        if source + plain == end:
            return target + plain
        store_u8(target + plain + 1, 0)
        target, source = target + plain + 2, source + plain + 1
