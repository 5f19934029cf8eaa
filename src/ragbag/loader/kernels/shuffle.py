"""A shuffle that is computed for each position, so it needs no table and can start anywhere.

A number below `size` is read as a (row, column) of a grid that barely holds `size`. Each round
shifts the row by a hash of the column, then the column by a hash of the row: a Feistel network,
which is a permutation whatever the hash. The few results past `size` go through it again.
"""

from __future__ import annotations

import math

from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import WORD, last_not_above, set_word, shift_right, word_at
from ragbag.kernels.splitmix import splitmix

HALF, LOW_HALF = 32, 2**32 - 1
SMALLEST_SIDE = 4
RUN = 1024  # numbers that go through all rounds together, while they are in the CPU's cache

PRIME_1, PRIME_2 = 0x9E3779B1, 0x85EBCA77  # two of xxHash's


@inline
def _shifted(value: int, other: int, key: int, side: int) -> int:
    """`(value + hash(other, key)) % side`, in 32-bit products, which CPUs do several at once."""
    mixed = ((other ^ key) & LOW_HALF) * PRIME_1
    mixed = ((mixed ^ shift_right(mixed, HALF)) & LOW_HALF) * PRIME_2
    mixed = (mixed ^ shift_right(mixed, HALF)) & LOW_HALF
    moved: int = value + shift_right(mixed * (side & LOW_HALF), HALF)
    return moved - side if moved >= side else moved


@inline
def _rounds(size: int) -> int:
    """Two numbers in one column move together in a round, and small grids make that likely."""
    return 3 if size >= 2**16 else 5 if size >= 2**8 else 8


@helper
def _scramble(numbers: int, count: int, rows: int, columns: int, key: int) -> None:
    for entry in range(count):
        number = word_at(numbers, entry)
        row = number // columns
        set_word(numbers, entry, row << HALF | (number - row * columns))
    for turn in range(_rounds(rows * columns)):
        subkey = splitmix(key, turn + 1)
        for entry in range(count):
            cell = word_at(numbers, entry)
            row = _shifted(shift_right(cell, HALF), cell, subkey, rows)
            column = _shifted(cell & LOW_HALF, row, subkey >> HALF, columns)
            set_word(numbers, entry, row << HALF | column)
    for entry in range(count):
        cell = word_at(numbers, entry)
        set_word(numbers, entry, shift_right(cell, HALF) * columns + (cell & LOW_HALF))


@kernel
def shuffle_within(numbers: int, count: int, bounds: int, parts: int, key: int) -> None:
    """Replace each number by another of its part. Part `p` is `bounds[p]` up to `bounds[p + 1]`."""
    while count:
        part = last_not_above(bounds, parts, word_at(numbers, 0))
        first = word_at(bounds, part)
        size = word_at(bounds, part + 1) - first
        run = 0
        while run < min(count, RUN) and 0 <= word_at(numbers, run) - first < size:
            set_word(numbers, run, word_at(numbers, run) - first)
            run += 1
        if run == 0:  # outside every part: left as it is
            numbers, count = numbers + WORD, count - 1
            continue

        # With two odd sides, only the even permutations could come out.
        rows = max(SMALLEST_SIDE, (int(math.sqrt(size)) + 1) & -2)
        columns = max(SMALLEST_SIDE, (size + rows - 1) // rows)
        part_key = splitmix(key, part + 1)
        if size > 1:
            _scramble(numbers, run, rows, columns, part_key)
        for entry in range(run):
            while word_at(numbers, entry) >= size:
                _scramble(numbers + WORD * entry, 1, rows, columns, part_key)
            set_word(numbers, entry, first + word_at(numbers, entry))
        numbers, count = numbers + WORD * run, count - run


@kernel
def shift_within(
    numbers: int, count: int, bounds: int, shifts: int, guesses: int, guess_bits: int
) -> None:
    """Add to each number the shift of its part. All must be below the last of the `bounds`.

    `guesses[i]` is the part of the number `i << guess_bits`, which spares a binary search.
    """
    for entry in range(count):
        number = word_at(numbers, entry)
        part = word_at(guesses, number >> guess_bits)
        part += word_at(bounds, part + 1) <= number
        while word_at(bounds, part + 1) <= number:
            part += 1
        set_word(numbers, entry, number + word_at(shifts, part))
