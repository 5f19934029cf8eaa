"""Arrow files and streams that other programs wrote."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.errors import CorruptFileError, Error, SchemaError, place
from ragbag.formats.arrow.columns import ArrowColumn, columns_of
from ragbag.formats.arrow.contents import NO_FILE, Contents, NotInPlaceError, node_table, nodes_of
from ragbag.formats.arrow.notes import metadata_of
from ragbag.formats.arrow.pandas_index import range_index_of, with_index
from ragbag.formats.arrow.plain import plain_batches, plain_schema
from ragbag.formats.arrow.seal import MAGIC, REMEDY, footer_start
from ragbag.formats.arrow.stream import OPTIONS, as_stream
from ragbag.kernels.crc import sampled_digest
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array
from ragbag.storage.cache import Entry, cached
from ragbag.storage.files import File

FEATHER_1_MAGIC = b"FEA1"
MESSAGE_MARK = b"\xff\xff\xff\xff"
"""Since Arrow 0.15 this comes before the size of each message. A size of 0 ends a stream."""

NO_MORE_MESSAGES = bytes(4)


def recognises(head: bytes) -> bool:
    return head.startswith((MAGIC, MESSAGE_MARK, FEATHER_1_MAGIC))


def foreign_contents(data: Array, file: File, progress: Progress) -> Contents:
    """In place if possible; compressed and dictionary-coded data through the cache."""

    def decode(copy: Entry) -> None:
        schema, batches = _open(data)
        write_batches(copy, plain_schema(schema), plain_batches(schema, batches), progress)

    digest = sampled_digest(data)
    with worded(file):
        with contextlib.suppress(NotInPlaceError):
            return _contents_and_index(data, digest)
        return _contents_and_index(cached(f"{file.key}|arrow", "data", decode, is_whole), digest)


def _contents_and_index(data: Array, digest: str) -> Contents:
    schema, batches = _open(data)
    contents = contents_of_batches(schema, batches, data, digest)
    return with_index(contents, range_index_of(schema, contents.rows.sum()))


def write_batches(copy: Entry, schema: Any, batches: Iterable[Any], progress: Progress) -> None:
    with pa.ipc.new_file(as_stream(copy.write), schema, options=OPTIONS) as writer:
        for batch in batches:
            writer.write_batch(batch)
            progress.advance(0)


def is_whole(copy: Array) -> bool:
    return footer_start(copy) is not None


def validate(file: File) -> None:
    """Have pyarrow check all of the file itself, past any cache."""
    with worded(file):
        for _ in plain_batches(*_open(file.map())):
            pass


@contextlib.contextmanager
def worded(file: File, format: str = "Arrow IPC") -> Iterator[None]:
    """Give pyarrow's errors a place and a remedy."""
    where = place(file.name)
    try:
        yield
    except Error as error:
        if str(error).startswith(where):
            raise
        raise type(error)(f"{where}: {error}") from None
    except (pa.ArrowNotImplementedError, NotInPlaceError) as error:
        raise SchemaError(f"{where}: pyarrow cannot read it ({str(error)!r}).") from None
    except pa.ArrowMemoryError:
        raise
    except (pa.ArrowException, ValueError, OSError) as error:
        if getattr(error, "errno", None):  # the system's own; pyarrow's have no number
            raise
        raise CorruptFileError(
            f"{where}: it is damaged, unfinished or not {format} ({str(error)!r}). {REMEDY}"
        ) from None


@contextlib.contextmanager
def reading_schema() -> Iterator[None]:
    """pyarrow builds an extension type with the code of the imported library that registered it.

    That code, such as Hugging Face's, raises what it likes if the type's description is damaged.
    """
    try:
        yield
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise pa.ArrowInvalid(f"a column has a malformed extension type: {error}") from None


@reading_schema()
def _open(data: Array) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches."""
    source, head = pa.BufferReader(pa.py_buffer(data)), data[: len(MAGIC)].tobytes()
    if head == MAGIC:
        reader = pa.ipc.open_file(source)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    if head.startswith(FEATHER_1_MAGIC):
        from pyarrow import feather

        table = feather.read_table(source, use_threads=False)
        return table.schema, iter(table.to_batches())
    # A stream that is cut between two batches would otherwise just seem shorter.
    end = (MESSAGE_MARK if head.startswith(MESSAGE_MARK) else b"") + NO_MORE_MESSAGES
    if data[-len(end) :].tobytes() != end:
        raise pa.ArrowInvalid("the stream has no end marker")
    stream = pa.ipc.open_stream(source)

    def batches() -> Iterator[Any]:
        last_end = source.tell()
        for batch in stream:
            last_end = source.tell()
            yield batch
        if source.tell() < len(data):
            raise SchemaError("it is several Arrow streams end to end. Open the files themselves.")
        if last_end == len(data):
            raise pa.ArrowInvalid("the stream has no end marker")

    return stream.schema, batches()


def contents_in_place(data: Array, digest: str) -> Contents:
    return contents_of_batches(*_open(data), data, digest)


def contents_of_batches(
    schema: Any, batches: Iterable[Any], data: Array | None, digest: str
) -> Contents:
    """The batches lie in `data` or, with None, anywhere in memory."""
    columns, metadata = understood(schema.serialize().to_pybytes())
    rows, nodes = [], []
    viewed: list[Array] = []
    for batch in batches:
        batch.validate()  # that each buffer is large enough; the kernel checks what they hold
        rows.append(batch.num_rows)
        nodes.append(nodes_of(batch, data, viewed))
    table = np.array(rows, np.int64), node_table(nodes)
    if data is None:
        return Contents(NO_FILE, columns, *table, digest, metadata, viewed=viewed)
    again = functools.cache(lambda: list(_open(data)[1]))
    return Contents(data, columns, *table, digest, metadata, viewed=viewed, all_batches=again)


@functools.lru_cache(maxsize=16)
def understood(serialized_schema: bytes) -> tuple[dict[str, ArrowColumn], dict[str, Any]]:
    """The columns and the metadata. The files of a dataset share one answer."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
    if plain_schema(schema) != schema:
        raise NotInPlaceError
    return columns_of(schema), metadata_of(schema)
