"""Copying a stretch of each value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    CACHE_LINE,
    WORD,
    load_i32,
    load_u16,
    operation,
    pointer,
    prefetch_range,
    set_word,
    word_at,
)
from ragbag.kernels.output import (
    LEAST_STREAMED_VALUE,
    LINE,
    emit_streaming_store,
    whole_lines,
    write_bytes,
    write_zeros,
)

PREFETCH_VALUES = 2
PREFETCH_BYTES = 2048

# Tokens are stored narrow, and models take int64. Widening them in the copy saves a second pass.
AS_STORED, FROM_UINT16, FROM_INT32 = 1, 4, 2
"""Each is how many times as large the copy is."""


def _line_widener(bits: int, *, signed: bool) -> Callable[[int, int], None]:
    def emit(builder: Any, target: Any, source: Any) -> None:
        narrow = ir.VectorType(ir.IntType(bits), LINE.count)
        items = builder.load(pointer(builder, source, narrow), align=1)
        emit_streaming_store(
            builder, target, (builder.sext if signed else builder.zext)(items, LINE)
        )

    return operation(2, types.void)(emit)


_stream_uint16s, _stream_int32s = _line_widener(16, signed=False), _line_widener(32, signed=True)


@inline
def _widen(target: int, source: int, size: int, growth: int) -> None:
    """`size` counts the bytes of the target."""
    if growth == FROM_UINT16:
        for item in range(size // WORD):
            set_word(target, item, load_u16(source + 2 * item))
    else:
        for item in range(size // WORD):
            set_word(target, item, load_i32(source + 4 * item))


@helper
def _write_widened(target: int, source: int, size: int, growth: int, streams: bool) -> None:
    start = stop = 0
    if streams and size >= LEAST_STREAMED_VALUE:
        start, stop = whole_lines(target, size)
    _widen(target, source, start, growth)
    for offset in range(start, stop, CACHE_LINE):
        if growth == FROM_UINT16:
            _stream_uint16s(target + offset, source + offset // FROM_UINT16)
        else:
            _stream_int32s(target + offset, source + offset // FROM_INT32)
    _widen(target + stop, source + stop // growth, size - stop, growth)


@kernel
def copy_slices(
    spans: int,
    slices: int,
    count: int,
    lines: int,
    item_bytes: int,
    growth: int,
    target: int,
    streams: bool,
) -> None:
    """Copy the slices end to end, with zeros for what lies past a value's end.

    A value is `lines` runs of items, one for each index of the axes before the one that is cut.
    """
    for row in range(count):
        ahead = min(row + PREFETCH_VALUES, count - 1)
        first, last = word_at(slices, 2 * ahead), word_at(slices, 2 * ahead + 1)
        wanted = min((last - first) * item_bytes, PREFETCH_BYTES)
        prefetch_range(word_at(spans, 2 * ahead) + first * item_bytes, wanted)

        address, line_bytes = word_at(spans, 2 * row), word_at(spans, 2 * row + 1)
        if lines > 1:
            line_bytes //= lines
        start = word_at(slices, 2 * row) * item_bytes
        size = word_at(slices, 2 * row + 1) * item_bytes - start
        present = max(0, min(size, line_bytes - start))
        for line in range(lines):
            source = address + line * line_bytes + start
            if growth == AS_STORED:
                write_bytes(target, source, present, streams)
            else:
                _write_widened(target, source, present * growth, growth, streams)
            if present < size:
                write_zeros(target + present * growth, (size - present) * growth, streams)
            target += size * growth
