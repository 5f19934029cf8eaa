"""A Parquet file as loader states of version 1 knew it.

Their order went by whole files, and by the size that each had when decoded into one Arrow file.
Only decoding it all again gives that size, so this is done only when such a state is resumed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import pyarrow as pa
from pyarrow import parquet

from ragbag.formats.arrow.plain import plain_batches, plain_schema
from ragbag.formats.arrow.stream import OPTIONS
from ragbag.formats.parquet.footer import holding_columns
from ragbag.kernels.crc import sampled_digest
from ragbag.storage.files import File, Summary

BATCH_BYTES, BATCH_ROWS = 32 * 2**20, 2**16


def as_version_1(file: File, summary: Summary, fields: Collection[str] | None) -> Summary:
    data = file.map()
    table = parquet.ParquetFile(pa.BufferReader(pa.py_buffer(data)))
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    stored = sum(group.total_byte_size for group in groups)
    rows = 1 + min(BATCH_ROWS, BATCH_BYTES * table.metadata.num_rows // (stored + 1))
    schema, names = table.schema_arrow, holding_columns(table.schema_arrow.names, fields)
    batches = table.iter_batches(rows, use_threads=False)
    if len(names) < len(schema) and all(holding_columns(names, [each]) for each in fields or ()):
        schema = pa.schema(map(schema.field, names), schema.metadata)
        batches = (each.select(names) for each in table.iter_batches(rows, None, names, False))
    counter = pa.MockOutputStream()
    with pa.ipc.new_file(counter, plain_schema(schema), options=OPTIONS) as writer:
        for batch in plain_batches(schema, batches, check=False):
            writer.write_batch(batch)
    facts = {key: value for key, value in summary.facts.items() if key != "row_groups"}
    return dataclasses.replace(
        summary, digest=sampled_digest(data), size=counter.size(), facts=facts
    )
