"""Writing the values of a batch, past the CPU's cache if the array is large.

An ordinary store first fetches its cache line from memory, only to overwrite it. A streaming store
does not, so it fills an array that is too large for the cache up to three times as fast. It takes
whole lines, and so the ends of each value are written in the ordinary way.

Other cores are sure to see these stores only after a fence or an atomic instruction. Python runs
one as a kernel returns and its thread takes up Python code again.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    CACHE_LINE,
    I32,
    I64,
    WORD,
    copy_bytes,
    copy_value,
    fill_bytes,
    operation,
    pointer,
)

LEAST_STREAMED_ARRAY = 2 * 2**20
"""A smaller one may still be in the cache when it is used."""
LEAST_STREAMED_VALUE = 4 * CACHE_LINE

LINE = ir.VectorType(I64, CACHE_LINE // WORD)


def should_stream(array_bytes: int) -> bool:
    """Python decides this, and gives it to the kernels as `streams`."""
    return array_bytes >= LEAST_STREAMED_ARRAY


@inline
def write_bytes(target: int, source: int, size: int, streams: int) -> None:
    if streams and size >= LEAST_STREAMED_VALUE:
        _stream_bytes(target, source, size)
    else:
        copy_value(target, source, size)


@inline
def write_zeros(target: int, size: int, streams: int) -> None:
    if streams and size >= LEAST_STREAMED_VALUE:
        _stream_zeros(target, size)
    else:
        fill_bytes(target, 0, size)


@inline
def whole_lines(target: int, size: int) -> tuple[int, int]:
    """The offsets at which the whole cache lines among some bytes start and stop."""
    return -target % CACHE_LINE, size - (target + size) % CACHE_LINE


@helper
def _stream_bytes(target: int, source: int, size: int) -> None:
    start, stop = whole_lines(target, size)
    copy_bytes(target, source, start)
    for offset in range(start, stop, CACHE_LINE):
        _stream_line(target + offset, source + offset)
    copy_bytes(target + stop, source + stop, size - stop)


@helper
def _stream_zeros(target: int, size: int) -> None:
    start, stop = whole_lines(target, size)
    fill_bytes(target, 0, start)
    for offset in range(start, stop, CACHE_LINE):
        _stream_zero_line(target + offset)
    fill_bytes(target + stop, 0, size - stop)


def emit_streaming_store(builder: Any, target: Any, line: Any) -> None:
    """`target` is the start of a cache line."""
    store = builder.store(line, pointer(builder, target, line.type), align=CACHE_LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@operation(2, types.void)
def _stream_line(builder: Any, target: Any, source: Any) -> None:
    emit_streaming_store(builder, target, builder.load(pointer(builder, source, LINE), align=1))


@operation(1, types.void)
def _stream_zero_line(builder: Any, target: Any) -> None:
    emit_streaming_store(builder, target, LINE(None))
