"""Files as read-only byte arrays."""

from __future__ import annotations

import os

import numpy as np

from ragbag.schema.dtypes import Array


def map_file(path: str | os.PathLike[str]) -> Array:
    """Map a file for as long as the array lives. Unlike `mmap`, this holds no descriptor."""
    import pyarrow as pa

    with pa.memory_map(os.fsencode(path)) as mapped:
        return np.frombuffer(mapped.read_buffer(), np.uint8)
