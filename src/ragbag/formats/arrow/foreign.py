"""Arrow files and streams that other programs wrote, and Parquet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.errors import CorruptFileError, Error, SchemaError, place
from ragbag.formats.arrow.columns import columns_of
from ragbag.formats.arrow.contents import Contents, NotInPlaceError, node_table, nodes_of
from ragbag.formats.arrow.seal import MAGIC, REMEDY, footer_start
from ragbag.formats.arrow.stream import OPTIONS, as_stream
from ragbag.kernels.crc import checksum
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.storage.cache import cached
from ragbag.storage.files import File
from ragbag.storage.publish import PendingFile

PARQUET_MAGIC = b"PAR1"
MESSAGE_MARK = b"\xff\xff\xff\xff"
END_OF_STREAM = MESSAGE_MARK + bytes(4)
DIGEST_BYTES = 2**16
COPY_BATCH_BYTES = 32 * 2**20


def recognises(head: bytes, file: File) -> bool:
    return head.startswith((MAGIC, MESSAGE_MARK, PARQUET_MAGIC))


def foreign_contents(data: Array, file: File, progress: Progress) -> Contents:
    """In place if possible; compressed, dictionary-coded and Parquet data through the cache."""
    digest = f"{len(data)}:{checksum(data[:DIGEST_BYTES])}:{checksum(data[-DIGEST_BYTES:])}"
    try:
        try:
            return _in_place(data, digest)
        except NotInPlaceError:
            copy = cached(
                f"{file.key}|arrow",
                "data",
                lambda target: _decode(data, target, progress),
                lambda entry: footer_start(entry) is not None,
            )
            return _in_place(copy, digest)
    except Error as error:
        raise type(error)(f"{place(file.name)}: {error}") from None
    except pa.ArrowNotImplementedError as error:
        raise SchemaError(f"{place(file.name)}: pyarrow cannot read it ({str(error)!r}).") from None
    except (pa.ArrowException, ValueError, OSError) as error:
        if getattr(error, "errno", None):  # the system's own; pyarrow's have no number
            raise
        raise CorruptFileError(
            f"{place(file.name)}: it is damaged, unfinished or not Arrow IPC ({str(error)!r}). "
            + REMEDY
        ) from None


def _is_parquet(data: Array) -> bool:
    return data[:4].tobytes() == PARQUET_MAGIC


def _open(data: Array) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches."""
    buffer = pa.py_buffer(data)
    if _is_parquet(data):
        from pyarrow import parquet

        table = parquet.ParquetFile(pa.BufferReader(buffer), page_checksum_verification=True)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        size = sum(group.total_byte_size for group in groups)
        rows = 1 + min(2**16, COPY_BATCH_BYTES * table.metadata.num_rows // (size + 1))
        return table.schema_arrow, table.iter_batches(rows)
    if data[:4].tobytes() != MESSAGE_MARK:
        reader = pa.ipc.open_file(buffer)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    # A stream that is cut between two batches would otherwise just seem shorter.
    if data[-8:].tobytes() != END_OF_STREAM:
        raise pa.ArrowInvalid("the stream has no end marker")
    stream = pa.ipc.open_stream(source := pa.BufferReader(buffer))

    def batches() -> Iterator[Any]:
        yield from stream
        if source.tell() < len(data):
            raise SchemaError("it is several Arrow streams end to end. Open the files themselves.")

    return stream.schema, batches()


def _in_place(data: Array, digest: str) -> Contents:
    if _is_parquet(data):
        raise NotInPlaceError
    schema, batches = _open(data)
    if _plain_schema(schema) != schema:
        raise NotInPlaceError
    rows, nodes = [], []
    viewed: list[Int64Array] = []
    for batch in batches:
        batch.validate()  # that each buffer is large enough; the kernel checks what they hold
        rows.append(batch.num_rows)
        nodes.append(nodes_of(batch, data, viewed))
    return Contents(
        data, columns_of(schema), np.array(rows, np.int64), node_table(nodes), digest, viewed=viewed
    )


def _decode(data: Array, target: PendingFile, progress: Progress) -> None:
    schema, batches = _open(data)
    plain = _plain_schema(schema)
    # pyarrow cannot look values up in a dictionary of views, which is what Polars writes.
    no_views = _plain_schema(schema, lambda kind: pa.dictionary(kind.index_type, _values(kind)))
    with pa.ipc.new_file(as_stream(target), plain, options=OPTIONS) as writer:
        for batch in batches:
            batch.validate(full=True)
            writer.write_batch(batch if plain == schema else batch.cast(no_views).cast(plain))
            progress.advance(0)


def _values(dictionary: Any) -> Any:
    values = dictionary.value_type
    return pa.large_string() if pa.types.is_string_view(values) else values


def _plain_schema(schema: Any, replace: Callable[[Any], Any] = _values) -> Any:
    """The schema with each dictionary type replaced, by default with the type of its values."""

    def plain(field: Any) -> Any:
        kind, types = field.type, pa.types
        if types.is_dictionary(kind):
            return field.with_type(replace(kind))
        if types.is_struct(kind):
            return field.with_type(pa.struct([plain(member) for member in kind]))
        if types.is_fixed_size_list(kind):
            return field.with_type(pa.list_(plain(kind.value_field), kind.list_size))
        if types.is_list(kind) or types.is_large_list(kind):
            make = pa.list_ if types.is_list(kind) else pa.large_list
            return field.with_type(make(plain(kind.value_field)))
        return field

    return pa.schema(map(plain, schema), schema.metadata)
