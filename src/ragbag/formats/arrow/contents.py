"""What one Arrow file holds, and where: the same description for ragbag's files and others'."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.formats.arrow.columns import ArrowColumn, is_view, offset_width
from ragbag.formats.arrow.kernels.place import NODE
from ragbag.kernels.memory import WORD, address_of
from ragbag.schema.dtypes import Array, Int64Array

NODE_WORDS = NODE.itemsize // WORD
LENGTH, VALIDITY, DATA, SIZE, VIEWED = range(NODE_WORDS)

NO_FILE = np.zeros(0, np.uint8)


@dataclasses.dataclass
class Contents:
    data: Array
    """Places count from its start. It is NO_FILE if the buffers lie anywhere in memory."""

    columns: dict[str, ArrowColumn]
    rows: Int64Array
    """Of each batch."""

    nodes: Int64Array
    """(batches, nodes, NODE_WORDS)."""

    digest: str
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    sums: int = 0
    """Where the block sums lie, in a file that has them."""

    viewed: list[Array] = dataclasses.field(default_factory=list)
    """The tables of buffers that VIEWED gives the addresses of."""

    all_batches: Callable[[], list[Any]] | None = None
    """pyarrow's own view of the batches, if it is not simply that of an IPC file in `data`."""

    def batch(self, number: int) -> Any:
        if self.all_batches:
            return self.all_batches()[number]
        return pa.ipc.open_file(pa.py_buffer(self.data)).get_batch(number)


class NotInPlaceError(Exception):
    """pyarrow had to decode the batch, so its buffers are not the file's."""


def nodes_of(batch: Any, data: Array | None, viewed: list[Array]) -> list[tuple[int, ...]]:
    """A batch's nodes, in the order that `columns_of` counts them."""
    # `walk` is a cycle, so it must not hold `data`, which would stay mapped until a collection.
    base, end = (address_of(NO_FILE), None) if data is None else (address_of(data), len(data))

    def place_of(buffer: Any) -> tuple[int, int]:
        if buffer is None or not buffer.size:
            return 0, 0
        if end is None:
            viewed.append(np.frombuffer(buffer, np.uint8))  # checked mode must know of it
            return address_of(viewed[-1]) - base, buffer.size
        if not 0 < buffer.address - base <= end - buffer.size:
            raise NotInPlaceError
        return buffer.address - base, buffer.size

    def walk(array: Any) -> Iterator[tuple[int, ...]]:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        kind, types, buffers = array.type, pa.types, array.buffers()
        if array.offset or types.is_dictionary(kind):
            raise NotInPlaceError
        validity = place_of(buffers[0])[0] if array.null_count else 0
        if types.is_null(kind):
            validity = len(array)  # never read: it only marks that there are nulls
        is_list = types.is_list(kind) or types.is_large_list(kind)
        has_data = is_list or not (kind.num_fields or types.is_null(kind) or types.is_struct(kind))
        table = 0
        if is_view(kind):
            pairs = [(base + place, size) for place, size in map(place_of, buffers[2:])]
            viewed.append(np.array([len(pairs), *(word for pair in pairs for word in pair)]))
            table = address_of(viewed[-1])
        yield len(array), validity, *place_of(buffers[1] if has_data else None), table
        if offset_width(kind):
            place, size = place_of(buffers[2])
            yield size, 0, place, size, 0
        elif types.is_struct(kind):
            for member in range(kind.num_fields):
                yield from walk(array.field(member))
        elif is_list or types.is_fixed_size_list(kind):
            yield from walk(array.values)

    return [node for array in batch.columns for node in walk(array)]


def node_table(batches: list[list[tuple[int, ...]]]) -> Int64Array:
    return np.array(batches, np.int64).reshape(
        len(batches), len(batches[0]) if batches else 0, NODE_WORDS
    )
