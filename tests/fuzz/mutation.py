"""Ways to damage bytes and JSON, and memory that shows a stray read."""

import ctypes
import mmap

import numpy as np

PAGE = mmap.PAGESIZE
NO_ACCESS = 0
TELLING_BYTES = [0, 1, 2, 0x08, 0x0A, 0x0B, 0x0C, 0x0D, 0x12, 0x1A, 0x22, 0x7F, 0x80, 0xFF]
TELLING_NUMBERS = [-1, 0, 1, 7, 2**15, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
TELLING_VALUES = [*TELLING_NUMBERS, 2**70, None, True, 0.5, "", "x", [], [[]], [-1], {}, {"x": 1}]


def guarded(data):
    """A copy of the bytes that ends where an unreadable page begins, and follows another."""
    pages = -(-len(data) // PAGE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * PAGE), np.uint8)
    for guard in (memory[:PAGE], memory[-PAGE:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), PAGE, NO_ACCESS)
    copy = memory[len(memory) - PAGE - len(data) : len(memory) - PAGE]
    copy[:] = np.frombuffer(data, np.uint8)
    return copy


class Arena:
    """Guarded memory to use again and again, since mapping takes longer than most cases."""

    def __init__(self, size):
        self._memory = guarded(bytes(size + -size % PAGE))

    def take(self, random, size):
        """Bytes that touch the guard after them or, less often, the one before."""
        assert size <= len(self._memory)
        start = len(self._memory) - size if random.random() < 0.8 else 0
        return self._memory[start : start + size]

    def copy(self, random, data):
        memory = self.take(random, len(data))
        memory[:] = np.frombuffer(data, np.uint8)
        return memory


def overwrite(random, data, start=0, stop=None):
    """Change a few places between `start` and `stop`, and keep the size."""
    data, stop = bytearray(data), len(data) if stop is None else stop
    for _ in range(random.choice([1, 1, 2, 4]) if stop > start else 0):
        place, way = random.randrange(start, stop), random.randrange(5)
        if way == 0:
            data[place] ^= 1 << random.randrange(8)
        elif way == 1:
            data[place] = random.choice(TELLING_BYTES)
        elif way == 2:
            data[place] = (data[place] + random.choice([-2, -1, 1, 2])) % 256
        else:
            width = random.choice([4, 8])
            place -= (place - start) % width if way == 3 else 0
            number = random.choice(TELLING_NUMBERS) % 256**width
            data[place : min(place + width, stop)] = number.to_bytes(width, "little")[
                : stop - place
            ]
    return bytes(data)


def mutate(random, data):
    """Overwrite, cut, insert, delete or repeat."""
    way, (start, stop) = random.randrange(8), sorted(random.choices(range(len(data) + 1), k=2))
    if way == 0:
        return data[:stop]
    if way == 1:
        return (
            data[:start]
            + bytes(random.choices(TELLING_BYTES, k=random.randrange(12)))
            + data[start:]
        )
    if way == 2:
        return data[:start] + data[min(stop, start + 8) :]
    return data[:stop] + data[start:] if way == 3 else overwrite(random, data)


def edit_text(random, seed, bits):
    """Put a few of `bits` into a text, and encode it. Less often, damage its bytes."""
    if random.random() < 0.2:
        return mutate(random, seed.encode())
    for _ in range(random.choice([0, 1, 1, 2, 4])):
        start = random.randrange(len(seed) or 1)
        seed = seed[:start] + random.choice(["", *bits]) + seed[start + random.randrange(3) :]
    return seed.encode()


def mutate_json(random, value):
    """Replace, drop or nudge one value, at any depth."""
    if isinstance(value, dict | list) and value and random.random() < 0.9:
        value = value.copy()
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if random.random() < 0.1:
            del value[key]
        else:
            value[key] = mutate_json(random, value[key])
        return value
    if isinstance(value, str) and random.random() < 0.7:
        return mutate(random, value.encode()).decode("latin-1")
    if type(value) is int and random.random() < 0.4:
        return value + random.choice([-1, 1])
    return random.choice(TELLING_VALUES)
