"""Reading folders in which each file is a record. Nothing is mapped, so nothing is gathered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.gather import Fault, Gather
from ragbag.errors import BadValueError, Error, SchemaError, UsageError, place
from ragbag.formats.media_folder.classes import UNLABELLED, classes_of
from ragbag.formats.media_folder.members import FolderFiles
from ragbag.formats.media_folder.tables import MetadataTable
from ragbag.formats.media_suffixes import media_type
from ragbag.kernels.status import OK
from ragbag.progress import Progress
from ragbag.reader.backend import Backend, Derive, Found, Locator, Place, ReadOptions, Shard
from ragbag.reader.decode import decoder
from ragbag.reader.file_source import FileSource
from ragbag.schema import Audio, Bytes, Field, Image, Schema, Tensor, Text
from ragbag.schema.dtypes import Array, Int64Array, convert
from ragbag.schema.media import Media
from ragbag.schema.merge import cannot_read_as, default_needed, unknown_field
from ragbag.schema.native import with_native_options
from ragbag.source import Request
from ragbag.storage.files import File, Summary
from ragbag.storage.find import FileGroup

PATH, LABEL = "path", "label"
TABLE_PREFIX = "metadata/"
"""Sets a table's column apart from one of the folder's own fields that has its name."""


class FolderBackend(Backend):
    may_start_early = False
    checks_lazily = True

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        if options.raw:
            raise UsageError(f"{place(files[0].name)}: raw=True is for TFRecord files.")
        super().__init__(files, options)
        groups = [file for file in files if isinstance(file, FileGroup)]
        if bare := [file for file in files if not isinstance(file, FileGroup)]:
            raise UsageError(f"{place(bare[0].name)}: give the folder that it lies in.")
        self.members = FolderFiles(groups)
        self._table = self._classes = None
        if any(group.tables for group in groups):
            self._table = MetadataTable(self.members, skip_corrupt=options.skip_corrupt)
        else:
            self._classes = classes_of(groups)
        counts = self._table.counts if self._table else np.diff(self.members.firsts).tolist()
        self._counts = {group.key: count for group, count in zip(groups, counts, strict=True)}
        found = self._table.files if self._table else {"": np.arange(self.members.firsts[-1])}
        self.media = {name or self._own_name(each): each for name, each in found.items()}
        """For each field of pictures or sounds, the number of each record's file."""

    def _type_of(self, numbers: Int64Array) -> type[Image | Audio]:
        return media_type(self.members.path(int(numbers[0]) if len(numbers) else 0)) or Image

    def _own_name(self, numbers: Int64Array) -> str:
        return self._type_of(numbers).__name__.lower()

    def look(self, file: File, progress: Progress) -> Found:
        digest = file.version + (self._table.fingerprint if self._table else "")
        return Found(Summary(self._counts[file.key], digest, 0, {}), file)

    def add(self, file: File, summary: Summary) -> int:
        return 0

    def is_quick(self, file: File) -> bool:
        return True

    def load(self, file: File, summary: Summary, part: int) -> Any:
        return file

    def shard(self, loaded: Any, locator: Locator) -> Shard:
        return Shard(np.zeros(1, np.int64), np.zeros(0, np.uint8), None)

    def skipped(self, file: File, summary: Summary) -> list[str]:
        return self._table.skipped if self._table and file is self.files[0] else []

    def metadata(self, summary: Summary) -> dict[str, Any]:
        if self._classes:
            return {"class_names": {LABEL: self._classes.names}}
        return self._table.metadata if self._table else {}

    def locators(self) -> list[Locator]:
        own = [*self.media, PATH, *([LABEL] if self._classes else [])]
        columns = self._table.columns if self._table else []
        in_table = {TABLE_PREFIX + name if name in own else name: name for name in columns}
        wanted = self.options.fields or dict.fromkeys([*own, *in_table])
        for name, field in wanted.items():
            has_default = self._table and field is not None and field.default is not None
            if name not in own and name not in in_table and not has_default:
                raise unknown_field(name, [*own, *in_table], self.files[0].name)
        found = {name: self._own_field(name, wanted[name]) for name in wanted if name in own}
        if self._table and (names := {n: in_table.get(n, n) for n in wanted if n not in own}):
            fields = {column: wanted[name] for name, column in names.items()}
            source = self._table.open(fields, refuse_nulls=not self._table.has_other_rows)
            for name, column in names.items():
                derive = functools.partial(_from_table, source, self._table.rows, names, name)
                found[name] = source.schema[column], derive
        schema = {name: found[name][0] for name in wanted}
        return [FolderLocator(self, {name: found[name][1] for name in wanted}, schema)]

    def _own_field(self, name: str, wanted: Field | None) -> tuple[Field, Derive]:
        stored: Field
        if name in self.media:
            # Pictures are turned upright, as by Hugging Face's imagefolder and by any viewer.
            stored = Image(orient=True) if self._type_of(self.media[name]) is Image else Audio()
            field = with_native_options(wanted or stored, stored)
            if isinstance(field, Media | Bytes):
                return field, functools.partial(self._read_files, field, self.media[name])
        elif name == PATH:
            field, stored, numbers = wanted or Text(), Text(), next(iter(self.media.values()))
            if field == stored:
                return field, _by_index(
                    lambda at: list(map(self.members.path, numbers[at].tolist()))
                )
        else:
            field, stored = wanted or Tensor("int64"), Tensor("int64")
            if field == Text():
                labels = self._labels(field)
                return field, _by_index(lambda indices: labels[indices].tolist())
            if isinstance(field, Tensor) and not field.shape:
                return field, _by_index(self._labels(field).take)
        raise cannot_read_as(self.files[0].name, name, stored, field)

    def _labels(self, field: Field) -> Array:
        """Each record's class, as its number or as its name."""
        assert self._classes is not None
        names, labels = self._classes
        where = place(self.files[0].name, field=LABEL)
        if not isinstance(field, Tensor):
            return np.array([*names, field.default], object)[labels]  # UNLABELLED is the last
        is_loose = labels == UNLABELLED
        if is_loose.any() and field.default is None and self.options.refuse_nulls:
            first = self.members.path(int(is_loose.argmax()))
            raise SchemaError(
                f"{where}: {is_loose.sum():,} file(s), such as {first!r}, lie outside the "
                f"subfolders that give the rest their class. Move them, or leave the field out "
                f"with fields=. {default_needed(field)}"
            )
        try:
            numbers = convert(np.arange(len(names)), field.dtype)
        except BadValueError as error:
            raise SchemaError(f"{where}: {error}") from None
        default = np.array(UNLABELLED) if field.default is None else field.default_array()
        return np.append(numbers, default.astype(field.dtype))[labels]

    def _read_files(
        self, field: Field, numbers: Int64Array, columns: Batch, request: Request, _: object
    ) -> Any:
        as_views = isinstance(field, Image) and not request.encoded  # decoding keeps none of them
        files = self.members.read(numbers[request.indices].tolist(), as_views=as_views)
        decode = decoder(field, Bytes())
        return decode(files, request) if decode else files

    def where(self, index: int, field: str | None) -> str:
        numbers = self.media.get(field or "", next(iter(self.media.values())))
        return place(self.members.name(int(numbers[index])), index, field)


