"""Data frames, Arrow streams and Hugging Face datasets as the input of `rb.write`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ragbag.batch.blobs import Blobs
from ragbag.batch.columns import Batch, grouped, map_arrays
from ragbag.batch.flat import conform, copy_flat
from ragbag.batch.nested import Nested
from ragbag.errors import BadValueError, SchemaError, place
from ragbag.formats.arrow.interchange.to_arrow import noted_metadata, with_small_offsets
from ragbag.formats.arrow.small_batches import in_groups
from ragbag.images.encode import field_of_picture
from ragbag.images.pillow import open_picture
from ragbag.schema import Audio, Field, Image, Tensor
from ragbag.schema.dtypes import convert, is_integer
from ragbag.schema.merge import Declared, widen
from ragbag.writing.arrow_columns import reader_of, with_range_index
from ragbag.writing.collector import chunk_bytes_for
from ragbag.writing.frames import column_of_series, columns_of_frame, is_series
from ragbag.writing.inputs import Input, InputChunk

PANDAS_ROWS = 2**16
HUGGING_FACE_ROWS = 1000
"""As in its own files, so that a batch is seldom put together from two."""


class _TableInput(Input):
    """Its `pieces` hold batches, for a transform. Its `pieces_to_copy` hold its own tables."""

    is_indexed = False

    def pieces_to_copy(self, size: Callable[[], int]) -> Iterator[InputChunk]:
        start = 0
        for table, count in self.everything():
            done = 0
            while rows := min(size(), count - done):
                yield InputChunk(start, rows, _rows_of(table, done, done + rows))
                start, done = start + rows, done + rows

    def read(self, piece: InputChunk) -> Any:
        return piece.content

    def transformed(self, piece: InputChunk, transform: Callable[[Any], Any]) -> Any:
        return transform(piece.content)


def _rows_of(table: Any, start: int, stop: int) -> Any:
    """Some rows of a dict of columns, a pandas frame or an Arrow table, to send to a worker."""
    if isinstance(table, dict):
        return {name: column[start:stop] for name, column in table.items()}
    if not isinstance(table, pa.Table):
        return table.iloc[start:stop]
    # pyarrow would pickle a slice with all the rest. `take` copies it, but cannot read views.
    fields = [
        each.with_type(with_small_offsets(each.type)) if "_view" in str(each.type) else each
        for each in table.schema
    ]
    return table[start:stop].cast(pa.schema(fields)).take(np.arange(stop - start))


class PandasInput(_TableInput):
    def __init__(self, frame: Any) -> None:
        self._frame, self.count = frame, len(frame)

    def pieces(self, size: Callable[[], int]) -> Iterator[InputChunk]:
        for piece in super().pieces(size):
            rows = self._frame.iloc[piece.start : piece.start + piece.count]
            yield InputChunk(piece.start, piece.count, _batch_of(rows))

    def everything(self) -> Iterator[tuple[Any, int]]:
        for start in range(0, len(self._frame) or 1, PANDAS_ROWS):
            rows = self._frame.iloc[start : start + PANDAS_ROWS]
            yield rows, len(rows)


class StreamInput(_TableInput):
    """Anything that has `__arrow_c_stream__`."""

    def __init__(self, frame: Any) -> None:
        self.count = len(frame) if hasattr(frame, "__len__") else None
        is_table = isinstance(frame, pa.Table | pa.RecordBatch)
        self._reader = reader_of(with_range_index(frame) if is_table else frame)

    def metadata(self) -> dict[str, Any] | None:
        return noted_metadata(self._reader.schema)

    def _table_of(self, batches: list[Any]) -> Any:
        """Without the schema's notes, as those of pandas hold only for the whole frame."""
        return pa.Table.from_batches(batches, self._reader.schema.remove_metadata())

    def pieces(self, size: Callable[[], int]) -> Iterator[InputChunk]:
        start, held = 0, self._table_of([])
        for batch in self._reader:
            held = pa.concat_tables([held, self._table_of([batch])])
            while len(held) >= (count := size()):
                yield InputChunk(start, count, _batch_of(held.slice(0, count)))
                start, held = start + count, held.slice(count)
        if len(held):
            yield InputChunk(start, len(held), _batch_of(held))

    def everything(self) -> Iterator[tuple[Any, int]]:
        yield self._table_of([]), 0  # which gives the fields if there are no rows
        size = chunk_bytes_for(len(self._reader.schema))
        # A stream's maker may use a batch's memory again, so only a frame's batches can wait.
        least = 0 if self.count is None else size // 2
        for group in in_groups(self._reader, lambda batch: batch.nbytes, least):
            table = self._table_of(group)
            rows = max(1, size * len(table) // (table.nbytes + 1))
            for start in range(0, len(table), rows):
                yield (part := table.slice(start, rows)), len(part)


class HuggingFaceInput(StreamInput):
    """A `datasets.Dataset`, which has Arrow tables but not the stream protocol."""

    def __init__(self, dataset: Any, declared: Declared) -> None:
        dataset = dataset.with_format("arrow").select_columns(dataset.format["columns"])
        self._features, self._declared = dataset.features, declared
        tables = map(_embedded, dataset.iter(HUGGING_FACE_ROWS))
        batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
        super().__init__(pa.RecordBatchReader.from_batches(dataset.features.arrow_schema, batches))
        self.count = len(dataset)

    def native_field(self, name: str) -> Field | None:
        feature = self._features.get(name)
        while hasattr(feature, "feature"):  # a list
            feature = feature.feature
        return Image(orient=True) if type(feature).__name__ == "Image" else None

    def metadata(self) -> dict[str, Any] | None:
        features = self._features.items()
        names = {name: list(each.names) for name, each in features if hasattr(each, "names")}
        return ({"class_names": names} if names else {}) | (super().metadata() or {})

    def everything(self) -> Iterator[tuple[Any, int]]:
        start = 0
        for table, count in super().everything():
            batch = columns_of_frame(table)
            for name, series in batch.items() if count else ():
                try:
                    batch[name] = self._column(series, name)
                except BadValueError as error:
                    raise SchemaError(f"{place(None, start + error.row, name)}: {error}") from None
            yield batch, count
            start += count

    def _column(self, series: Any, name: str) -> Any:
        declared = self._declared.get(name)
        column = column_of_series(series, declared) if is_series(series) else series
        if isinstance(declared, Tensor) and not is_integer(declared.dtype):
            # Its records hold Python's floats, which are rounded to a declared dtype.
            def rounded(values: Any) -> Any:
                return (
                    convert(values, declared.dtype, rounding=True)
                    if values.dtype.kind == "f"
                    else values
                )

            return map_arrays({name: column}, rounded)[name]
        return column if declared else _as_media(column, self._features.get(name))


def _embedded(table: Any) -> Any:
    """With the bytes of the files that it has only the paths of."""
    from datasets.table import embed_table_storage

    return embed_table_storage(table)


def _as_media(column: Any, feature: Any) -> Any:
    """Pictures and sounds keep their stored bytes, under the field that decodes them."""
    if isinstance(column, Nested):
        return Nested(_as_media(column.items, getattr(feature, "feature", None)), column.offsets)
    if not isinstance(column, Blobs) or not getattr(feature, "decode", False):
        return column
    kind = type(feature).__name__
    if kind == "Audio":
        return Blobs(Audio(rate=feature.sampling_rate), column.data, column.valid)
    return Blobs(_image_field(column), column.data, column.valid) if kind == "Image" else column


def _image_field(files: Blobs) -> Field:
    """One that loses no picture's channels, and turns pictures upright as Hugging Face does."""
    found: Field | None = None
    for row, data in enumerate(files):
        try:
            field = data and field_of_picture(open_picture(data))
        except BadValueError as error:
            raise BadValueError(str(error), row) from None
        found = (found and field and widen(found, field)) or found or field
    return (found or Image()).replace(orient=True)


def _batch_of(frame: Any) -> Batch:
    """The frame's rows as a dataset would give them, in memory of their own."""
    batch = columns_of_frame(frame)
    for name, series in batch.items():
        try:
            column = column_of_series(series, None) if is_series(series) else series
        except BadValueError:  # such as nulls among integers, which a transform may fill
            column = pa.array(series).to_pylist()
        kind = getattr(series, "type", None)
        if isinstance(column, np.ndarray) and isinstance(kind, pa.ListType | pa.LargeListType):
            # Lists that happen to be equally long are a Ragged too, like those of other batches.
            field = Tensor(column.dtype, column.shape[1:])
            column = conform(column, field, field.replace(shape=(None, *field.shape[1:])))
        batch[name] = _delivered(column)
    return batch


def _delivered(column: Any) -> Any:
    if isinstance(column, Nested):
        return grouped(_delivered(column.items), column.offsets.copy())
    return list(column) if isinstance(column, Blobs | list) else copy_flat(column)
