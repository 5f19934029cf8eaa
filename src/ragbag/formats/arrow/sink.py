"""Writing standard Arrow IPC files that carry their own checksums."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.columns import Batch
from ragbag.batch.flat import conform
from ragbag.formats.arrow import seal
from ragbag.formats.arrow.contents import node_table, nodes_of
from ragbag.formats.arrow.packing import check_compression, codecs_for, pack
from ragbag.formats.arrow.source import ArrowSource
from ragbag.formats.arrow.stream import OPTIONS, as_stream
from ragbag.formats.arrow.types import arrow_array, arrow_field
from ragbag.formats.file_set import ReadOptions
from ragbag.formats.relay import Relay
from ragbag.formats.sink import Sink, WriteOptions, plain_metadata
from ragbag.kernels.crc import checksum
from ragbag.schema import Field, List, Schema, Tensor
from ragbag.schema.dtypes import Array
from ragbag.schema.fields import UNTYPED
from ragbag.source import Request
from ragbag.storage.files import local_file
from ragbag.storage.mapping import map_file
from ragbag.storage.publish import PendingFile

METADATA_KEY = b"ragbag.metadata"
PADDED_MAGIC_BYTES = 8
JOIN_AT_ONCE_BYTES = 256 * 2**20
SUMS_PLACEHOLDER = b"@" + b"0" * 16


class _Part:
    """A file of one schema, written batch by batch."""

    def __init__(
        self, file: PendingFile, schema: Schema, codecs: dict[str, str], metadata: Any
    ) -> None:
        self.file, self.schema, self._codecs, self._metadata = file, dict(schema), codecs, metadata
        fields = [arrow_field(name, field, codecs.get(name)) for name, field in schema.items()]
        self._arrow = pa.schema(fields, {METADATA_KEY: json.dumps(metadata)} if metadata else None)
        self._writer = pa.ipc.new_file(
            as_stream(file),
            self._arrow,
            options=OPTIONS,
            metadata={seal.SEAL_KEY: seal.format_seal()},
        )
        self.rows: list[int] = []
        self._nodes: list[list[tuple[int, ...]]] = []
        self._sums: list[bytes] = []
        self._relay = Relay()

    def write(self, columns: Batch) -> None:
        arrays = []
        for arrow, (name, field) in zip(self._arrow, self.schema.items(), strict=True):
            column = columns[name]
            if name in self._codecs:
                column = pack(column, field, self._codecs[name])
            arrays.append(arrow_array(arrow.type, column))
        start = max(self.file.size, PADDED_MAGIC_BYTES)
        self._writer.write_batch(pa.record_batch(arrays, self._arrow))

        self.rows.append(len(arrays[0]))
        self._relay.submit(self.file.size - start, self._survey, map_file(self.file.path), start)

    def _survey(self, data: Array, start: int) -> None:
        """Note a batch's nodes and sums. pyarrow chose where the buffers go, so it is asked."""
        *_, message = pa.ipc.MessageReader.open_stream(pa.py_buffer(data[start:]))
        self._nodes.append(nodes_of(pa.ipc.read_record_batch(message, self._arrow), data, []))
        self._sums.append(seal.sums_of(data, node_table(self._nodes[-1:])))

    def finish(self) -> PendingFile:
        self._relay.finish()
        nodes, sums, start = node_table(self._nodes), b"".join(self._sums), self.file.size
        text = seal.format_manifest(
            self.schema, self._codecs, self._metadata, self.rows, nodes, sums
        )
        no_rows = pa.record_batch([pa.nulls(0, field.type) for field in self._arrow], self._arrow)
        notes = {seal.MANIFEST_KEY: text + SUMS_PLACEHOLDER, seal.SUMS_KEY: b"sums:" + sums}
        self._writer.write_batch(no_rows, custom_metadata=notes)
        self._writer.close()

        # Only now is it known where these lie, so their places are patched in.
        tail = map_file(self.file.path)[start:].tobytes()
        manifest_start = start + tail.index(text + SUMS_PLACEHOLDER)
        manifest = text + b"@%016x" % (start + tail.index(b"sums:" + sums) + len(b"sums:"))
        self.file.write_at(manifest_start, manifest)
        seal_start = start + tail.rindex(seal.format_seal())
        framing = seal.framing_checksum(map_file(self.file.path), nodes, seal_start)
        self.file.write_at(
            seal_start, seal.format_seal(manifest_start, len(manifest), checksum(manifest), framing)
        )
        return self.file


class ArrowSink(Sink):
    def __init__(self, folder: Path, name: str, options: WriteOptions) -> None:
        check_compression(options.compression, name)
        self._metadata = plain_metadata(options.metadata, name)
        super().__init__(folder, name, options)
        self._name, self._compression = name, options.compression
        self._parts: list[_Part] = []

    def write(self, columns: Batch, schema: Schema) -> None:
        # A file's schema cannot change, so when an axis widens a new part begins. Early on, the old
        # parts are copied into it at once; later, all are joined at the end, in one more pass.
        if not self._parts or self._parts[-1].schema != schema:
            self._begin(schema, join=sum(p.file.size for p in self._parts) < JOIN_AT_ONCE_BYTES)
        self._parts[-1].write(columns)

    def _begin(self, schema: Schema, *, join: bool) -> None:
        if self._parts:
            self._parts[-1].finish()
            self.start_file()
        codecs = codecs_for(self._compression, schema, self._name)
        self._parts.append(_Part(self.file, schema, codecs, self._metadata))
        while join and len(self._parts) > 1:
            _copy(self._parts[0], self._parts[-1])
            self._parts.pop(0).file.discard()

    def finish(self, schema: Schema) -> PendingFile:
        if len(self._parts) != 1 or self._parts[0].schema != schema:
            self._begin(schema, join=True)
        return self._parts[0].finish()

    def abort(self) -> None:
        self.file.discard()
        for part in self._parts:
            part.file.discard()


def _copy(part: _Part, whole: _Part) -> None:
    flat = {name: _flat_field(field) for name, field in part.schema.items()}
    source = ArrowSource([local_file(part.file.path)], ReadOptions(dict(flat)))
    start = 0
    for count in part.rows:
        (batch,) = source.read(Request(np.arange(start, start + count), (0, count)))
        whole.write(
            {name: conform(batch[name], part.schema[name], whole.schema[name]) for name in flat}
        )
        start += count


def _flat_field(field: Field) -> Field:
    """The declaration that reads a field back as a flat column."""
    if isinstance(field, List):
        return field if field == UNTYPED else List(_flat_field(field.item))
    return field if isinstance(field, Tensor) else Tensor("uint8", (None,))
