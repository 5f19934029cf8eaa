"""Reads a BigWig file's intervals as arrays.

The libraries for BigWig give either a Python object for each interval or a value for each base,
and both take several times as long as inflating the file does.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from isal import isal_zlib

from ragbag.errors import CorruptFileError, Error, place
from ragbag.genomics.inputs.arguments import INFLATE_ERROR
from ragbag.genomics.inputs.limits import CONTIG_SHIFT, MAX_POSITION
from ragbag.genomics.inputs.ranges import overlaps
from ragbag.schema.dtypes import Array, DType, Int64Array

INTERVAL = np.dtype([("start", "<u4"), ("end", "<u4"), ("value", "<f4")])
BLOCK = np.dtype([(name, np.int64) for name in ("start", "end", "offset", "size")])
"""A run of intervals that is compressed as one: its positions, and its bytes in the file."""

MAGIC = 0x888FFC26
CONTIG_TREE_HEADER_BYTES, BLOCK_TREE_HEADER_BYTES, NODE_HEADER_BYTES = 32, 48, 4
SECTION_HEADER_BYTES = 24
BED_GRAPH, VARIABLE_STEP, FIXED_STEP = 1, 2, 3
ITEM_BYTES = {BED_GRAPH: 12, VARIABLE_STEP: 8, FIXED_STEP: 4}
MAX_BLOCK_BYTES = 2**26

_DAMAGE = (ValueError, TypeError, KeyError, OverflowError, struct.error, INFLATE_ERROR)

# An item of the blocks' tree gives the contig and the position of its start and of its end. A
# branch then gives its child's offset, and a leaf its block's offset and size.
_BLOCK_BRANCH, _BLOCK_LEAF = "(2,2)u4,u8", "(2,2)u4,u8,u8"


@functools.lru_cache(maxsize=64)
def _item_dtype(layout: str, order: Literal["<", ">"]) -> DType:
    """Kept, since NumPy takes longer to parse a layout than we take to search a node."""
    return np.dtype(layout).newbyteorder(order)


class BigWig:
    """An open file. Any thread may use it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size
        start = self._read(0, 4)
        if MAGIC not in (int.from_bytes(start, "little"), int.from_bytes(start, "big")):
            raise ValueError("it does not begin as one does")
        is_little = int.from_bytes(start, "little") == MAGIC
        self._order: Literal["<", ">"] = "<" if is_little else ">"
        self._contigs_at, _, self._blocks_at, self._inflated_bytes = self._unpack("8x3Q20xI", 0)

    def _read(self, offset: int, size: int) -> bytes:
        if min(offset, size) < 0 or offset + size > self._size:
            raise ValueError("it is cut short")
        return os.pread(self._descriptor, size, offset)

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        layout = self._order + layout
        return struct.unpack(layout, self._read(offset, struct.calcsize(layout)))

    def _leaves(
        self, root: int, branch: str, leaf: str, wanted: Callable[[Array], Array | slice]
    ) -> Iterator[Array]:
        """The wanted items of a tree, in order. A branch's second member is its child's offset."""
        waiting, seen = [root], set()
        while waiting:
            if (offset := waiting.pop()) in seen:
                raise ValueError("its index runs in a circle")
            seen.add(offset)
            is_leaf, count = self._unpack("BxH", offset)
            dtype = _item_dtype(leaf if is_leaf else branch, self._order)
            data = self._read(offset + NODE_HEADER_BYTES, count * dtype.itemsize)
            items = np.frombuffer(data, dtype)
            items = items[wanted(items)]
            if is_leaf:
                yield items
            else:
                waiting += items["f1"][::-1].tolist()

    def contigs(self) -> dict[str, tuple[int, int]]:
        """Each contig's number in the file, and its length."""
        (width,) = self._unpack("8xI", self._contigs_at)
        root = self._contigs_at + CONTIG_TREE_HEADER_BYTES
        nodes = self._leaves(root, f"S{width},u8", f"S{width},u4,u4", lambda items: slice(None))
        items = (item for node in nodes for item in node.tolist())
        return {name.decode(errors="replace"): (number, size) for name, number, size in items}

    def blocks(self, contig: int, ranges: Int64Array) -> Array:
        """A BLOCK for each stored block that touches some merged ranges of a contig."""

        keys = ranges + (contig << CONTIG_SHIFT)

        def is_wanted(items: Array) -> Array:
            contigs, positions = items["f0"].astype(np.int64).T
            starts, ends = (contigs << CONTIG_SHIFT) + positions
            found: Array = overlaps(keys, starts, ends)
            return found

        root = self._blocks_at + BLOCK_TREE_HEADER_BYTES
        found = []
        for items in self._leaves(root, _BLOCK_BRANCH, _BLOCK_LEAF, is_wanted):
            places = zip(
                items["f0"].tolist(), items["f1"].tolist(), items["f2"].tolist(), strict=True
            )
            for ((first, start), (last, end)), offset, size in places:
                # A block may begin or end on another contig.
                start = start if first == contig else 0
                end = end if last == contig else MAX_POSITION
                found.append((start, end, offset, size))
        return np.array(found, BLOCK)

    def intervals(self, contig: int, blocks: Array) -> Array:
        """An INTERVAL for each of the contig's in these blocks. They rise, and none overlap."""
        sections = [self._section(contig, data) for data in self._read_blocks(blocks)]
        intervals = np.frombuffer(b"".join(sections), INTERVAL.newbyteorder(self._order))
        intervals = intervals.astype(INTERVAL, copy=False)
        starts, ends = intervals["start"], intervals["end"]
        if (starts > ends).any() or (starts[1:] < ends[:-1]).any():
            raise ValueError("its intervals overlap, or are out of order")
        return intervals

    def _read_blocks(self, blocks: Array) -> Iterator[memoryview]:
        """Neighbouring blocks are read at once, as each system call hands over the GIL."""
        runs: list[list[int]] = []  # the offsets at which each run's blocks begin, and its end
        for _, _, offset, size in blocks.tolist():
            if not runs or runs[-1][-1] != offset:
                runs.append([offset])
            runs[-1].append(offset + size)
        for run in runs:
            data = memoryview(self._read(run[0], run[-1] - run[0]))
            for start, stop in itertools.pairwise(run):
                yield data[start - run[0] : stop - run[0]]

    def _section(self, contig: int, data: bytes | memoryview) -> bytes | memoryview:
        if self._inflated_bytes:
            inflater = isal_zlib.decompressobj()
            data = inflater.decompress(data, MAX_BLOCK_BYTES)
            if not inflater.eof:
                raise ValueError("a block is cut short")
        own, start, _, step, span, kind, count = struct.unpack_from(self._order + "5IBxH", data)
        size = count * ITEM_BYTES[kind] * (own == contig)
        items = memoryview(data)[SECTION_HEADER_BYTES : SECTION_HEADER_BYTES + size]
        if len(items) < size:
            raise ValueError("a block is cut short")
        if kind == BED_GRAPH or not size:
            return items
        words = np.frombuffer(items, self._order + "u4").reshape(count, -1)
        starts = words[:, 0] if kind == VARIABLE_STEP else start + step * np.arange(count)
        return np.stack([starts, starts + span, words[:, -1]], 1).astype(words.dtype).tobytes()


@contextlib.contextmanager
def open_bigwig(path: Path) -> Iterator[BigWig]:
    """Whatever goes wrong in making sense of the file is reported as damage to it."""
    with path.open("rb", buffering=0) as file:
        try:
            yield BigWig(file.fileno())
        except Error:
            raise
        except _DAMAGE as error:
            raise CorruptFileError(f"{place(path)}: cannot read it as BigWig ({error}).") from error
