"""Writing TFRecord files that TensorFlow reads as plain Examples, and that describe themselves."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.blobs import Blobs
from ragbag.batch.columns import Batch, batch_length
from ragbag.batch.flat import split_by_bytes
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, offsets_of, row_holding
from ragbag.errors import BadValueError, LimitError, SchemaError, UsageError, place
from ragbag.formats.sink import Sink, WriteOptions
from ragbag.formats.tfrecord.compression import deflater
from ragbag.formats.tfrecord.infer import NATIVE_KINDS
from ragbag.formats.tfrecord.kernels import encode, example
from ragbag.formats.tfrecord.kernels.framing import FRAME_BYTES
from ragbag.formats.tfrecord.kernels.wire import FIELD_1, FIELD_2, MAX_VARINT_BYTES, SIZED
from ragbag.formats.tfrecord.tag import LIST_SUFFIX, TAG_NAME, format_tag, shape_feature
from ragbag.formats.write_thread import WriteThread
from ragbag.kernels.memory import address_of, struct_row
from ragbag.limits import MAX_TFRECORD_BYTES
from ragbag.reader.compression import WINDOW_BITS
from ragbag.schema import Field, List, Schema, Tensor
from ragbag.schema.dtypes import UINT8, Array, Int64Array
from ragbag.schema.fields import leaf_of
from ragbag.schema.merge import default_needed
from ragbag.storage.publish import PendingFile

STEP_BYTES = 2 * 2**20  # small enough to stay in the CPU's cache from encoding to writing
STEP_BYTES_PER_FIELD = 2**15
HEADERS_PER_ENTRY = 5
SUFFIXES = {".gz": "gzip", ".zlib": "zlib", ".z": "zlib"}


@dataclasses.dataclass
class _Pieces:
    """Encoded values end to end, and the protobuf fields to wrap around each, innermost first."""

    data: Array
    offsets: Int64Array | None
    count: int
    tags: bytes = b""
    tags_if_empty: bytes = b""
    is_repeated: bool = False

    def inside(self, tags: bytes, *, even_if_empty: bool = True) -> _Pieces:
        if_empty = self.tags_if_empty + tags * even_if_empty
        return dataclasses.replace(self, tags=self.tags + tags, tags_if_empty=if_empty)

    def row(self, key: Array | None = None) -> tuple[int, ...]:
        """As the kernels' PIECES."""
        width = self.data.nbytes // (1 if self.is_repeated else max(self.count, 1))
        return struct_row(
            encode.PIECES,
            data=address_of(self.data),
            offsets=0 if self.offsets is None else address_of(self.offsets),
            width=width,
            stride=0 if self.is_repeated else width,
            tags=int.from_bytes(self.tags, "little"),
            tags_if_empty=int.from_bytes(self.tags_if_empty, "little"),
            key=0 if key is None else address_of(key),
            key_size=0 if key is None else len(key),
        )

    def room(self, key_size: int = 0) -> int:
        headers = key_size + HEADERS_PER_ENTRY * encode.MAX_HEADER_BYTES
        return self.data.nbytes * (self.count if self.is_repeated else 1) + self.count * headers

    def grouped(self, groups: Int64Array) -> _Pieces:
        """Each group of values as the items of one list."""
        items = self.inside(bytes([FIELD_1]))
        data, offsets = _room_for(items.room(), items.count)
        row = np.array(items.row(), encode.PIECES)
        encode.wrap_pieces(address_of(row), items.count, address_of(data), address_of(offsets))
        return _Pieces(data[: offsets[-1]], offsets[groups], len(groups) - 1)


def _room_for(size: int, count: int) -> tuple[Array, Int64Array]:
    return buffers.empty((size + encode.SLACK_BYTES,), UINT8), np.empty(count + 1, np.int64)


def _raw(column: Any) -> _Pieces:
    if isinstance(column, Blobs):
        return _raw(column.data)
    if isinstance(column, Ragged):
        return _Pieces(column.values, column.offsets * column.values.itemsize, len(column))
    return _Pieces(column, None, len(column))


