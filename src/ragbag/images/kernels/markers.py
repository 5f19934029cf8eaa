"""JPEG's markers and segments, and the zeros that keep coded data from looking like them."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import I8, I64, load_u8, operation, pointer, store_u8, trailing_zeros

MARKER = 0xFF
BASELINE, EXTENDED, HUFFMAN_TABLES = 0xC0, 0xC1, 0xC4
FIRST_RESTART, START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN = 0xD0, 0xD8, 0xD9, 0xDA
QUANTISERS, RESTART_INTERVAL, FIRST_APPLICATION, EXIF_OR_XMP, COMMENT = 0xDB, 0xDD, 0xE0, 0xE1, 0xFE
PROGRESSIVE, ARITHMETIC, ARITHMETIC_PROGRESSIVE, ARITHMETIC_TABLES = 0xC2, 0xC9, 0xCA, 0xCC

DCT_FRAMES = BASELINE, EXTENDED, PROGRESSIVE, ARITHMETIC, ARITHMETIC_PROGRESSIVE
TABLES_AND_NOTES = (
    *(HUFFMAN_TABLES, ARITHMETIC_TABLES, QUANTISERS, RESTART_INTERVAL, COMMENT),
    *range(FIRST_APPLICATION, FIRST_APPLICATION + 16),
)

SEARCHED_BYTES = 64


@inline
def load_be16(address: int) -> int:
    return load_u8(address) << 8 | load_u8(address + 1)


@inline
def segment_at(address: int, end: int) -> tuple[int, int, int]:
    """A segment's kind, and where its content starts and stops. The kind is 0 if there is none."""
    if address + 4 > end or load_u8(address) != MARKER:
        return 0, 0, 0
    content, after = address + 4, address + 2 + load_be16(address + 2)
    return load_u8(address + 1) if content <= after <= end else 0, content, after


@operation(2)
def _copy_and_search(builder: Any, target: Any, source: Any) -> Any:
    """Copy SEARCHED_BYTES, and give a word with a bit for each of them that is 0xFF."""
    line = ir.VectorType(I8, SEARCHED_BYTES)
    loaded = builder.load(pointer(builder, source, line), align=1)
    builder.store(loaded, pointer(builder, target, line), align=1)
    return builder.bitcast(builder.icmp_unsigned("==", loaded, line([MARKER] * line.count)), I64)


@inline
def _copy_to_marker(target: int, source: int, end: int) -> int:
    """Copy up to and including the next 0xFF, and perhaps more. Returns how many came before it."""
    done = 0
    while source + done + SEARCHED_BYTES <= end:
        markers = _copy_and_search(target + done, source + done)
        if markers:
            return done + trailing_zeros(markers)
        done += SEARCHED_BYTES
    while source + done < end:
        store_u8(target + done, load_u8(source + done))
        if load_u8(source + done) == MARKER:
            break
        done += 1
    return done


@helper
def remove_stuffing(scan: int, source: int, end: int) -> tuple[int, int]:
    """Drop the zero after each 0xFF, and keep restart markers.

    Gives the bytes that are left, which is 0 unless the image then ends, and the number of markers.
    """
    size = restarts = 0
    while True:
        plain = _copy_to_marker(scan + size, source, end)
        size, source = size + plain, source + plain
        if source + 2 > end:
            return 0, 0
        kind = load_u8(source + 1)
        if kind and not FIRST_RESTART <= kind < START_OF_IMAGE:
            return size if kind == END_OF_IMAGE else 0, restarts
        store_u8(scan + size + 1, kind)
        size, source = size + (2 if kind else 1), source + 2
        restarts += kind != 0
