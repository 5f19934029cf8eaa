"""`rb.write`: all of a source's records, in one call."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.dataset.dataset import Dataset
from ragbag.errors import SchemaError, UsageError, place
from ragbag.progress import Progress
from ragbag.schema.merge import Declared, FieldsArgument, parse_fields
from ragbag.storage.files import PathArgument
from ragbag.writing.collector import FROM_TABLES, RUN_BYTES
from ragbag.writing.folder import FolderTarget
from ragbag.writing.processes import Workers
from ragbag.writing.shards import Part, ShardTarget
from ragbag.writing.writer import BaseWriter, Writer, keeps_metadata

TABLE_PROTOCOLS = ("__arrow_c_stream__", "__dataframe__")
MAX_COPY_RECORDS = 2**18
PROGRESS_RECORDS = 64
TURNED_RECORDS = 1024
PLAIN_VALUES = (int, float, str, np.generic)
MAX_WORKERS = 1024
SENT_RECORDS = 32
"""What a worker reads in one turn, when all must end up in one file."""


def write(
    path: PathArgument,
    records: Any,
    fields: FieldsArgument = None,
    overwrite: bool = False,
    *,
    workers: int = 0,
    **options: Any,
) -> int:
    """Write all `records` and return their number. The other options are those of `Writer`.

    `records` is any iterable, an object with `__len__` and `__getitem__`, a Dataset or one batch.
    With `workers`, that many processes read it by index, and the order is kept.
    """
    if hasattr(records, "columns") and any(hasattr(records, name) for name in TABLE_PROTOCOLS):
        raise UsageError(
            f"a {type(records).__name__} is not records. Pass a dict of its columns. {FROM_TABLES}"
        )
    if getattr(records, "batch_size", None) and hasattr(records, "sampler"):
        raise UsageError("a loader gives batches. Write its dataset, or extend() an rb.Writer.")
    if isinstance(records, str | bytes | os.PathLike) or not (
        hasattr(records, "__iter__") or hasattr(records, "__getitem__")
    ):
        raise UsageError(f"rb.write(path, records) needs records, not {type(records).__name__}.")
    workers = whole_number("workers", workers, 0, MAX_WORKERS)
    is_indexable = hasattr(records, "__len__") and hasattr(records, "__getitem__")
    if workers > 1 and not is_indexable:
        raise UsageError(
            f"workers= needs records with __len__ and __getitem__, not {type(records).__name__}. "
            "To share out a stream, start a job for each piece, with append=True."
        )
    declared = parse_fields(fields)
    if isinstance(records, Dataset):
        given = declared or {}
        guessed = records.source.facts.guessed_fields()
        own = {name: None if name in guessed else field for name, field in records.schema.items()}
        declared = {name: given.get(name) or own.get(name) for name in own | given} or None
        if options.get("metadata") is None and keeps_metadata(path, options):
            options["metadata"] = records.metadata
    with Writer(path, declared, overwrite, **options) as writer:
        if isinstance(records, Mapping):
            writer.extend(records)
            return len(writer)
        total = len(records) if is_indexable else None
        with Progress("writing", total, unit="records") as progress:
            if workers < 2 or not total:
                _add_all(writer, records, progress.advance)
            elif isinstance(writer.target, FolderTarget):
                _write_shards(writer.target, declared, records, min(workers, total), progress)
                return total
            else:
                _read_in_turns(writer, records, min(workers, total), progress)
    return len(writer)


def _add_all(writer: BaseWriter, records: Any, advance: Callable[[int], None]) -> None:
    if isinstance(records, Dataset):
        for batch, count in records.batches(RUN_BYTES, MAX_COPY_RECORDS, encoded=True):
            writer.extend(batch)
            advance(count)
        return
    if type(records) is list:
        for start in range(0, len(records), TURNED_RECORDS):
            _add_list(writer, part := records[start : start + TURNED_RECORDS])
            advance(len(part))
        return
    is_indexed = hasattr(records, "__len__") and not hasattr(records, "__iter__")
    each = _slice(records, range(len(records))) if is_indexed else records
    for count, record in enumerate(each, 1):
        writer.append(record)
        if not count % PROGRESS_RECORDS:
            advance(PROGRESS_RECORDS)


def _add_list(writer: BaseWriter, records: list[Any]) -> None:
    if batch := _light_columns(records):
        writer.extend(batch)
    else:
        for record in records:
            writer.append(record)


def _light_columns(records: list[Any]) -> dict[str, list[Any]] | None:
    """Like dicts of small plain values are quicker as columns. Anything else is better streamed."""
    if set(map(type, records)) != {dict} or len(set(map(len, records))) > 1:
        return None
    if not all(isinstance(value, (*PLAIN_VALUES, list)) for value in records[0].values()):
        return None
    try:
        batch = {name: list(map(operator.itemgetter(name), records)) for name in records[0]}
        sized = [column for column in batch.values() if isinstance(column[0], str | list)]
        if sum(sum(map(len, column)) for column in sized) > RUN_BYTES:
            return None
        lists = [column for column in sized if isinstance(column[0], list)]
        item_types = {type(row[0]) for column in lists for row in column if len(row)}
    except (LookupError, TypeError):
        return None
    return batch if all(issubclass(kind, PLAIN_VALUES) for kind in item_types) else None


def _slice(records: Any, indices: range) -> Iterable[Any]:
    if isinstance(records, Dataset):
        return records.select(indices)
    return (records[index] for index in indices)


def _write_shards(
    target: FolderTarget, declared: Declared | None, records: Any, workers: int, progress: Progress
) -> None:
    """Each worker makes the shards of one stretch of the records."""
    bounds = [len(records) * number // workers for number in range(workers + 1)]
    name = target.sharding.staging.folder.name

    def work(number: int, send: Callable[[Any], None]) -> None:
        first, shards = bounds[number], ShardTarget(target.sharding, f"-{number:04d}")
        try:
            with BaseWriter(name, declared, shards) as writer:
                _add_all(writer, _slice(records, range(first, bounds[number + 1])), send)
        except SchemaError as error:
            raise _counted_from(first, name, error) from None
        send((number, shards.part))

    parts: dict[int, Part] = {}
    with Workers(work, workers) as running:
        for message in running.as_they_come():
            if isinstance(message, int):
                progress.advance(message)
            else:
                parts[message[0]] = message[1]
    target.parts += [parts[number] for number in range(workers)]


def _counted_from(first: int, name: str, error: SchemaError) -> SchemaError:
    """A worker's writer counts from its own first record."""
    pattern = f"^{re.escape(place(name))}, record ([0-9]+)"
    return SchemaError(re.sub(pattern, lambda own: place(name, first + int(own[1])), str(error)))


def _read_in_turns(writer: BaseWriter, records: Any, workers: int, progress: Progress) -> None:
    """For one file, the workers only read, and this process writes."""
    is_dataset = isinstance(records, Dataset)
    step = min(SENT_RECORDS**2 if is_dataset else SENT_RECORDS, len(records) // workers)
    starts = range(0, len(records), step)

    def work(number: int, send: Callable[[Any], None]) -> None:
        for start in starts[number::workers]:
            piece: Any = _slice(records, range(len(records))[start : start + step])
            send(list(piece.batches(RUN_BYTES, step, encoded=True) if is_dataset else piece))

    with Workers(work, workers) as running:
        for turn in range(len(starts)):
            before = len(writer)
            for each in running.next_from(turn % workers):
                if is_dataset:
                    writer.extend(each[0])
                else:
                    writer.append(each)
            progress.advance(len(writer) - before)
