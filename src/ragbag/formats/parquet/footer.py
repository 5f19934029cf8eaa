"""What a Parquet file's footer says: its columns, its row groups and its nulls."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import threading
from collections.abc import Collection

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from ragbag.errors import LimitError
from ragbag.formats.arrow import pandas_index
from ragbag.formats.arrow.foreign import reading_schema, understood
from ragbag.formats.arrow.plain import plain_schema
from ragbag.formats.parquet import kernels
from ragbag.kernels.crc import checksum
from ragbag.kernels.memory import address_of
from ragbag.kernels.status import OK
from ragbag.limits import MAX_DESCRIPTION_BYTES
from ragbag.schema.dtypes import Array
from ragbag.storage.files import File

MAGIC, ENCRYPTED_MAGIC = b"PAR1", b"PARE"
TRAILER_BYTES = 8  # the footer's size, then the magic again
TAIL_BYTES = 2**16
"""Most footers fit in this, and then one request is enough."""

KEPT_BYTES = 32 * 2**20

VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
"""What each value takes at least once it is decoded. The other types take 8."""

# The numbers that parquet.thrift gives to the fields that lead to each value.
CHUNK_PATH = (4, 1)  # row_groups, then columns
CHUNK_MEMBERS = {
    "num_values": (3, 5),
    "total_uncompressed_size": (3, 6),
    "total_compressed_size": (3, 7),
    "data_page_offset": (3, 9),
    "dictionary_page_offset": (3, 11),
    "null_count": (3, 12, 3),
}
ABSENT = -1


class Footer:
    """A leaf is a column that holds values, and so no other columns. Leaves go by their numbers."""

    def __init__(self, file: File) -> None:
        data = _read_footer(file)
        self.size, self.digest = len(data), f"{file.size}:footer {checksum(data)}"
        with reading_schema():
            reader = parquet.ParquetFile(pa.BufferReader(data))
            self.metadata, self.schema = reader.metadata, reader.schema_arrow
        self.leaves = list(reader.schema)
        self.paths: list[list[str]] = reader.reader.column_paths
        """For each leaf, the names from its top-level column down."""

        self.chunks = _chunks_in(data, self.metadata.num_row_groups, len(self.leaves))
        """For each row group and leaf, the CHUNK_MEMBERS, which may be ABSENT."""

        groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
        self.rows: list[int] = [group.num_rows for group in groups]
        self.sizes: list[int] = [group.total_byte_size for group in groups]
        if min(self.rows + self.sizes, default=0) < 0:
            raise pa.ArrowInvalid("a row group has a negative size")
        plain = plain_schema(self.schema)
        self.has_dictionaries = plain != self.schema
        self.columns, self.notes = understood(plain.serialize().to_pybytes())
        self.index = pandas_index.range_index_of(self.schema, sum(self.rows))
        if self.index:
            self.columns = self.columns | {self.index.name: pandas_index.COLUMN}

    def leaves_of(self, names: Collection[str]) -> list[int]:
        """The leaves within these top-level columns."""
        wanted = set(names)
        return [leaf for leaf, path in enumerate(self.paths) if path[0] in wanted]

    def estimates(self) -> tuple[list[list[int]], dict[str, float]]:
        """Each row group's rows and decoded bytes, and each top-level column's share of those.

        The largest row group stands for all in how its columns compare, and in how much they grow.
        """
        groups = list(zip(self.rows, self.sizes, strict=True))
        sizes = dict.fromkeys(self.schema.names, 0)
        if not groups:
            return [], dict.fromkeys(sizes, 0.0)
        sample_rows, sample_size = largest = max(groups)
        chunks = self.chunks[groups.index(largest)][["num_values", "total_uncompressed_size"]]
        for path, leaf, (count, size) in zip(self.paths, self.leaves, chunks.tolist(), strict=True):
            sizes[path[0]] += max(count * VALUE_BYTES.get(leaf.physical_type, 8), size, 0)
        total = sum(sizes.values()) + 1
        growth = max(total - sample_size, 0)
        decoded = [[rows, size + growth * rows // max(sample_rows, 1)] for rows, size in groups]
        return decoded, {name: round(size / total, 9) for name, size in sizes.items()}

    @functools.cached_property
    def null_counts(self) -> list[int | None]:
        """Of each leaf, or None if a row group does not say. Empty lists are counted too."""
        counts = self.chunks["null_count"]
        totals = np.where((counts < 0).any(axis=0), ABSENT, counts.sum(axis=0))
        return [None if total < 0 else total for total in totals.tolist()]


class RecentFooters:
    """The footers that were last used. Of the threads that want one, only the first reads it."""

    def __init__(self) -> None:
        self._kept: collections.OrderedDict[str, Footer] = collections.OrderedDict()
        self._locks: dict[tuple[int, str], threading.Lock] = {}
        self._bytes = 0

    def _lock(self, name: str) -> threading.Lock:
        """A forked process has locks of its own, as the thread that held one is not in it."""
        return self._locks.setdefault((os.getpid(), name), threading.Lock())

    def of(self, file: File) -> Footer:
        with self._lock(file.key):
            footer = self._kept.get(file.key) or Footer(file)
            with self._lock("kept"):
                self._bytes += 0 if file.key in self._kept else footer.size
                self._kept[file.key] = footer
                self._kept.move_to_end(file.key)
                while self._bytes > max(KEPT_BYTES, footer.size):
                    self._bytes -= self._kept.popitem(last=False)[1].size
        return footer


def holding_columns(names: Collection[str], fields: Collection[str] | None) -> list[str]:
    """The top-level columns that hold these fields: `a/b` may be one, or a member of `a`."""
    if fields is None:
        return list(names)
    paths = {p for field in fields for p in itertools.accumulate(field.split("/"), "{}/{}".format)}
    return [name for name in names if name in paths]


def _chunks_in(footer: bytes, groups: int, leaves: int) -> Array:
    def packed(*numbers: int) -> int:
        return int.from_bytes(bytes(numbers), "big")

    if groups * leaves <= len(footer):  # each chunk takes a byte at least
        data, stack = np.frombuffer(footer, np.uint8), np.empty(kernels.MAX_DEPTH, kernels.LEVEL)
        paths = np.array([packed(*CHUNK_PATH, *path) for path in CHUNK_MEMBERS.values()])
        chunks = np.full((groups, leaves), ABSENT, [(name, np.int64) for name in CHUNK_MEMBERS])
        wanted = packed(*CHUNK_PATH), address_of(paths), len(paths)
        table = address_of(chunks), chunks.size
        status = kernels.read_table(address_of(data), len(data), *wanted, *table, address_of(stack))
        if status == OK:
            return chunks
    raise pa.ArrowInvalid("its footer does not describe each column of each row group")


def _read_footer(file: File) -> bytes:
    tail = file.read(max(0, file.size - TAIL_BYTES), TAIL_BYTES)
    if tail.endswith(ENCRYPTED_MAGIC):
        raise pa.ArrowNotImplementedError("it is encrypted")
    size = int.from_bytes(tail[-TRAILER_BYTES : -len(MAGIC)], "little") + TRAILER_BYTES
    if not tail.endswith(MAGIC) or size + len(MAGIC) > file.size:
        raise pa.ArrowInvalid("it does not end with a footer")
    if size > MAX_DESCRIPTION_BYTES:
        raise LimitError(f"its footer is past the limit of {MAX_DESCRIPTION_BYTES} bytes.")
    return tail[-size:] if size <= len(tail) else file.read(file.size - size, size)


def recognises(head: bytes) -> bool:
    return head.startswith((MAGIC, ENCRYPTED_MAGIC))
