"""Where each window lies among the records. It takes nine bytes for each record."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ragbag.dataset.kernels import windows as kernels
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Int64Array

RECORDS_PER_MARK = 8
SPARE_PIECES = 64


class Pieces(NamedTuple):
    """The parts of records that make up some windows, in order."""

    records: Int64Array
    slices: Int64Array
    """The start and stop of each in its record."""

    bounds: Int64Array
    """Each window's first piece, and then the number of pieces."""

    record_ends: Int64Array | None = None
    """In windows across records: where each record's last item stands among all their items."""


class WindowIndex:
    def __init__(self, starts: Int64Array, length: int, stride: int, *, across: bool) -> None:
        """`starts` holds a zero and each record's length, and is changed in place.

        It comes to count items if windows go `across` records, and windows if they do not.
        """
        self.length, self.stride, self.across = length, stride, across
        if not across:
            starts[1:] -= length - stride
            starts //= stride
            np.maximum(starts, 0, out=starts)
        self.starts = np.cumsum(starts, out=starts)
        total, records = int(starts[-1]), len(starts) - 1
        self.count = max(0, (total - length) // stride + 1) if across else total
        self._guide_bits = (RECORDS_PER_MARK * total // max(records, 1)).bit_length()
        marks = np.arange((total >> self._guide_bits) + 2) << self._guide_bits
        self._guide = np.minimum(starts.searchsorted(marks, "right"), records) - 1
        self._pieces_in_window = 1 + length * records / max(total, 1)

    def first_records(self, windows: Int64Array) -> Int64Array:
        """The record in which each window begins."""
        windows, records = np.ascontiguousarray(windows), np.empty(len(windows), np.int64)
        kernels.find_records(*self._search_for(windows), address_of(records))
        return records

    def _search_for(self, windows: Int64Array) -> tuple[int, int, int, int, int, int]:
        """The arguments with which both kernels begin."""
        tables = address_of(self.starts), address_of(self._guide), self._guide_bits
        return address_of(windows), len(windows), self.stride if self.across else 1, *tables

    def first_windows(self, records: Int64Array) -> Int64Array:
        """The first window that begins in each record, or after it."""
        starts = self.starts[records]
        return np.minimum(-(-starts // self.stride), self.count) if self.across else starts

    def pieces(self, windows: Int64Array) -> Pieces:
        count = len(windows)
        if not self.across:
            firsts = self.first_records(windows)
            starts = (windows - self.starts[firsts]) * self.stride
            return Pieces(firsts, np.stack([starts, starts + self.length], 1), np.arange(count + 1))
        bounds = np.empty(count + 1, np.int64)
        room, found = 0, int(2 * count * min(self._pieces_in_window, self.length)) + SPARE_PIECES
        while found > room:
            room = found
            (records, ends), slices = np.empty((2, room), np.int64), np.empty((room, 2), np.int64)
            outputs = map(address_of, (records, slices, bounds, ends))
            found, ended = kernels.cut_pieces(
                *self._search_for(windows), self.length, room, *outputs
            )
        return Pieces(records[:found], slices[:found], bounds, ends[:ended])
