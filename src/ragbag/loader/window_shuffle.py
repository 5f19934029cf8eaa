"""An order that keeps reads together: blocks are shuffled, then the records of a few at a time."""

from __future__ import annotations

import itertools

import numpy as np

from ragbag.batch.ragged import offsets_of, row_holding, runs
from ragbag.loader.order import Order, Shuffled, Stretches, key_of, shuffle
from ragbag.memory import usable_memory
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Placement, Source

BLOCK_BYTES = 4 * 2**20
"""Of a local file: enough for a disk to read at its sequential rate."""
FEWEST_BLOCKS, MOST_BLOCKS = 2**9, 2**20
SAMPLE_BYTES = 256 * 2**10

WINDOW_BYTES = 256 * 2**20
FIRST_WINDOW_BYTES = 12 * 2**20
"""For row groups of Parquet, so that the first batch waits for only a few of them."""
LOCAL_WINDOW_BYTES, FEWEST_LOCAL_WINDOWS = 2**30, 8
FEWEST_BLOCKS_IN_WINDOW = 64
SHARE_OF_CAPACITY = 4
"""Three windows can be held at once: one being finished, one in use and one being fetched."""
SHARE_OF_MEMORY = 2
"""Half of the memory is left for the program itself."""
ASSUMED_RECORD_BYTES = 1024


def placement_of(source: Source) -> Placement:
    """A source that lies in no files counts as one local file."""
    if placement := source.facts.placement():
        return placement
    count = len(source)
    return Placement(np.array([0, count]), np.array([count * ASSUMED_RECORD_BYTES]), None)


def capacity_for(placement: Placement) -> int:
    """The bytes of cache or, for local files, of memory that windows may fill."""
    return usable_memory() // SHARE_OF_MEMORY if placement.room is None else placement.room


def overflows(placement: Placement) -> bool:
    """Whether the files pass through the cache, and do not all fit in it."""
    return placement.room is not None and int(placement.sizes.sum()) > placement.room


def block_bytes(placement: Placement) -> int:
    total = int(placement.sizes.sum())
    if placement.room is not None:  # a file that passes through the cache comes whole
        return max(1, total // max(1, len(placement.sizes)))
    return max(1, min(BLOCK_BYTES, total // FEWEST_BLOCKS), total // MOST_BLOCKS)


def window_bytes(placement: Placement, capacity: int) -> int:
    """The size of a window, given the bytes of cache or memory that one partition may fill."""
    wanted = max(WINDOW_BYTES, FEWEST_BLOCKS_IN_WINDOW * block_bytes(placement))
    if placement.room is None:  # more blocks mix better, and memory is quick to fill
        share = int(placement.sizes.sum()) // FEWEST_LOCAL_WINDOWS
        wanted = max(wanted, min(LOCAL_WINDOW_BYTES, share))
    # Rounded, so that machines whose memory differs a little choose alike.
    allowed = 1 << (max(1, capacity // SHARE_OF_CAPACITY).bit_length() - 1)
    return min(wanted, allowed)


class WindowShuffled(Shuffled):
    """No window crosses a bound between partitions, so each partition reads only its own blocks."""

    def __init__(
        self, placement: Placement, window: int, partition_bounds: Int64Array, key: int | None
    ) -> None:
        starts, stops, sizes = _blocks(placement)
        blocks_key = None if key is None else key_of(key, "blocks")
        chosen = shuffle(np.arange(len(starts)), np.array([0, len(starts)]), blocks_key)
        self._blocks = Stretches(Order(int(placement.starts[-1])), starts[chosen], stops[chosen])

        # A piece is a block, or the part of one that lies in one partition.
        self._pieces = np.union1d(self._blocks.bounds, partition_bounds)
        block = np.searchsorted(self._blocks.bounds, self._pieces[:-1], "right") - 1
        self._piece_bytes = sizes[chosen][block]
        self._is_whole_files, self._samples = placement.room is not None, placement.samples
        partitions = np.searchsorted(self._pieces, partition_bounds)
        first = FIRST_WINDOW_BYTES if placement.starts_small and key is not None else window
        self._cuts = _cut(offsets_of(self._piece_bytes), partitions.tolist(), first, window)
        self._partition_stops = set(np.searchsorted(self._cuts, partitions).tolist())
        super().__init__(self._blocks.count, key, self._pieces[self._cuts])

        first_records = self._blocks.records(self._pieces[:-1].copy())
        self._by_record = np.argsort(first_records)
        self._first_records = first_records[self._by_record]

    def records(self, positions: Int64Array) -> Int64Array:
        return self._blocks.records(super().records(positions))

    def window_of(self, record: int) -> int:
        piece = self._by_record[row_holding(self._first_records, record)]
        return row_holding(self._cuts, piece)

    def size(self, window: int) -> int:
        return int(self.pools[window + 1] - self.pools[window])

    def has_next(self, window: int) -> bool:
        """Whether the partition goes on after this window."""
        return window + 1 not in self._partition_stops

    def sample(self, window: int) -> Int64Array:
        """Sorted records, near enough to each other to show which bytes the window reads."""
        first, stop = self._cuts[window : window + 2]
        starts, counts = self._pieces[first:stop], np.diff(self._pieces[first : stop + 1])
        if self._is_whole_files:
            # The gaps are uneven, or every sample of a mix could fall on the same part.
            spread = (np.arange(self._samples) * np.sqrt(2) % 1)[:, None]
            inside = (starts + (spread * counts).astype(np.int64)).ravel()
            return np.unique(self._blocks.records(inside))
        gaps = np.clip(self._piece_bytes[first:stop] // SAMPLE_BYTES, 1, counts)
        piece = np.repeat(np.arange(len(gaps)), gaps + 1)
        inside = runs(np.zeros_like(gaps), gaps + 1) * (counts - 1)[piece] // gaps[piece]
        return np.unique(self._blocks.records(starts[piece] + inside))


def _blocks(placement: Placement) -> tuple[Int64Array, Int64Array, Int64Array]:
    """The first record, the stop and the bytes of each block. Empty files have none."""
    counts = np.diff(placement.starts)
    most = 1 if placement.room is not None else -(-placement.sizes // block_bytes(placement))
    parts = np.minimum(np.maximum(most, 1), counts)
    file = np.repeat(np.arange(len(parts)), parts)
    each, extra = np.divmod(counts[file], parts[file])
    records = each + (runs(np.zeros_like(parts), parts) < extra)
    bounds = offsets_of(records)
    sizes = np.ceil(placement.sizes[file] * (records / counts[file])).astype(np.int64)
    return bounds[:-1], bounds[1:], np.maximum(sizes, 1)


def _cut(running_bytes: Int64Array, partitions: list[int], first: int, window: int) -> Int64Array:
    """Bounds between pieces that give each partition windows of like size, none above `window`.

    If `first` is less, windows begin at that size and double.
    """
    cuts = [0]
    for _, stop in itertools.pairwise(partitions):
        size = min(first, window)
        while cuts[-1] < stop:
            done = int(running_bytes[cuts[-1]])
            left = int(running_bytes[stop]) - done
            even = running_bytes.searchsorted(done + left // -(-left // size))
            most = running_bytes.searchsorted(done + min(size, left), "right") - 1
            cuts.append(max(cuts[-1] + 1, int(min(even, most))))
            size = min(2 * max(size, int(running_bytes[cuts[-1]]) - done), window)
    return np.array(cuts)
