"""A hash table that numbers byte strings: feature names, and schema tags."""

from __future__ import annotations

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
from ragbag.kernels.splitmix import GOLDEN

FEATURE, FEATURE_LIST = 0, 1  # the two spaces of names in a SequenceExample
NOT_FOUND = -1
SLOTS_PER_KEY = 8  # sparse, as a collision costs a mispredicted branch

TABLE, table_at = struct("slots", "slot_mask", "slot_shift", "keys", "count", "capacity")
KEY, key_at = struct("address", "size_and_space", "ending")
KEY_BYTES = KEY.itemsize
_COUNT = (TABLE.names or ()).index("count")


@inline
def number_of(table_address: int, address: int, size: int, space: int) -> int:
    """The key's number. A new key is added while there is room, and is NOT_FOUND after that."""
    table = table_at(table_address)
    size_and_space = 2 * size + space
    ending = last_bytes(address + size, min(size, WORD)) if size else 0
    mixed = (ending ^ size_and_space) * GOLDEN
    start = 0
    while start < size - WORD:
        mixed = (mixed ^ shift_right(mixed, 32) ^ load_i64(address + start)) * GOLDEN
        start += WORD
    slot = shift_right(mixed, table.slot_shift)

    while word_at(table.slots, slot) != NOT_FOUND:
        number: int = word_at(table.slots, slot)
        key = key_at(table.keys + number * KEY_BYTES)
        if key.ending == ending and key.size_and_space == size_and_space:
            start, known = 0, key.address
            while start < size - WORD and load_i64(address + start) == load_i64(known + start):
                start += WORD
            if start >= size - WORD:
                return number
        slot = (slot + 1) & table.slot_mask

    if table.count == table.capacity:
        return NOT_FOUND
    number = int(table.count)
    key = key_at(table.keys + number * KEY_BYTES)
    key.address, key.size_and_space, key.ending = address, size_and_space, ending
    set_word(table.slots, slot, number)
    table.count += 1
    return number


@gil_kernel
def _add(table: int, address: int, size: int, space: int) -> int:
    return number_of(table, address, size, space)


class KeyTable:
    """Numbers distinct `(name, space)` keys in order, with room for kernels to add `spare` more."""

    def __init__(self, keys: list[tuple[bytes, int]], spare: int = 0) -> None:
        self.capacity = len(keys) + spare
        bits = (SLOTS_PER_KEY * self.capacity + 1).bit_length()
        self._slots = np.empty(1 << bits, np.int64)
        self._slots.fill(NOT_FOUND)
        self._keys = np.empty((self.capacity, KEY_BYTES // WORD), np.int64)
        self._names = np.frombuffer(bytes(WORD) + b"".join(name for name, _ in keys), np.uint8)
        slots, rows = address_of(self._slots), address_of(self._keys)
        self._table = np.array((slots, len(self._slots) - 1, 64 - bits, rows, 0, self.capacity))
        self.address = address_of(self._table)
        name_address = address_of(self._names) + WORD
        for name, space in keys:
            _add(self.address, name_address, len(name), space)
            name_address += len(name)

    def __len__(self) -> int:
        return int(self._table[_COUNT])

    def keys(self) -> list[tuple[bytes, int]]:
        """Every key. Those that kernels added must still be mapped."""
        rows = self._keys[: len(self)].tolist()
        return [(view_at(start, both >> 1).tobytes(), both & 1) for start, both, _ in rows]
