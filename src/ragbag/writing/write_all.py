"""`rb.write`: all of an input's records, in one call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from ragbag.arguments import whole_number
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError
from ragbag.progress import Progress
from ragbag.schema import Field, Image
from ragbag.schema.fields import leaf_of
from ragbag.schema.merge import Declared, FieldsArgument, parse_fields
from ragbag.schema.native import with_native_options
from ragbag.storage.files import PathArgument
from ragbag.workers import MAX_WORKERS
from ragbag.writing.frames import is_frame, is_pandas_object
from ragbag.writing.inputs import BatchInput, DatasetInput, Input, RecordsInput, refuse_non_records
from ragbag.writing.write_call import WriteJob
from ragbag.writing.writer import Writer, keeps_metadata

BATCH_SIZE = 1000
PICTURES_AT_ONCE = 64


def write(
    path: PathArgument,
    records: Any,
    fields: FieldsArgument = None,
    overwrite: bool = False,
    *,
    transform: Callable[[Any], Any] | None = None,
    batch_size: int | None = None,
    workers: int = 0,
    **options: Any,
) -> int:
    """Write all `records`, in their order, and return the number written.

    Args:
        path: A file or URL, whose suffix picks the format, or a folder, which ends in a slash.
        records: A Dataset, an iterable of records, an object with `__len__` and `__getitem__`, a
            dict of columns, a data frame or Arrow stream, or a Hugging Face dataset.
        fields: The types of some or all of the fields that are written. The rest are inferred.
        overwrite: Whether to replace what is at the path.
        transform: Takes a batch, and returns what to write for it: a batch, a data frame or an
            iterable of records, of any length.
        batch_size: The records in each batch that `transform`, or a dataset's map, is given. For
            a transform it is 1,000 by default.
        workers: The number of processes that read, transform and encode the records.
        options: Those of `rb.Writer`.

    Examples:
        >>> rb.write("a.arrow", [{"text": "one"}, {"text": "three"}])
        2
        >>> def measure(batch):
        ...     return {"letters": [len(text) for text in batch["text"]]}
        >>> _ = rb.write("shards/", rb.open("a.arrow"), transform=measure)
        >>> rb.open("shards/")["letters"]
        array([3, 5])
    """
    workers = whole_number("workers", workers, 0, MAX_WORKERS)
    if transform is not None and not callable(transform):
        raise UsageError(f"transform= takes a function of a batch, not {type(transform).__name__}.")
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, 1)
    declared = parse_fields(fields) or {}
    given = _input_for(records, declared, has_transform=transform is not None, workers=workers)
    declared = {name: _as_oriented(given, name, field) for name, field in declared.items()}
    if transform is not None:
        batch_size = batch_size or BATCH_SIZE
    else:
        own = given.fields()
        declared = {name: declared.get(name) or own.get(name) for name in own | declared}
        batch_size = batch_size if isinstance(given, DatasetInput) else None
        workers = _workers_for_copying(given, declared, workers)
    if options.get("metadata") is None and keeps_metadata(path, options):
        options["metadata"] = given.metadata()

    job = WriteJob(given, declared or None, transform, batch_size)
    with (
        Writer(path, job.declared, overwrite, **options) as writer,
        Progress("writing", given.count, unit="records") as progress,
    ):
        if workers > 1:
            batches = workers if given.count is None else -(-given.count // (batch_size or 1))
            job.run_in_workers(writer, progress, max(1, min(workers, batches)))
        else:
            job.run(writer, progress)
    return len(writer)


def _as_oriented(given: Input, name: str, field: Field | None) -> Field | None:
    """Pictures that the input turns upright stay so, unless their declaration says otherwise."""
    if field is None or not isinstance(leaf_of(field), Image):
        return field
    return with_native_options(field, given.native_field(name))


def _workers_for_copying(given: Input, declared: Declared, workers: int) -> int:
    leaves = [leaf_of(field) for field in declared.values() if field]
    if any(isinstance(each, Image) and each.rewrites_files for each in leaves):
        # Tasks grow by the size of their results, which says nothing of the originals' size.
        given.most_at_once = min(given.most_at_once, PICTURES_AT_ONCE)
        return workers
    if not isinstance(given, DatasetInput | RecordsInput):
        return 0  # columns that are in memory leave workers nothing to do
    if workers > 1 and not given.is_indexed:
        raise UsageError(
            "workers= needs a transform=, or records with __len__ and __getitem__. To share out a "
            "stream, start a job for each piece, with append=True."
        )
    return workers


def _input_for(records: Any, declared: Declared, *, has_transform: bool, workers: int) -> Input:
    if isinstance(records, Dataset):
        return DatasetInput(records, declared)
    if isinstance(records, Mapping):
        return BatchInput(records)
    if is_frame(records) or _is_hugging_face_table(records, has_transform=has_transform):
        from ragbag.writing import table_inputs  # which imports pyarrow

        if is_pandas_object(records, "DataFrame"):
            return table_inputs.PandasInput(records)
        if is_frame(records):
            return table_inputs.StreamInput(records)
        return table_inputs.HuggingFaceInput(records, declared)
    refuse_non_records(records)
    return RecordsInput(records, by_index=workers > 1)


def _is_hugging_face_table(records: Any, *, has_transform: bool) -> bool:
    """Whether it is a Hugging Face dataset whose stored columns are what is wanted.

    One with a format or transform of its own is read record by record, and so is one whose media
    it must decode for our transform.
    """
    datasets: Any = sys.modules.get("datasets")
    if not (hasattr(datasets, "Dataset") and isinstance(records, datasets.Dataset)):
        return False
    if has_transform and any(
        map(datasets.features.features.require_decoding, records.features.values())
    ):
        return False
    return records.format["type"] in (None, "arrow", "pandas", "polars")
