"""Arrow files and streams that other programs wrote, and Parquet."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.errors import CorruptFileError, Error, SchemaError, place
from ragbag.formats.arrow.columns import Column, columns_of
from ragbag.formats.arrow.contents import Contents, NotInPlaceError, node_table, nodes_of
from ragbag.formats.arrow.seal import MAGIC, REMEDY, footer_start
from ragbag.formats.arrow.stream import OPTIONS, as_stream
from ragbag.formats.interchange.to_arrow import noted_metadata
from ragbag.kernels.crc import sampled_digest
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.storage.cache import cached
from ragbag.storage.files import File
from ragbag.storage.publish import PendingFile

PARQUET_MAGIC = b"PAR1"
MESSAGE_MARK = b"\xff\xff\xff\xff"
END_OF_STREAM = MESSAGE_MARK + bytes(4)
COPY_BATCH_BYTES = 32 * 2**20


def recognises(head: bytes) -> bool:
    return head.startswith((MAGIC, MESSAGE_MARK, PARQUET_MAGIC))


def foreign_contents(
    data: Array, file: File, progress: Progress, wanted: Collection[str] | None
) -> Contents:
    """In place if possible; compressed, dictionary-coded and Parquet data through the cache.

    Of Parquet, only the columns that hold the `wanted` fields are decoded.
    """
    digest = sampled_digest(data)
    with _worded(file):
        try:
            return _in_place(data, digest)
        except NotInPlaceError:
            names = _chosen_columns(data, wanted)
            copy = cached(
                f"{file.key}|arrow|{names}",
                "data",
                lambda target: _decode(data, target, progress, names),
                lambda entry: footer_start(entry) is not None,
            )
            return _in_place(copy, digest)


def validate(file: File) -> None:
    """Have pyarrow check all of the file itself, past any cache."""
    with _worded(file):
        for _ in _plain_batches(*_open(file.map())):
            pass


@contextlib.contextmanager
def _worded(file: File) -> Iterator[None]:
    try:
        yield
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


def _open(data: Array, names: list[str] | None = None) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches."""
    buffer = pa.py_buffer(data)
    if _is_parquet(data):
        from pyarrow import parquet

        table = parquet.ParquetFile(pa.BufferReader(buffer), page_checksum_verification=True)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        size = sum(group.total_byte_size for group in groups)
        rows = 1 + min(2**16, COPY_BATCH_BYTES * table.metadata.num_rows // (size + 1))
        schema = table.schema_arrow
        if names is None:
            return schema, table.iter_batches(rows)
        chosen = (batch.select(names) for batch in table.iter_batches(rows, columns=names))
        return pa.schema(map(schema.field, names), schema.metadata), chosen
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


def _chosen_columns(data: Array, wanted: Collection[str] | None) -> list[str] | None:
    """The Parquet columns that hold these fields. None for all, as when one is not found."""
    if wanted is None or not _is_parquet(data):
        return None
    names = _open(data)[0].names
    known, chosen = set(names), set()
    for field in wanted:  # `a/b` may be a column, or a member of the struct `a`
        found = known.intersection(itertools.accumulate(field.split("/"), "{}/{}".format))
        if not found:
            return None
        chosen |= found
    is_part = len(chosen) < len(known) == len(names)
    return [name for name in names if name in chosen] if is_part else None


def _in_place(data: Array, digest: str) -> Contents:
    if _is_parquet(data):
        raise NotInPlaceError
    schema, batches = _open(data)
    columns = _columns_in_place(schema.serialize().to_pybytes())
    rows, nodes = [], []
    viewed: list[Int64Array] = []
    for batch in batches:
        batch.validate()  # that each buffer is large enough; the kernel checks what they hold
        rows.append(batch.num_rows)
        nodes.append(nodes_of(batch, data, viewed))
    all_batches = functools.cache(lambda: list(_open(data)[1]))
    contents = Contents(data, columns, np.array(rows, np.int64), node_table(nodes), digest)
    contents.viewed, contents.all_batches = viewed, all_batches
    contents.metadata = noted_metadata(schema)
    return contents


@functools.lru_cache(maxsize=16)
def _columns_in_place(serialized: bytes) -> dict[str, Column]:
    """The files of a dataset share one answer."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    if _plain_schema(schema) != schema:
        raise NotInPlaceError
    return columns_of(schema)


def _decode(data: Array, target: PendingFile, progress: Progress, names: list[str] | None) -> None:
    schema, batches = _open(data, names)
    with pa.ipc.new_file(as_stream(target), _plain_schema(schema), options=OPTIONS) as writer:
        for batch in _plain_batches(schema, batches):
            writer.write_batch(batch)
            progress.advance(0)


def _plain_batches(schema: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Each batch, checked in full and with its dictionaries looked up."""
    plain = _plain_schema(schema)
    # pyarrow cannot look values up in a dictionary of views, which is what Polars writes.
    no_views = _plain_schema(schema, lambda kind: pa.dictionary(kind.index_type, _values(kind)))
    dictionaries: dict[int, tuple[Any, Any]] = {}

    def plain_column(number: int, column: Any) -> Any:
        kind = plain[number].type
        if not pa.types.is_dictionary(column.type):
            column.validate(full=True)
            return column if column.type == kind else column.cast(no_views[number].type).cast(kind)
        # Batches share a dictionary, which may be far larger than any of them.
        if number not in dictionaries or _place_of(dictionaries[number][0]) != _place_of(column):
            column.dictionary.validate(full=True)
            dictionaries[number] = column, column.dictionary.cast(kind)
        column.indices.validate(full=True)
        return dictionaries[number][1].take(column.indices)

    for batch in batches:
        batch.validate()
        columns = list(itertools.starmap(plain_column, enumerate(batch.columns)))
        yield batch if plain == schema else pa.record_batch(columns, plain)


def _place_of(column: Any) -> list[int]:
    """What tells a dictionary from others, for as long as its column is alive."""
    values = column.dictionary
    return [len(values), values.offset, *(each.address for each in values.buffers() if each)]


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
