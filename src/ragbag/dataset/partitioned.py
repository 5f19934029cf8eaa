"""Files, with the fields that their folders' names give."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ragbag.batch.columns import Batch, split_batch, take_rows
from ragbag.dataset.views import View
from ragbag.errors import Error
from ragbag.reader.backend import ReadOptions
from ragbag.reader.file_source import FileSource
from ragbag.reader.partitions import Partition, partition_of, partition_texts
from ragbag.schema import Schema
from ragbag.source import Change, Facts, Request, Source
from ragbag.storage.files import File


def with_partitions(
    open_files: Callable[[Sequence[File], ReadOptions], FileSource],
    files: Sequence[File],
    options: ReadOptions,
) -> Source:
    def is_stored(name: str) -> bool:
        try:
            open_files(files[:1], options.replace(fields={name: None}, refuse_nulls=False))
        except Error:  # any other fault than the lack of that field shows again below
            return False
        return True

    names, declared = list(partition_texts(files)), options.fields
    if declared:
        names = [name for name in names if name in declared and not is_stored(name)]
    if not names:
        return open_files(files, options)
    stored = {name: field for name, field in (declared or {}).items() if name not in names}
    is_unread = bool(declared and not stored)  # then its nulls are of no concern
    own = options.replace(
        fields=stored or None, refuse_nulls=options.refuse_nulls and not is_unread
    )
    source = open_files(files, own)
    partitions = {
        name: partition_of(name, texts, declared[name] if declared else None, source.files)
        for name, texts in partition_texts(source.files).items()
        if (name in names if declared else name not in source.schema)
    }
    return Partitioned(source, partitions, list(declared or (*source.schema, *partitions)))


class Partitioned(View):
    inner: FileSource

    def __init__(
        self, inner: FileSource, partitions: dict[str, Partition], names: list[str]
    ) -> None:
        super().__init__(inner)
        self._partitions, self._names = partitions, names

    @property
    def schema(self) -> Schema:
        fields = self.inner.schema | {name: each.field for name, each in self._partitions.items()}
        return {name: fields[name] for name in self._names}

    @property
    def facts(self) -> Facts:
        inner = self.inner.facts
        return inner.replace(layout=None, can_slice=inner.can_slice and not self._partitions)

    def read(self, request: Request) -> list[Batch]:
        files = self.inner.file_numbers(request.indices)
        added = {name: take_rows(each.values, files) for name, each in self._partitions.items()}
        batches = split_batch(added, request.bounds) if added else [{} for _ in request.bounds[1:]]
        if not set(self._names) <= added.keys():
            stored = self.inner.read(request)
            batches = [own | more for own, more in zip(stored, batches, strict=True)]
        # Padding has added fields of its own, which come last.
        return [{name: batch[name] for name in self._names} | batch for batch in batches]

    def rebuilt(self, change: Change) -> Source:
        names = list(change.names or self._names)
        partitions = {name: each for name, each in self._partitions.items() if name in names}
        stored = [name for name in names if name not in partitions]
        inner = self.inner.rebuilt(change.replace(names=(change.names and stored) or None))
        is_same = inner is self.inner and names == self._names
        return self if is_same else Partitioned(inner, partitions, names)
