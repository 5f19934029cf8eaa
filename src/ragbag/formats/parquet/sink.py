"""Writing Parquet files for other tools to read, with a note of each field for ragbag."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from ragbag.batch.columns import Batch, batch_length, column_bytes
from ragbag.batch.flat import conform, copy_flat
from ragbag.errors import LimitError, UsageError, place
from ragbag.formats.arrow.interchange.from_arrow import flat_column
from ragbag.formats.arrow.interchange.to_arrow import (
    public_array,
    public_schema,
    public_type,
    with_small_offsets,
)
from ragbag.formats.arrow.stream import as_stream
from ragbag.formats.rewriting_sink import FilePart, RewritingSink
from ragbag.formats.sink import WriteOptions, plain_metadata
from ragbag.formats.write_thread import WriteThread
from ragbag.limits import MAX_PARQUET_VALUE_BYTES
from ragbag.schema import Schema
from ragbag.storage.publish import PendingFile

CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", "none")
DEFAULT_CODEC = "zstd"


class _ParquetPart(FilePart):
    """Each chunk that it is given becomes a row group."""

    def __init__(self, file: PendingFile, schema: Schema, codec: str, metadata: Any) -> None:
        super().__init__(file, schema)
        types = {name: with_small_offsets(public_type(field)) for name, field in schema.items()}
        self._arrow = public_schema(schema, types, metadata)
        self._writer = parquet.ParquetWriter(
            as_stream(file.write),
            self._arrow,
            compression=codec,
            write_page_checksum=True,
            write_page_index=True,
        )
        self._thread = WriteThread()

    def write(self, columns: Batch) -> None:
        # The columns are only lent, and are encoded while the next ones are made.
        arrays = [
            public_array(self.schema[field.name], copy_flat(columns[field.name])).cast(field.type)
            for field in self._arrow
        ]
        table = pa.Table.from_arrays(arrays, schema=self._arrow)
        size = sum(map(column_bytes, columns.values()))
        self._thread.submit(size, self._writer.write_table, table, len(table))

    def finish(self) -> None:
        self._thread.finish()
        self._writer.close()

    def abandon(self) -> None:
        self._thread.abandon()
        with contextlib.suppress(OSError, pa.ArrowException):  # or it would write when collected
            self._writer.close()
        self._writer.is_open = False

    def copy_to(self, wider: _ParquetPart) -> None:
        file = parquet.ParquetFile(pa.BufferReader(pa.py_buffer(self.file.map())))
        for table in map(file.read_row_group, range(file.num_row_groups)):
            for batch in table.to_batches():
                wider.write(
                    {
                        name: conform(flat_column(batch[name], field), field, wider.schema[name])
                        for name, field in self.schema.items()
                    }
                )


class ParquetSink(RewritingSink[_ParquetPart]):
    def __init__(self, folder: Path, name: str, options: WriteOptions) -> None:
        codec = DEFAULT_CODEC if options.compression is None else options.compression
        if not isinstance(codec, str) or codec not in CODECS:
            raise UsageError(
                f"{place(name)}: Parquet compression is one of {', '.join(map(repr, CODECS))}, for "
                f"all fields, not {codec!r}."
            )
        self._name, self._codec, self._written = name, codec, 0
        self._metadata = plain_metadata(options.metadata, name)
        super().__init__(folder, name, options)

    def new_part(self, file: PendingFile, schema: Schema) -> _ParquetPart:
        return _ParquetPart(file, schema, self._codec, self._metadata)

    def write(self, columns: Batch, schema: Schema) -> None:
        count = batch_length(columns)
        for name, column in columns.items():
            # Only the last record of a chunk can be large.
            if column_bytes(column[-1:]) > MAX_PARQUET_VALUE_BYTES:
                raise LimitError(
                    f"{place(self._name, self._written + count - 1, name)}: it is past the limit "
                    f"of {MAX_PARQUET_VALUE_BYTES} bytes for a value in Parquet. Write .arrow, "
                    "which has no such limit."
                )
        super().write(columns, schema)
        self._written += count
