"""A hash table that numbers byte strings: feature names, and schema tags."""

from __future__ import annotations

from typing import Any

import numpy as np

from ragbag.formats.tfrecord.kernels.wire import last_bytes
from ragbag.kernels.jit import gil_kernel, inline
from ragbag.kernels.memory import (
    WORD,
    address_of,
    load_i64,
    set_word,
    shift_right,
    struct,
    view_at,
    word_at,
)
from ragbag.kernels.span import Span, size_of, span_at
from ragbag.kernels.splitmix import GOLDEN

FEATURE, FEATURE_LIST = 0, 1  # the two spaces of names in a SequenceExample
NOT_FOUND = -1
SLOTS_PER_KEY = 8  # sparse, as a collision costs a mispredicted branch

TABLE, table_at = struct("slots", "slot_mask", "slot_shift", "keys", "count", "capacity")
KEY, key_at = struct(
    "address",
    "size_and_space",  # the size in bytes, above one bit for the space
    "opening",  # the first bytes, up to a word of them
    "ending",  # the last bytes, likewise
)
KEY_BYTES = KEY.itemsize


@inline
def _edges(name: Span) -> tuple[int, int]:
    """The first and the last word of a name. They cover most names, which then need no loop."""
    size = min(size_of(name), WORD)
    return (last_bytes(name.start + size, size), last_bytes(name.end, size)) if size else (0, 0)


@inline
def _search(table: Any, name: Span, space: int) -> tuple[int, int]:
    """The key's number or NOT_FOUND, and the slot that holds it or would."""
    opening, ending = _edges(name)
    size_and_space, is_long = 2 * size_of(name) + space, size_of(name) > 2 * WORD
    mixed = (opening * GOLDEN + ending) * GOLDEN
    slot = shift_right(_mix_middle(mixed, name) if is_long else mixed, table.slot_shift)
    while True:
        number: int = word_at(table.slots, slot)
        if number == NOT_FOUND:
            return NOT_FOUND, slot
        key = key_at(table.keys + number * KEY_BYTES)
        is_like = key.ending == ending and key.opening == opening
        is_like = is_like and key.size_and_space == size_and_space
        if is_like and (not is_long or _has_same_middle(name, key.address)):
            return number, slot
        slot = (slot + 1) & table.slot_mask


@inline
def find_key(table_address: int, name: Span, space: int) -> int:
    """The key's number, or NOT_FOUND."""
    return _search(table_at(table_address), name, space)[0]


@inline
def is_full(table_address: int) -> bool:
    table = table_at(table_address)
    return bool(table.count == table.capacity)


@inline
def number_of(table_address: int, name: Span, space: int) -> int:
    """The key's number. A new key is added while there is room, and is NOT_FOUND after that.

    The table does not copy a new key, so its bytes must then stay where they are.
    """
    table = table_at(table_address)
    number, slot = _search(table, name, space)
    if number != NOT_FOUND or is_full(table_address):
        return number
    number = int(table.count)
    key = key_at(table.keys + number * KEY_BYTES)
    key.address, key.size_and_space = name.start, 2 * size_of(name) + space
    key.opening, key.ending = _edges(name)
    set_word(table.slots, slot, number)
    table.count += 1
    return number


@inline
def _mix_middle(mixed: int, name: Span) -> int:
    address = name.start + WORD
    while address < name.end - WORD:
        mixed = (mixed ^ shift_right(mixed, 32) ^ load_i64(address)) * GOLDEN
        address += WORD
    return mixed


@inline
def _has_same_middle(name: Span, other: int) -> bool:
    """Compare all but the first and the last word with those of a name of the same size."""
    offset, stop = WORD, size_of(name) - WORD
    while offset < stop and load_i64(name.start + offset) == load_i64(other + offset):
        offset += WORD
    return offset >= stop


@inline
def space_of(table_address: int, number: int) -> int:
    size_and_space: int = key_at(table_at(table_address).keys + number * KEY_BYTES).size_and_space
    return size_and_space & 1


@gil_kernel
def _add(table: int, address: int, size: int, space: int) -> None:
    number_of(table, span_at(address, size), space)


class KeyTable:
    """Numbers distinct `(name, space)` keys in order, with room for kernels to add `spare` more."""

    def __init__(self, keys: list[tuple[bytes, int]], spare: int = 0) -> None:
        self.capacity = len(keys) + spare
        bits = (SLOTS_PER_KEY * self.capacity + 1).bit_length()
        self._slots = np.empty(1 << bits, np.int64)
        self._slots.fill(NOT_FOUND)
        self._keys = np.empty(self.capacity, KEY)
        self._names = np.frombuffer(bytes(WORD) + b"".join(name for name, _ in keys), np.uint8)
        self._table = table = np.zeros((), TABLE)
        table["slots"], table["keys"] = address_of(self._slots), address_of(self._keys)
        table["slot_mask"], table["slot_shift"] = len(self._slots) - 1, 64 - bits
        table["capacity"] = self.capacity
        self.address = address_of(self._table)
        name_address = address_of(self._names) + WORD
        for name, space in keys:
            _add(self.address, name_address, len(name), space)
            name_address += len(name)

    def __len__(self) -> int:
        return int(self._table["count"])

    def keys(self) -> list[tuple[bytes, int]]:
        """Every key. Those that kernels added must still be mapped."""
        keys = self._keys[: len(self)]
        pairs = zip(keys["address"].tolist(), keys["size_and_space"].tolist(), strict=True)
        return [(view_at(address, both >> 1).tobytes(), both & 1) for address, both in pairs]
