"""Decoding some columns of some row groups, having fetched no more than those."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from ragbag.errors import SchemaError, place
from ragbag.formats.arrow.foreign import reading_schema
from ragbag.formats.arrow.plain import plain_batches, plain_schema
from ragbag.formats.arrow.small_batches import in_groups
from ragbag.formats.parquet.footer import Footer
from ragbag.storage.files import File
from ragbag.storage.threads import in_parallel

BATCH_BYTES, BATCH_ROWS = 32 * 2**20, 2**16
STRING_BATCH_ROWS = 2**12
"""A dictionary hides how long its strings are, and pyarrow fails on 2 GiB of them within lists."""

WHOLE_DOWNLOAD_BYTES = 8 * 2**20
"""A smaller remote file is fetched whole, which the store's own checksum can vouch for."""

GAP_BYTES = 2**18
"""Column chunks that lie closer together are fetched in one request."""

HEADER_SLACK_BYTES = 100
"""Early writers left a page's header out of its chunk's size, so pyarrow reads this much more."""

MOST_MILLISECONDS = 2**63 // 10**6
"""From 1970, in either direction, that int64 nanoseconds can hold."""


def decode(
    file: File, footer: Footer, numbers: Sequence[int], names: list[str]
) -> tuple[Any, Iterator[Any]]:
    """The schema, with no dictionaries, and the batches."""
    leaves = footer.leaves_of(names)
    data = _bytes_of(file, footer, numbers, leaves)
    types = {leaf: footer.leaves[leaf].physical_type for leaf in leaves}
    for leaf in (leaf for leaf, kind in types.items() if kind == "INT96"):
        _refuse_wrapping(file, footer, data, numbers, leaf)
    rows, size = sum(footer.rows[n] for n in numbers), sum(footer.sizes[n] for n in numbers)
    most_rows = STRING_BATCH_ROWS if "BYTE_ARRAY" in types.values() else BATCH_ROWS
    step = min(most_rows, 1 + BATCH_BYTES * rows // (size + 1))
    wanted = set(names)
    fields = [each for each in footer.schema if each.name in wanted]
    schema = pa.schema(fields, footer.schema.metadata)

    def batches() -> Iterator[Any]:
        reader, given = _reader(footer, data), 0
        # Leaves are chosen by number, as a name with a dot in it could stand for several.
        for batch in reader.iter_batches(step, list(numbers), leaves, use_threads=False):
            given += batch.num_rows
            yield batch
        if given != rows:
            raise pa.ArrowInvalid(f"row groups that should have {rows} rows have {given}")

    if not footer.has_dictionaries:
        return schema, batches()
    # With a dictionary, pyarrow cuts each batch into a slice for each row group, however small.
    groups = in_groups(plain_batches(schema, batches(), check=False), len, step // 2)
    return plain_schema(schema), (pa.concat_batches(g) if len(g) > 1 else g[0] for g in groups)


@reading_schema()
def _reader(footer: Footer, data: Any, **options: Any) -> Any:
    source = pa.BufferReader(pa.py_buffer(data))
    options |= {"page_checksum_verification": True, "pre_buffer": False}
    return parquet.ParquetFile(source, metadata=footer.metadata, **options).reader


def _bytes_of(file: File, footer: Footer, numbers: Sequence[int], leaves: list[int]) -> Any:
    """A buffer as long as the file, in which at least the wanted chunks are the file's."""
    is_small = file.size <= WHOLE_DOWNLOAD_BYTES and len(leaves) == len(footer.leaves)
    if is_small or not file.is_remote:
        return file.map()
    chunks = footer.chunks[list(numbers)][:, leaves].ravel()
    ranges: list[list[int]] = []
    for start, stop in sorted(map(_range_of, chunks)):
        if not 0 <= start <= stop <= file.size + HEADER_SLACK_BYTES:
            raise pa.ArrowInvalid("a column chunk lies outside the file")
        if ranges and start <= ranges[-1][1] + GAP_BYTES:
            ranges[-1][1] = max(stop, ranges[-1][1])
        else:
            ranges.append([start, stop])
    sparse = mmap.mmap(-1, file.size)  # pages that are never written take no memory
    pieces = in_parallel(lambda each: file.read(each[0], each[1] - each[0]), ranges, remote=True)
    for (start, _), piece in zip(ranges, pieces, strict=True):
        sparse[start : start + len(piece)] = piece
    return sparse


def _range_of(chunk: Any) -> tuple[int, int]:
    start, dictionary = int(chunk["data_page_offset"]), int(chunk["dictionary_page_offset"])
    start = dictionary if 0 < dictionary < start else start
    return start, start + int(chunk["total_compressed_size"]) + HEADER_SLACK_BYTES


def _refuse_wrapping(
    file: File, footer: Footer, data: Any, numbers: Sequence[int], leaf: int
) -> None:
    """Spark's INT96 times are read as nanoseconds, in which pyarrow lets far dates wrap round."""
    reader = _reader(footer, data, coerce_int96_timestamp_unit="ms")
    times = reader.read_row_groups(list(numbers), [leaf], use_threads=False).column(0)
    is_flat = pa.types.is_timestamp(times.type)
    while not pa.types.is_timestamp(times.type):
        if pa.types.is_map(times.type):
            return  # Python's own times are made of these, from nanoseconds or not at all
        times = (
            times.flatten()[0] if pa.types.is_struct(times.type) else compute.list_flatten(times)
        )
    is_far = compute.greater_equal(compute.abs(times.cast(pa.int64())), MOST_MILLISECONDS)
    if (row := compute.index(is_far, True).as_py()) >= 0:
        before = sum(footer.rows[: numbers[0]])
        where = place(file.name, before + row if is_flat else None, footer.paths[leaf][0])
        raise SchemaError(
            f"{where}: an INT96 time lies outside the years 1678 to 2261, which are all that int64 "
            "nanoseconds hold. Leave the column out with fields=, or write the file again after "
            "reading it with pyarrow's coerce_int96_timestamp_unit='us'."
        )
