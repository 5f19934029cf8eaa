"""Rounding expected numbers of draws to whole ones, by the pivotal method of Deville and Tillé."""

from __future__ import annotations

from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import set_word, shift_right, word_at
from ragbag.kernels.splitmix import splitmix

FRACTION_BITS = 28
"""Numbers of draws are in fixed point, which leaves room for 2**35 records."""
ONE_DRAW = 1 << FRACTION_BITS
CHANCE_BITS = 32


@kernel
def round_at_random(numbers: int, count: int, key: int) -> None:
    """Replace the running total of expected draws by each record's own number of draws.

    One record holds the fraction of a draw that is still open, and each later record competes
    with it once. The odds keep both records' means, and the total stays as it was. Every contest
    has random bits of its own, so no pattern in the stored order can line up with them.
    """
    holder = held = before = 0
    for record in range(count):
        total = word_at(numbers, record)
        whole, fraction = (total - before) >> FRACTION_BITS, (total - before) & (ONE_DRAW - 1)
        set_word(numbers, record, whole)
        chance, both = shift_right(splitmix(key, record + 1), 64 - CHANCE_BITS), held + fraction
        # Either the two fractions make one draw and a rest, or one record takes over both.
        makes_draw = both >> FRACTION_BITS
        odds = ONE_DRAW - fraction if makes_draw else fraction
        out_of = 2 * ONE_DRAW - both if makes_draw else both
        takes_over = chance * out_of < odds << CHANCE_BITS
        settled = holder if takes_over else record
        set_word(numbers, settled, word_at(numbers, settled) + makes_draw)
        holder = record if takes_over else holder
        held, before = both & (ONE_DRAW - 1), total
