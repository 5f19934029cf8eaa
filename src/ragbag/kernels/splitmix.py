"""SplitMix64: random bits that depend only on a key and a counter."""

from __future__ import annotations

from ragbag.kernels.jit import inline
from ragbag.kernels.memory import shift_right

GOLDEN = -0x61C8864680B583EB
"""2**64 divided by the golden ratio, as an int64."""
_MIX_1, _MIX_2 = -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


@inline
def splitmix(key: int, counter: int) -> int:
    """The generator's output number `counter`, counting from 1, when it is seeded with `key`."""
    bits = key + counter * GOLDEN
    bits = (bits ^ shift_right(bits, 30)) * _MIX_1
    bits = (bits ^ shift_right(bits, 27)) * _MIX_2
    mixed: int = bits ^ shift_right(bits, 31)
    return mixed
