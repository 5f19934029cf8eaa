"""What a Parquet file's footer says: its columns, its row groups and its nulls."""

from __future__ import annotations

import contextlib
import itertools
import mmap
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from ragbag.errors import LimitError
from ragbag.formats.arrow.foreign import understood
from ragbag.formats.arrow.plain import plain_schema
from ragbag.kernels.crc import checksum
from ragbag.limits import MAX_DESCRIPTION_BYTES
from ragbag.storage.files import File

MAGIC, ENCRYPTED_MAGIC = b"PAR1", b"PARE"
TRAILER_BYTES = 8  # the footer's size, then the magic again
TAIL_BYTES = 2**16
"""Most footers fit in this, and then one request is enough."""

VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
"""What each value takes at least once it is decoded. The other types take 8."""


class Footer:
    def __init__(self, file: File) -> None:
        data = _read_footer(file)
        self.size, self.digest = len(data), f"{file.size}:footer {checksum(data)}"
        reader = parquet.ParquetFile(pa.BufferReader(data))
        self.metadata, self.schema = reader.metadata, reader.schema_arrow
        _check_chunks(self.metadata, file.size)
        self.columns, self.notes = understood(plain_schema(self.schema).serialize().to_pybytes())
        self.leaves = list(reader.schema)
        self.paths: list[list[str]] = reader.reader.column_paths
        """For each leaf, the names from its top-level column down. Unlike `path`, not joined."""

    def row_groups(self) -> list[Any]:
        return list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))

    def chunks(self, group: Any, names: Collection[str]) -> Iterator[Any]:
        """A row group's column chunks that hold these top-level columns."""
        return (group.column(leaf) for leaf, path in enumerate(self.paths) if path[0] in names)

    def estimates(self) -> tuple[list[list[int]], dict[str, float]]:
        """Each row group's rows and decoded bytes, and each top-level column's share of those.

        Asking about every column of every group would be slow, so the largest speaks for all.
        """
        groups = [[group.num_rows, group.total_byte_size] for group in self.row_groups()]
        if any(rows < 0 or size < 0 for rows, size in groups):
            raise pa.ArrowInvalid("a row group has a negative size")
        sizes = dict.fromkeys(self.schema.names, 0)
        if not groups:
            return [], dict.fromkeys(sizes, 0.0)
        sample = self.metadata.row_group(groups.index(max(groups)))
        for leaf, path in enumerate(self.paths):
            chunk = sample.column(leaf)
            least = chunk.num_values * VALUE_BYTES.get(chunk.physical_type, 8)
            sizes[path[0]] += max(least, chunk.total_uncompressed_size, 0)
        total, sample_rows = sum(sizes.values()) + 1, max(sample.num_rows, 1)
        growth = max(total - sample.total_byte_size, 0)
        decoded = [[rows, size + growth * rows // sample_rows] for rows, size in groups]
        return decoded, {name: round(size / total, 9) for name, size in sizes.items()}

    def null_columns(self, names: Collection[str]) -> Iterator[str]:
        """Those of these top-level columns of scalars that hold only nulls."""
        groups = self.row_groups()
        for leaf, (name, *members) in enumerate(self.paths if groups else ()):
            if members or name not in names or not self.counted_nulls(leaf, groups[:1]):
                continue
            if self.counted_nulls(leaf, groups) == self.metadata.num_rows:
                yield name

    def counted_nulls(self, leaf: int, groups: list[Any]) -> int | None:
        """None if a row group does not say. In a list, empty lists are counted too."""
        total = 0
        for group in groups:
            chunk = group.column(leaf)
            if chunk.physical_type != self.leaves[leaf].physical_type:  # pyarrow would abort
                raise pa.ArrowInvalid("a column chunk is not of its column's type")
            statistics = chunk.statistics
            if statistics is None or not statistics.has_null_count:
                return None
            total += statistics.null_count
        return total


def holding_columns(names: Collection[str], fields: Collection[str] | None) -> list[str]:
    """The top-level columns that hold these fields: `a/b` may be one, or a member of `a`."""
    if fields is None:
        return list(names)
    paths = {p for field in fields for p in itertools.accumulate(field.split("/"), "{}/{}".format)}
    return [name for name in names if name in paths]


def _check_chunks(metadata: Any, size: int) -> None:
    """Raise OSError for a column chunk whose description is damaged or encrypted.

    pyarrow's `RowGroupMetaData.column` aborts the process on one. Planning a read makes the same
    checks, and raises. The read is of a closed source, so it stops there, with ArrowInvalid.
    """
    source = pa.BufferReader(pa.py_buffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)))
    reader = parquet.ParquetFile(source, metadata=metadata, pre_buffer=True)
    source.close()
    with contextlib.suppress(pa.ArrowInvalid):
        next(reader.iter_batches(use_threads=False), None)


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
