"""Rounding expected numbers of draws to whole ones, by the pivotal method of Deville and Tillé."""

from __future__ import annotations

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import set_word, shift_right, word_at
from ragbag.kernels.splitmix import splitmix

FRACTION_BITS = 28
"""Numbers of draws are in fixed point, which leaves room for 2**35 records."""
ONE_DRAW = 1 << FRACTION_BITS
CHANCE_BITS = 32


@inline
def _either(mask: int, if_ones: int, if_zeros: int) -> int:
    """A choice with no branch, which the CPU would mispredict half the time."""
    return if_zeros ^ ((if_ones ^ if_zeros) & mask)


@kernel
def round_at_random(numbers: int, count: int, key: int) -> None:
    """Replace the running total of expected draws by each record's own number of draws.

    One record holds the fraction of a draw that is still open, and each later record competes
    with it once. The odds keep both records' means, and the total stays as it was. Every contest
    has random bits of its own, so no pattern in the stored order can line up with them.
    """
    holder = held = before = 0
    holders_draws = word_at(numbers, 0) >> FRACTION_BITS
    for record in range(count):
        total = word_at(numbers, record)
        draws, fraction = (total - before) >> FRACTION_BITS, (total - before) & (ONE_DRAW - 1)
        chance, both = shift_right(splitmix(key, record + 1), 64 - CHANCE_BITS), held + fraction
        # Either the two fractions make one draw and a rest, or one record takes over both.
        makes_draw = both >> FRACTION_BITS
        odds = _either(-makes_draw, ONE_DRAW - fraction, fraction)
        out_of = _either(-makes_draw, 2 * ONE_DRAW - both, both)
        takes_over = (chance * out_of - (odds << CHANCE_BITS)) >> 63
        settled = _either(takes_over, holder, record)
        set_word(numbers, settled, _either(takes_over, holders_draws, draws) + makes_draw)
        holder = _either(takes_over, record, holder)
        holders_draws = _either(takes_over, draws, holders_draws)
        held, before = total & (ONE_DRAW - 1), total
    set_word(numbers, holder, holders_draws)