def _varints(column: Any) -> _Pieces:
    count, is_ragged = len(column), isinstance(column, Ragged)
    values = column.values if is_ragged else column
    runs = column.offsets if is_ragged else np.arange(count + 1) * (column.size // max(count, 1))
    data, offsets = _room_for(values.size * MAX_VARINT_BYTES, count)
    encode.encode_varints(
        address_of(values), address_of(runs), count, address_of(data), address_of(offsets)
    )
    return _Pieces(data[: offsets[-1]], offsets, count)


def _features(field: Field, column: Any) -> _Pieces:
    """A Feature for each row. An empty list gets no kind, which every TensorFlow parser accepts."""
    if isinstance(field, List):
        values = _raw(column.items).grouped(column.offsets)
        return values.inside(bytes([FIELD_1]), even_if_empty=False)
    kind = (
        NATIVE_KINDS.get(field.dtype, example.BYTES) if isinstance(field, Tensor) else example.BYTES
    )
    values = _varints(column) if kind == example.INT64S else _raw(column)
    return values.inside(bytes([FIELD_1, kind << 3 | SIZED]), even_if_empty=kind == example.BYTES)


def _as_steps(field: Field, column: Any) -> tuple[Field, Nested]:
    """The field of one step, and each record's steps."""
    if isinstance(field, List):
        return field.item, column
    assert isinstance(field, Tensor)
    step = field.replace(shape=field.shape[1:], steps=False)
    if not isinstance(column, Ragged):
        count, steps = column.shape[:2]
        return step, Nested(
            column.reshape(count * steps, *step.shape), np.arange(count + 1) * steps
        )
    counts, shapes = column.shapes[:, 0], column.shapes[:, 1:]
    if not step.varying_axes:
        return step, Nested(column.values.reshape(counts.sum(), *step.shape), offsets_of(counts))
    shapeless = (counts == 0) & shapes[:, step.varying_axes].any(axis=1)
    if shapeless.any():
        problem = "with no steps, a feature list cannot keep the sizes of the other axes."
        raise BadValueError(problem, int(shapeless.argmax()))
    shapes = np.repeat(shapes, counts, axis=0)
    items = Ragged.unchecked(column.values, offsets_of(shapes.prod(1)), shapes, step.shape)
    return step, Nested(items, offsets_of(counts))


def _shapes(column: Any) -> Ragged:
    """For each row, the shapes of all its arrays end to end."""
    groups = np.arange(len(column) + 1)
    while isinstance(column, Nested):
        column, groups = column.items, column.offsets[groups]
    shapes = np.ascontiguousarray(column.shapes)
    return Ragged.unchecked(shapes.reshape(-1), groups * shapes.shape[1], None, (None,))


def _least_bytes(column: Any) -> int:
    """Fewer than a column takes once it is encoded, found without reading its values."""
    while isinstance(column, Nested):
        column = column.items
    if isinstance(column, Blobs):
        return int(column.data.values.nbytes)
    values = column.values if isinstance(column, Ragged) else column
    return int(values.size if values.dtype == np.int64 else values.nbytes)


def _first_null(column: Any) -> int | None:
    """The first row that is, or whose lists hold, a None."""
    if isinstance(column, Nested):
        item = _first_null(column.items)
        return None if item is None else row_holding(column.offsets, item)
    has_nulls = isinstance(column, Blobs) and column.valid is not None
    return int(column.valid.argmin()) if has_nulls else None


def _key_field(name: str) -> Array:
    key = np.frombuffer(name.encode(), UINT8)
    return _Pieces(key, None, 1).grouped(np.arange(2)).data


class TFRecordSink(Sink):
    def __init__(self, folder: Path, name: str, options: WriteOptions) -> None:
        compression = options.compression or SUFFIXES.get(Path(name).suffix.lower())
        if compression is not None and compression not in list(WINDOW_BITS):
            raise UsageError(f"{place(name)}: TFRecord compression is 'gzip' or 'zlib'.")
        if SUFFIXES.get(Path(name).suffix.lower(), compression) != compression:
            raise UsageError(f"{place(name)}: its suffix says that it is not {compression}.")
        if options.metadata:
            raise UsageError(f"{place(name)}: TFRecord has no place for metadata. Write .arrow.")
        super().__init__(folder, name, options)
        self._name, self._describe = name, options.describe
        self._deflater = deflater(str(compression)) if compression else None
        self._given: Schema | None = None
        self._schema: Schema = {}
        self._keys: dict[str, Array] = {}
        self._written = 0
        self._thread = WriteThread()

    def write(self, columns: Batch, schema: Schema) -> None:
        if schema != self._given:
            self._given = dict(schema)
            self._schema = {name: self._as_written(name, field) for name, field in schema.items()}
            self._tag = np.frombuffer(format_tag(self._schema), UINT8)
        step = max(STEP_BYTES, STEP_BYTES_PER_FIELD * len(columns))
        for part in split_by_bytes(columns, step):
            # Only the last record of a part can be large. Encoding would first make room for it.
            if sum(_least_bytes(column[-1:]) for column in part.values()) > MAX_TFRECORD_BYTES:
                raise self._too_large(batch_length(part) - 1)
            records = self._encode(part, self._schema).data
            self._thread.submit(len(records), self._store, records)
            self._written += batch_length(part)

    def _store(self, records: memoryview) -> None:
        self.file.write(self._deflater.compress(records) if self._deflater else records)

    def _as_written(self, name: str, field: Field) -> Field:
        depth = field.depth if isinstance(field, List) else 0
        problem = None
        if name.startswith(TAG_NAME):
            problem = f"names that begin with {TAG_NAME} are reserved. Rename it."
        elif depth > 2:
            problem = "TFRecord nests lists two deep at most. Write .arrow."
        elif field.steps and not (depth or (isinstance(field, Tensor) and field.shape)):
            problem = "steps=True needs a List, or a Tensor with a leading axis."
        if problem:
            raise SchemaError(f"{place(self._name, field=name)}: {problem}")
        return field.replace(steps=True) if depth == 2 else field

    def _encode(self, columns: Batch, schema: Schema) -> Array:
        count = batch_length(columns)
        features: dict[str, _Pieces] = {}
        lists: dict[str, _Pieces] = {}
        for name, field in schema.items():
            column = columns[name]
            if (row := _first_null(column)) is not None:
                raise self._null(row, name, field)
            if field.steps:
                try:
                    field, column = _as_steps(field, column)
                except BadValueError as error:
                    where = place(self._name, self._written + error.row, name)
                    raise SchemaError(f"{where}: {error}") from None
                context = schema.get(name.removesuffix(LIST_SUFFIX))
                key = name.removesuffix(LIST_SUFFIX) if context and not context.steps else name
                lists[key] = _features(field, column.items).grouped(column.offsets)
            else:
                features[name] = _features(field, column)
            if isinstance(leaf := leaf_of(field), Tensor) and leaf.needs_shapes:
                features[shape_feature(name)] = _features(Tensor("int64"), _shapes(column))
        if self._describe:
            tag = _Pieces(self._tag, None, count, is_repeated=True)
            features[TAG_NAME] = tag.inside(bytes([FIELD_1, FIELD_1]))

        entries = [
            (pieces.inside(bytes([FIELD_2])), self._key(name))
            for name, pieces in (*features.items(), *lists.items())
        ]
        rows = np.array([pieces.row(key) for pieces, key in entries], encode.PIECES)
        room = sum(pieces.room(len(key)) for pieces, key in entries)
        records, _ = _room_for(room + count * (FRAME_BYTES + 2 * encode.MAX_HEADER_BYTES), 0)
        status, row, size = encode.write_records(
            address_of(rows), len(features), len(lists), count, address_of(records)
        )
        if status == encode.TOO_LARGE:
            raise self._too_large(row)
        return records[:size]

    def _null(self, row: int, name: str, field: Field) -> SchemaError:
        filling = default_needed(leaf_of(field))
        if isinstance(field, List):
            filling = f"To fill it, declare {field} in fields=, with a default= for its items."
        return SchemaError(
            f"{place(self._name, self._written + row, name)}: it is None, and TFRecord has no "
            f"nulls. {filling} To keep it, write .arrow or .parquet."
        )

    def _too_large(self, row: int) -> LimitError:
        return LimitError(
            f"{place(self._name, self._written + row)}: it is past TFRecord's limit of "
            f"{MAX_TFRECORD_BYTES} bytes. Write .arrow, which has no such limit."
        )

    def _key(self, name: str) -> Array:
        if name not in self._keys:
            self._keys[name] = _key_field(name)
        return self._keys[name]

    def finish(self, schema: Schema) -> PendingFile:
        self._thread.finish()
        if self._deflater:
            self.file.write(self._deflater.flush())
        return self.file

    def abort(self) -> None:
        self._thread.abandon()
        super().abort()
