"""Where a stretch of records lies in an Arrow file, so that it can be read into memory early."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ragbag.formats.arrow.columns import ArrowColumn
from ragbag.formats.arrow.contents import DATA, LENGTH, SIZE, Contents
from ragbag.formats.arrow.kernels import levels
from ragbag.formats.arrow.kernels.checksums import BLOCK_BYTES


def extents_of(
    contents: Contents, names: Sequence[str], first: int, stop: int
) -> list[tuple[int, int]]:
    columns = [contents.columns[name] for name in names if name in contents.columns]
    ends = np.cumsum(contents.rows)
    extents: list[tuple[int, int]] = []
    for batch in range(ends.searchsorted(first, "right"), ends.searchsorted(stop) + 1):
        if rows := int(contents.rows[batch]):
            start = int(ends[batch]) - rows
            shares = max(first - start, 0) / rows, min(stop - start, rows) / rows
            for column in columns:
                extents += _column_extents(contents, batch, column, *shares)
    return extents


def _column_extents(
    contents: Contents, batch: int, column: ArrowColumn, low: float, high: float
) -> Iterator[tuple[int, int]]:
    """`low` and `high` are shares of each buffer. Only offsets change them for the next one."""
    for step, node in zip(column.path, column.nodes, strict=True):
        length, place, size = contents.nodes[batch, node, [LENGTH, DATA, SIZE]].tolist()
        if size:
            # A checksum covers a whole block.
            yield place + int(low * size) - BLOCK_BYTES, place + int(high * size) + BLOCK_BYTES
        if step.kind == levels.OFFSETS and size >= (length + 1) * step.width:
            offsets = contents.data[place:][: (length + 1) * step.width].view(f"<i{step.width}")
            total = max(int(offsets[-1]), 1)
            low, high = (int(offsets[round(share * length)]) / total for share in (low, high))
