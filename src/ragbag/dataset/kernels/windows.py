"""From windows over a stream of records to the pieces of records that fill them."""

from __future__ import annotations

from ragbag.kernels.jit import inline, kernel
from ragbag.kernels.memory import WORD, last_not_above, prefetch, set_word, word_at

PREFETCH_WINDOWS = 16


@inline
def _record_at(starts: int, guide: int, guide_bits: int, position: int) -> int:
    mark = position >> guide_bits
    first = word_at(guide, mark)
    candidates = word_at(guide, mark + 1) - first + 1
    return first + last_not_above(starts + WORD * first, candidates, position)


@kernel
def find_records(
    positions: int, count: int, starts: int, guide: int, guide_bits: int, records: int
) -> None:
    """Note the record that holds each position.

    `guide` has the record that holds each multiple of `2**guide_bits`, which shortens the search.
    """
    for number in range(count):
        near = word_at(positions, min(number + PREFETCH_WINDOWS, count - 1))
        far = word_at(positions, min(number + 2 * PREFETCH_WINDOWS, count - 1))
        prefetch(guide + WORD * (far >> guide_bits))
        prefetch(starts + WORD * word_at(guide, near >> guide_bits))
        position = word_at(positions, number)
        set_word(records, number, _record_at(starts, guide, guide_bits, position))


@kernel
def cut_pieces(
    positions: int,
    firsts: int,
    count: int,
    length: int,
    starts: int,
    room: int,
    records: int,
    slices: int,
    bounds: int,
) -> int:
    """Note each piece's record, start and stop, and each window's first piece in `bounds`.

    Returns the number of pieces. Those past `room` are only counted.
    """
    piece = 0
    for window in range(count):
        set_word(bounds, window, piece)
        position, record = word_at(positions, window), word_at(firsts, window)
        window_end = position + length
        while position < window_end:
            start, stop = word_at(starts, record), min(word_at(starts, record + 1), window_end)
            if position < stop:
                if piece < room:
                    set_word(records, piece, record)
                    set_word(slices, 2 * piece, position - start)
                    set_word(slices, 2 * piece + 1, stop - start)
                position, piece = stop, piece + 1
            record += 1
    set_word(bounds, count, piece)
    return piece
