"""Writing standard Arrow IPC files that carry their own checksums."""

from __future__ import annotations

import collections
import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from ragbag.batch.columns import Batch
from ragbag.batch.flat import conform
from ragbag.formats.arrow import seal
from ragbag.formats.arrow.alignment import aligning_note
from ragbag.formats.arrow.contents import node_table, nodes_of
from ragbag.formats.arrow.interchange.from_arrow import flat_column
from ragbag.formats.arrow.stream import OPTIONS, as_stream
from ragbag.formats.arrow.types import METADATA_KEY, arrow_array, arrow_field
from ragbag.formats.arrow.value_compression import check_compression, codecs_for, pack
from ragbag.formats.rewriting_sink import FilePart, RewritingSink
from ragbag.formats.sink import WriteOptions, plain_metadata
from ragbag.formats.write_thread import WriteThread
from ragbag.kernels.crc import checksum
from ragbag.schema import Schema
from ragbag.schema.dtypes import Array
from ragbag.storage.publish import PendingFile

PADDED_MAGIC_BYTES = 8
SUMS_PLACEHOLDER = b"@" + b"0" * 16


class _ArrowPart(FilePart):
    def __init__(
        self, file: PendingFile, schema: Schema, codecs: dict[str, str], metadata: Any
    ) -> None:
        super().__init__(file, schema)
        self._codecs, self._metadata = codecs, metadata
        fields = [arrow_field(name, field, codecs.get(name)) for name, field in schema.items()]
        self._arrow = pa.schema(fields, {METADATA_KEY: json.dumps(metadata)} if metadata else None)
        self._types = {field.name: field.type for field in fields}
        self._writer = pa.ipc.new_file(
            as_stream(file.write),
            self._arrow,
            options=OPTIONS,
            metadata={seal.SEAL_KEY: seal.format_seal()},
        )
        self._rows: list[int] = []
        self._nodes: list[list[tuple[int, ...]]] = []
        self._sums: list[bytes] = []
        self._unindexed: collections.deque[tuple[int, int]] = collections.deque()
        self._thread = WriteThread()

    def write(self, columns: Batch) -> None:
        self._write_arrays([self._array(name, columns[name]) for name in self.schema])

    def _array(self, name: str, column: Any) -> Any:
        if name in self._codecs:
            column = pack(column, self.schema[name], self._codecs[name])
        return arrow_array(self._types[name], column)

    def _write_arrays(self, arrays: list[Any]) -> None:
        start = max(self.file.size, PADDED_MAGIC_BYTES)
        batch = pa.record_batch(arrays, self._arrow)
        # Where the first batch will start is not known, as the schema goes out with it.
        note = aligning_note(batch, start) if self._rows else None
        self._writer.write_batch(batch, custom_metadata=note)

        self._rows.append(len(arrays[0]))
        self._unindexed.append((start, self.file.size))
        self._index_batches(self.file.map_flushed())

    def _index_batches(self, data: Array) -> None:
        """Index those that lie wholly in `data`."""
        while self._unindexed and self._unindexed[0][1] <= len(data):
            start, stop = self._unindexed.popleft()
            self._thread.submit(stop - start, self._index_batch, data[:stop], start)

    def _index_batch(self, data: Array, start: int) -> None:
        """Note a batch's nodes and sums. pyarrow chose where the buffers go, so it is asked."""
        *_, message = pa.ipc.MessageReader.open_stream(pa.py_buffer(data[start:]))
        self._nodes.append(nodes_of(pa.ipc.read_record_batch(message, self._arrow), data, []))
        self._sums.append(seal.sums_of(data, node_table(self._nodes[-1:])))

    def finish(self) -> None:
        self._index_batches(self.file.map())
        self._thread.finish()
        nodes, sums, start = node_table(self._nodes), b"".join(self._sums), self.file.size
        text = seal.format_manifest(
            self.schema,
            self._codecs,
            self._metadata,
            self._rows,
            nodes,
            sums,
            self.file.map(),
        )
        no_rows = pa.record_batch([pa.nulls(0, field.type) for field in self._arrow], self._arrow)
        notes = {seal.MANIFEST_KEY: text + SUMS_PLACEHOLDER, seal.SUMS_KEY: b"sums:" + sums}
        self._writer.write_batch(no_rows, custom_metadata=notes)
        self._writer.close()

        # Only now is it known where these lie, so their places are patched in.
        tail = self.file.map()[start:].tobytes()
        manifest_start = start + tail.index(text + SUMS_PLACEHOLDER)
        manifest = text + b"@%016x" % (start + tail.index(b"sums:" + sums) + len(b"sums:"))
        self.file.write_at(manifest_start, manifest)
        seal_start = start + tail.rindex(seal.format_seal())
        framing = seal.framing_checksum(self.file.map(), nodes, seal_start)
        self.file.write_at(
            seal_start, seal.format_seal(manifest_start, len(manifest), checksum(manifest), framing)
        )

    def abandon(self) -> None:
        self._thread.abandon()

    def copy_to(self, wider: _ArrowPart) -> None:
        def widened(name: str, array: Any) -> Any:
            if name in self._codecs:  # a compressed value holds its own shape
                return array
            field = self.schema[name]
            return wider._array(name, conform(flat_column(array, field), field, wider.schema[name]))

        reader = pa.ipc.open_file(pa.py_buffer(self.file.map()))
        for batch in map(reader.get_batch, range(len(self._rows))):
            wider._write_arrays([widened(name, batch[name]) for name in wider.schema])


class ArrowSink(RewritingSink[_ArrowPart]):
    def __init__(self, folder: Path, name: str, options: WriteOptions) -> None:
        check_compression(options.compression, name)
        self._metadata = plain_metadata(options.metadata, name)
        super().__init__(folder, name, options)
        self._name, self._compression = name, options.compression

    def new_part(self, file: PendingFile, schema: Schema) -> _ArrowPart:
        codecs = codecs_for(self._compression, schema, self._name)
        return _ArrowPart(file, schema, codecs, self._metadata)
