"""CRC32C (Castagnoli), on the CPU's instruction where there is one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ragbag.kernels.cpu import Cpu, target_cpu
from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    CACHE_LINE,
    I8,
    I32,
    I64,
    WORD,
    address_of,
    call,
    load_i64,
    load_u8,
    operation,
    prefetch,
    prefetch_range,
    shift_right,
)
from ragbag.schema.dtypes import Array

POLYNOMIAL = 0x82F63B78
ALL_ONES = 0xFFFFFFFF
DIGEST_END_BYTES, DIGEST_PLACES, DIGEST_PLACE_BYTES = 2**16, 16, 1024

LANE = 128
STRIDE = 4 * LANE
"""The instruction takes three cycles but can start on each, so four lanes run side by side."""

_FEATURES = {"x86_64": "crc32", "aarch64": "crc", "arm64": "crc"}
_NAMES_WITH_INSTRUCTION = "apple-m", "apple-a1", "x86-64-v2", "x86-64-v3", "x86-64-v4"


def _advance(states: Array, zero_bytes: int) -> Array:
    """What each CRC state becomes after that many zero bytes."""
    for _ in range(zero_bytes):
        states = _BYTE_TABLE[states & 0xFF] ^ (states >> 8)
    return states


def _byte_table() -> Array:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ ((table & 1) * np.uint32(POLYNOMIAL))
    return table


_BYTE_TABLE = _byte_table()
_WORD_TABLES = np.stack([_advance(_BYTE_TABLE, WORD - 1 - place) for place in range(WORD)])
_LANE_TABLES = _advance(
    np.arange(256, dtype=np.uint32) << np.arange(0, 32, 8, dtype=np.uint32)[:, None], LANE
)


def emit_instruction(builder: Any, triple: str, state: Any, data: Any) -> Any:
    """Emit one CRC step over a byte or a word, for an x86-64 or an AArch64 target."""
    is_word = data.type == I64
    narrow_state = builder.trunc(state, I32)
    if not triple.startswith("x86_64"):
        name = "llvm.aarch64.crc32cx" if is_word else "llvm.aarch64.crc32cb"
        state = call(builder, name, I32, narrow_state, data if is_word else builder.zext(data, I32))
    elif is_word:
        state = call(builder, "llvm.x86.sse42.crc32.64.64", I64, state, data)
    else:
        state = call(builder, "llvm.x86.sse42.crc32.32.8", I32, narrow_state, data)
    return builder.zext(state, I64)


def has_instruction(cpu: Cpu) -> bool:
    """Whether LLVM can emit the instruction: its feature is listed, or the CPU's name implies it.

    Only the name tells on Apple silicon, and where NUMBA_CPU_NAME asks for a level of x86-64.
    """
    feature = _FEATURES.get(cpu.triple.partition("-")[0])
    listed = cpu.features.split(",")
    if feature is None or f"-{feature}" in listed:
        return False
    return f"+{feature}" in listed or cpu.name.startswith(_NAMES_WITH_INSTRUCTION)


def _instruction(width: Any) -> Callable[[int, int], int]:
    triple = target_cpu().triple

    def emit(builder: Any, state: Any, data: Any) -> Any:
        return emit_instruction(builder, triple, state, builder.trunc(data, width))

    return operation(2)(emit)


@inline
def _add_byte_by_table(state: int, byte: int) -> int:
    added: int = _BYTE_TABLE[(state ^ byte) & 0xFF] ^ (state >> 8)
    return added


@inline
def _add_word_by_table(state: int, word: int) -> int:
    word ^= state
    state = 0
    for place in range(WORD):
        state ^= _WORD_TABLES[place, shift_right(word, 8 * place) & 0xFF]
    return state


_add_byte: Callable[[int, int], int] = _add_byte_by_table
add_word: Callable[[int, int], int] = _add_word_by_table
"""The state of a CRC after eight more bytes."""
if has_instruction(target_cpu()):
    _add_byte, add_word = _instruction(I8), _instruction(I64)


@inline
def _skip_lane(state: int) -> int:
    """The state after LANE zero bytes, which lets a later lane's CRC be joined on."""
    tables = _LANE_TABLES
    low = tables[0, state & 0xFF] ^ tables[1, (state >> 8) & 0xFF]
    skipped: int = low ^ tables[2, (state >> 16) & 0xFF] ^ tables[3, (state >> 24) & 0xFF]
    return skipped & ALL_ONES


@inline
def _add_two_lanes(state: int, address: int) -> int:
    """Neither lane depends on `state`, so the CPU can also run several calls side by side."""
    first = second = 0
    for offset in range(0, LANE, WORD):
        first = add_word(first, load_i64(address + offset))
        second = add_word(second, load_i64(address + offset + LANE))
    return _skip_lane(_skip_lane(state) ^ first) ^ second


@inline
def crc32c(address: int, size: int, previous: int) -> int:
    """The CRC of `size` bytes, continuing the `previous` one (0 to start)."""
    return crc32c_fetching(address, size, previous, 0, 0)


@helper
def crc32c_fetching(address: int, size: int, previous: int, wanted: int, wanted_end: int) -> int:
    """`crc32c`, while it prefetches another range bit by bit, so that the two waits overlap."""
    state = previous ^ ALL_ONES
    end = address + size
    while end - address >= STRIDE:
        if wanted < wanted_end:
            for line in range(0, STRIDE, CACHE_LINE):
                prefetch(wanted + line)
            wanted += STRIDE
        state = _add_two_lanes(_add_two_lanes(state, address), address + 2 * LANE)
        address += STRIDE
    prefetch_range(wanted, wanted_end - wanted)
    if end - address >= 2 * LANE:
        state = _add_two_lanes(state, address)
        address += 2 * LANE
    while end - address >= WORD:
        state = add_word(state, load_i64(address))
        address += WORD
    while address < end:
        state = _add_byte(state, load_u8(address))
        address += 1
    return state ^ ALL_ONES


@kernel
def _checksum(address: int, size: int, previous: int) -> int:
    return crc32c(address, size, previous)


def checksum(data: Array | bytes, previous: int = 0) -> int:
    """The CRC32C of contiguous data."""
    array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
    return _checksum(address_of(array), array.nbytes, previous)


def sampled_digest(data: Array) -> str:
    """Tells files that hold no checksums apart, without reading them whole."""
    crc = checksum(data[-DIGEST_END_BYTES:], checksum(data[:DIGEST_END_BYTES]))
    for start in range(0, len(data), max(len(data) // DIGEST_PLACES, DIGEST_END_BYTES)):
        crc = checksum(data[start : start + DIGEST_PLACE_BYTES], crc)
    return f"{len(data)}:{crc}"
