"""Turns a BigWig file's intervals into a value for each base, as uint32 that hold float32 bits."""

from __future__ import annotations

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import fill_bytes, load_i32, load_u32, store_u32

FLOAT = 4
"""The bytes of a float32, and of an int32 position."""
INTERVAL_BYTES = 12
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000


@inline
def has_value(bits: int) -> bool:
    """Whether a float32 is neither zero nor NaN. Both of those read as 0."""
    return 0 < bits & MAGNITUDE <= INFINITY


@kernel
def fill_window(
    intervals: int, count: int, start: int, length: int, is_reversed: bool, target: int
) -> None:
    """Write the values of `length` bases from position `start`, with 0 where there is none."""
    fill_bytes(target, 0, FLOAT * length)
    for at in range(intervals, intervals + INTERVAL_BYTES * count, INTERVAL_BYTES):
        low, high = max(load_u32(at) - start, 0), min(load_u32(at + 4) - start, length)
        bits = load_u32(at + 8)
        if is_reversed:
            low, high = length - high, length - low
        if has_value(bits):
            for base in range(low, high):
                store_u32(target + FLOAT * base, bits)


@kernel
def look_up(values: int, start: int, positions: int, count: int, target: int) -> None:
    """Write the value at each position, or 0 if it is negative. `values` begin at `start`."""
    for at in range(0, FLOAT * count, FLOAT):
        position = load_i32(positions + at)
        store_u32(
            target + at, load_u32(values + FLOAT * (position - start)) if position >= 0 else 0
        )
