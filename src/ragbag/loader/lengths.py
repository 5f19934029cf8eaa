"""Reading the length of every record, once, to plan batches by size."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ragbag.cpus import usable_cpus
from ragbag.dataset.mapped import has_lengths
from ragbag.errors import SchemaError, place
from ragbag.loader.sizes import MAX_SIZE
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array
from ragbag.schema.merge import unknown_field
from ragbag.source import Source

CHUNK_RECORDS = 2**16


def read_lengths(source: Source, name: str) -> Array:
    count, field = len(source), source.schema.get(name)
    if field is None:
        raise unknown_field(name, source.schema)
    if not has_lengths(field):
        raise SchemaError(
            f"{place(field=name)}: rb.Budget and rb.Pack need a field with one varying axis, not "
            f"{field}. Declare that axis as None in fields=, or give batch_size a number."
        )
    lengths = np.empty(count, np.uint32)

    def read(start: int) -> None:
        indices = np.arange(start, min(count, start + CHUNK_RECORDS))
        size = len(indices)
        lengths[start : start + size] = np.minimum(source.lengths(name, indices), MAX_SIZE + 1)
        progress.advance(size)

    with (
        Progress("reading lengths", count, "records") as progress,
        ThreadPoolExecutor(usable_cpus()) as pool,
    ):
        list(pool.map(read, range(0, count, CHUNK_RECORDS)))
    return lengths
