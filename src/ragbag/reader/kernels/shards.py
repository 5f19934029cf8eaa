"""Finding the file that holds a record."""

from __future__ import annotations

from ragbag.kernels.jit import inline
from ragbag.kernels.memory import WORD, last_not_above, load_i64, word_at

# A shard table is: the number of shards, the first record of each, the number of records, and the
# address of each shard's descriptor. What a descriptor holds is up to the format.


@inline
def find_shard(shards: int, index: int) -> tuple[int, int]:
    """The descriptor of the shard that holds record `index`, and the record's number in it."""
    count, starts = load_i64(shards), shards + WORD
    shard = last_not_above(starts, count, index)
    return word_at(starts, count + 1 + shard), index - word_at(starts, shard)


@inline
def row_for(rows: int, position: int) -> int:
    """The batch row of a request's `position`. With no `rows`, they are the same."""
    return word_at(rows, position) if rows else position
