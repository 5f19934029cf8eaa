"""From windows over a stream of records to the pieces of records that fill them."""

from __future__ import annotations

from ragbag.kernels.jit import helper, kernel
from ragbag.kernels.memory import WORD, last_not_above, prefetch, prefetch_range, set_word, word_at

PREFETCH_WINDOWS, PREFETCH_BYTES = 16, 128


@helper
def _find_records(
    windows: int, count: int, stride: int, starts: int, guide: int, guide_bits: int, records: int
) -> None:
    """`guide` has the record at each multiple of `2**guide_bits`, which shortens the search."""
    for number in range(count):
        near = stride * word_at(windows, min(number + PREFETCH_WINDOWS, count - 1))
        far = stride * word_at(windows, min(number + 2 * PREFETCH_WINDOWS, count - 1))
        prefetch(guide + WORD * (far >> guide_bits))
        prefetch_range(starts + WORD * word_at(guide, near >> guide_bits), PREFETCH_BYTES)
        position = stride * word_at(windows, number)
        first = word_at(guide, position >> guide_bits)
        candidates = word_at(guide, (position >> guide_bits) + 1) - first + 1
        set_word(
            records, number, first + last_not_above(starts + WORD * first, candidates, position)
        )


@kernel
def find_records(
    windows: int, count: int, stride: int, starts: int, guide: int, guide_bits: int, records: int
) -> None:
    """Note the record in which each window begins."""
    _find_records(windows, count, stride, starts, guide, guide_bits, records)


@kernel
def cut_pieces(
    windows: int,
    count: int,
    stride: int,
    starts: int,
    guide: int,
    guide_bits: int,
    length: int,
    room: int,
    records: int,
    slices: int,
    bounds: int,
    record_ends: int,
) -> tuple[int, int]:
    """Fill the last four arguments, as `Pieces` describes them.

    Returns the numbers of pieces and of record ends. Pieces past `room` are only counted.
    """
    _find_records(windows, count, stride, starts, guide, guide_bits, bounds)
    piece = ended = 0
    for window in range(count):
        first, record = stride * word_at(windows, window), word_at(bounds, window)
        set_word(bounds, window, piece)
        position = first
        while position < first + length:
            start, end = word_at(starts, record), word_at(starts, record + 1)
            stop = min(end, first + length)
            if position < stop:
                if piece < room:
                    set_word(records, piece, record)
                    set_word(slices, 2 * piece, position - start)
                    set_word(slices, 2 * piece + 1, stop - start)
                    set_word(record_ends, ended, window * length + stop - first - 1)
                    ended += stop == end
                position, piece = stop, piece + 1
            record += 1
    set_word(bounds, count, piece)
    return piece, ended