class FolderLocator(Locator):
    """Every field is derived from the records' numbers."""

    def __init__(self, backend: FolderBackend, derived: dict[str, Derive], schema: Schema) -> None:
        super().__init__({}, derived, schema)
        self._backend = backend

    def locate(self, gather: Gather, shards: int, indices: int, rows: int, count: int) -> int:
        return OK

    def explain(self, status: int, fault: Fault, where: Place) -> Error:
        raise AssertionError("nothing is gathered, so nothing fails")

    def only(self, name: str) -> Locator:
        return self

    def map_files(self, name: str, indices: Int64Array) -> Iterable[memoryview] | None:
        numbers = self._backend.media.get(name)
        return None if numbers is None else self._backend.members.mapped(numbers[indices].tolist())


def _by_index(column_of: Callable[[Int64Array], Any]) -> Derive:
    return lambda columns, request, records: column_of(request.indices)


def _from_table(
    table: FileSource,
    rows: Int64Array,
    names: dict[str, str],
    name: str,
    columns: Batch,
    request: Request,
    records: Iterator[tuple[Shard, int]],
) -> Any:
    """The first of the table's fields that is asked for reads them all."""
    if name not in columns:
        whole = request.replace(indices=rows[request.indices], bounds=(0, len(request.indices)))
        batch = table.read(whole.replace(pad=False))[0]
        columns |= {own: batch[column] for own, column in names.items()}
    return columns[name]
