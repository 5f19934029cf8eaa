"""Starting the largest buffer of each record batch on a page of the file.

Each block that has a checksum is then one page and not parts of two, so a scattered read of a cold
file fetches a third less. pyarrow aligns buffers only to 8 bytes, but a note in a batch's metadata
moves them all along, and readers ignore it.
"""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from ragbag.formats.arrow.kernels.checksums import BLOCK_BYTES
from ragbag.formats.arrow.stream import OPTIONS, as_stream

PADDING_KEY = b"ragbag.padding"
SMALLEST_ALIGNED = 2**19
"""The padding then adds less than 1% to the file."""


def aligning_note(batch: Any, position: int) -> dict[bytes, bytes] | None:
    """The metadata for a batch whose message will start at that position in the file."""
    if batch.get_total_buffer_size() < SMALLEST_ALIGNED:
        return None
    sizes = _piece_sizes(batch)
    if max(sizes) < SMALLEST_ALIGNED:
        return None
    start = position + sum(sizes[: sizes.index(max(sizes))])
    return {PADDING_KEY: b" " * (-start % BLOCK_BYTES)}


def _piece_sizes(batch: Any) -> list[int]:
    """The size of each write that pyarrow would make for the batch, with an empty note."""
    sizes: list[int] = []
    stream = as_stream(lambda piece: sizes.append(len(piece)))
    with pa.ipc.new_stream(stream, batch.schema, options=OPTIONS) as writer:
        writer.write_batch(batch[:0])  # the schema goes out with this
        sizes.clear()
        writer.write_batch(batch, custom_metadata={PADDING_KEY: b""})
    return sizes
