"""Giving levels the buffers of each record batch."""

from __future__ import annotations

from typing import Any

from ragbag.formats.arrow.kernels import levels
from ragbag.formats.arrow.kernels.levels import LEVEL_BYTES, level_at
from ragbag.kernels.jit import gil_kernel, inline
from ragbag.kernels.memory import struct, word_at

NO_NODE = -1
ANY_LENGTH = 2**62

# One array of a batch. Places are offsets in the file, and 0 stands for no buffer.
NODE, node_at = struct("length", "validity", "data", "size", "viewed")
NODE_BYTES = NODE.itemsize


@inline
def _length(level: Any, node: Any) -> int:
    """No kernel reads past a level's length, so this is where a lying file is stopped."""
    width = max(level.width, 1)
    held: int = node.size // width
    if level.kind == levels.SHAPES:  # its node counts sizes, and not shapes
        return int(held // max(level.rank, 1))
    if level.kind == levels.BITS:
        held = 8 * node.size
    elif level.kind == levels.OFFSETS:
        held = max(held - 1, 0)
    elif level.kind == levels.REPEAT or level.kind == levels.ABSENT:
        held = ANY_LENGTH // width
    return int(min(held, node.length))


@gil_kernel
def place_levels(
    table: int,
    numbers: int,
    count: int,
    batches: int,
    nodes: int,
    first_blocks: int,
    node_count: int,
    base: int,
    sums: int,
    checked: int,
) -> None:
    """Fill in each batch's `count` levels, of which level `n` reads the node `numbers[n]`."""
    for batch in range(batches):
        for place in range(count):
            level = level_at(table + (batch * count + place) * LEVEL_BYTES)
            level.length = ANY_LENGTH
            if word_at(numbers, place) == NO_NODE:
                continue
            number = batch * node_count + word_at(numbers, place)
            node = node_at(nodes + number * NODE_BYTES)
            level.length, level.data, level.size = _length(level, node), base + node.data, node.size
            level.extra += node.viewed
            if node.validity and level.kind != levels.SHAPES:
                level.validity = base + node.validity
            level.sums, level.checked = sums, checked
            level.first_block = word_at(first_blocks, number)
