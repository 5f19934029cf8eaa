"""Reads a BigWig file's intervals as arrays.

The libraries for BigWig give either a Python object for each interval or a value for each base,
and both take several times as long as inflating the file does.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from isal import isal_zlib

from ragbag.batch.ragged import offsets_of
from ragbag.errors import CorruptFileError, Error, place
from ragbag.genomics.inputs.arguments import INFLATE_ERROR
from ragbag.genomics.inputs.ranges import overlaps
from ragbag.schema.dtypes import Array, Int64Array

INTERVAL = np.dtype([("start", "<u4"), ("end", "<u4"), ("value", "<f4")])
BLOCK = np.dtype([(name, np.int64) for name in ("start", "end", "offset", "size")])

MAGIC = 0x888FFC26
CONTIG_TREE_HEADER_BYTES, BLOCK_TREE_HEADER_BYTES, NODE_HEADER_BYTES = 32, 48, 4
SECTION_HEADER_BYTES = 24
BED_GRAPH, VARIABLE_STEP, FIXED_STEP = 1, 2, 3
MAX_BLOCK_BYTES = 2**26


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
        """The wanted items of a tree, in order. A branch's last member is its child's offset."""
        waiting, seen = [root], set()
        while waiting:
            if (offset := waiting.pop()) in seen:
                raise ValueError("its index runs in a circle")
            seen.add(offset)
            is_leaf, count = self._unpack("BxH", offset)
            dtype = np.dtype(leaf if is_leaf else branch).newbyteorder(self._order)
            items = np.frombuffer(
                self._read(offset + NODE_HEADER_BYTES, count * dtype.itemsize), dtype
            )
            items = items[wanted(items)]
            if is_leaf:
                yield items
            else:
                waiting += items[(dtype.names or ())[-1]][::-1].tolist()

    def contigs(self) -> dict[str, tuple[int, int]]:
        """Each contig's number in the file, and its length."""
        (width,) = self._unpack("8xI", self._contigs_at)
        root = self._contigs_at + CONTIG_TREE_HEADER_BYTES
        nodes = self._leaves(root, f"S{width},u8", f"S{width},u4,u4", lambda items: slice(None))
        items = (item for node in nodes for item in node.tolist())
        return {name.decode(errors="replace"): (number, size) for name, number, size in items}

    def blocks(self, contig: int, ranges: Int64Array) -> Array:
        """A BLOCK for each stored block that touches some merged ranges of a contig."""

        def span(items: Array) -> tuple[Int64Array, Int64Array]:
            """From the start of this contig, as an item may begin or end on another."""
            first, start, last, end = (items[f"f{n}"].astype(np.int64) for n in range(4))
            return (first - contig << 32) + start, (last - contig << 32) + end

        root, found = self._blocks_at + BLOCK_TREE_HEADER_BYTES, [np.zeros((0, 4), np.int64)]
        branch, leaf = "u4,u4,u4,u4,u8", "u4,u4,u4,u4,u8,u8"
        for items in self._leaves(root, branch, leaf, lambda items: overlaps(ranges, *span(items))):
            found.append(
                np.stack(
                    [*span(items), items["f4"], items["f5"]], 1, dtype=np.int64, casting="unsafe"
                )
            )
        return np.concatenate(found).view(BLOCK)[:, 0]

    def intervals(self, contig: int, blocks: Array) -> Array:
        """An INTERVAL for each of the contig's in these blocks. They rise, and none overlap."""
        # Neighbouring blocks are read at once, as each system call hands over the GIL.
        sections = []
        is_apart = blocks["offset"][1:] != (blocks["offset"] + blocks["size"])[:-1]
        for run in np.split(blocks, np.flatnonzero(is_apart) + 1) if len(blocks) else ():
            data = memoryview(self._read(int(run["offset"][0]), int(run["size"].sum())))
            bounds = itertools.pairwise(offsets_of(run["size"]).tolist())
            sections += [self._section(contig, data[start:stop]) for start, stop in bounds]
        intervals = np.frombuffer(b"".join(sections), INTERVAL.newbyteorder(self._order))
        intervals = intervals.astype(INTERVAL, copy=False)
        starts, ends = intervals["start"], intervals["end"]
        if (starts > ends).any() or (starts[1:] < ends[:-1]).any():
            raise ValueError("its intervals overlap, or are out of order")
        return intervals

    def _section(self, contig: int, data: bytes | memoryview) -> bytes | memoryview:
        if self._inflated_bytes:
            inflater = isal_zlib.decompressobj()
            data = inflater.decompress(data, MAX_BLOCK_BYTES)
            if not inflater.eof:
                raise ValueError("a block is cut short")
        own, start, _, step, span, kind, count = struct.unpack_from(self._order + "5IBxH", data)
        size = count * {BED_GRAPH: 12, VARIABLE_STEP: 8, FIXED_STEP: 4}[kind] * (own == contig)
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
        except (
            ValueError,
            TypeError,
            KeyError,
            OverflowError,
            struct.error,
            INFLATE_ERROR,
        ) as error:
            raise CorruptFileError(f"{place(path)}: cannot read it as BigWig ({error}).") from error
