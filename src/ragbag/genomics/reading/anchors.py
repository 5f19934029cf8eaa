"""Where a region's window lies, and the random choices that move or turn it."""

from __future__ import annotations

import numpy as np

from ragbag.arguments import whole_number
from ragbag.errors import UsageError
from ragbag.genomics.inputs.limits import MAX_LENGTH
from ragbag.genomics.inputs.regions import NO_SUMMIT, RegionTable
from ragbag.genomics.kernels.calls import draw_each
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array, Int64Array

ANCHORS = ("start", "center", "end", "tss", "summit")


def window_length(length: int | None, regions: RegionTable | None) -> int:
    """The length that was asked for, or else the one that all regions have."""
    if length is None:
        sizes: list[int] = []
        if regions is not None:
            sizes = np.unique(regions.rows["end"] - regions.rows["start"].astype(int)).tolist()
        if len(sizes) != 1:
            raise UsageError("give length=: only regions of one length can do without it.")
        length = sizes[0]
    return whole_number("length", length, 1, MAX_LENGTH)


def place_windows(table: RegionTable, contigs: Array, anchor: str, length: int) -> Array:
    """A kernel's row for each region, starting from its contig's."""
    regions = table.rows
    rows: Array = contigs[regions["contig"]]
    start, end, is_minus = regions["start"].astype(np.int64), regions["end"], regions["is_minus"]
    if anchor == "start":
        rows["anchor"] = start
    elif anchor == "center":
        rows["anchor"], rows["left"] = (start + end) // 2, length // 2
    elif anchor == "end":
        rows["anchor"], rows["left"] = end, length
    else:  # on either strand, the anchor lands at length // 2 of the output
        rows["anchor"] = np.where(is_minus, end - 1, start) if anchor == "tss" else _summits(table)
        rows["left"] = np.where(is_minus, length - 1 - length // 2, length // 2)
    rows["is_reversed"], rows["length"] = is_minus, length
    return rows


def _summits(table: RegionTable) -> Int64Array:
    if table.summits is None:
        raise UsageError(
            'anchor="summit" needs a narrowPeak file, or a column named "peak" or "summit" whose '
            "every value lies within its region."
        )
    if len(lacking := np.flatnonzero(table.summits == NO_SUMMIT)):
        raise UsageError(
            f'region {lacking[0]} has no summit. Leave it out, or use anchor="center".'
        )
    return table.summits


def random_bits(seed: int, epoch: int, records: Int64Array) -> Int64Array:
    """63 bits for each record that depend on nothing else: not on its batch, rank or thread."""
    key = np.random.SeedSequence(seed, spawn_key=(epoch,)).generate_state(1, np.uint64)
    bits = np.empty(len(records), np.int64)
    draw_each(int(key[0]) >> 1, address_of(records), len(records), address_of(bits))
    return bits
