"""Reading TFRecord files where they lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ragbag.errors import SchemaError
from ragbag.formats.tfrecord.bind import bind_fields
from ragbag.formats.tfrecord.feature_stats import FeatureStats
from ragbag.formats.tfrecord.groups import DtypeGroups
from ragbag.formats.tfrecord.index import (
    RecordIndex,
    index_in_memory,
    is_indexed,
    load_data,
    load_index,
    rescan,
)
from ragbag.formats.tfrecord.infer import declarations_that_fit
from ragbag.formats.tfrecord.kernels.locate import DESCRIPTOR
from ragbag.formats.tfrecord.locator import TFRecordLocator, TFRecordShard
from ragbag.formats.tfrecord.quick_start import is_complete, later_files_agree
from ragbag.formats.tfrecord.scanner import damage
from ragbag.kernels.memory import address_of
from ragbag.progress import Progress, Unseen
from ragbag.reader.backend import Backend, Found, Locator, ReadOptions, Shard
from ragbag.schema import Bytes, Field
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.storage.files import File, Summary

SMALL_BYTES, MANY_FILES = 2**17, 64
"""The indexes of many small files would take longer to keep and find than to make again."""


class Loaded(NamedTuple):
    data: Array
    offsets: Int64Array


class TFRecordBackend(Backend):
    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(files, options)
        self.stats, self._groups = FeatureStats(), DtypeGroups(options.fields)

    def is_quick(self, file: File) -> bool:
        return is_indexed(file, skip=self.options.skip_corrupt)

    def look(self, file: File, progress: Progress) -> Found:
        if not file.inode and not file.is_remote:  # it is still being written, so cache nothing
            return Found(rescan(file, progress))
        index = self._index_of(file, progress)
        is_in_place = not (file.is_remote or index.summary.facts["compression"])
        return Found(index.summary, self._loaded(file, index) if is_in_place else None)

    def _index_of(self, file: File, progress: Progress) -> RecordIndex:
        skip = self.options.skip_corrupt
        is_small = file.size <= SMALL_BYTES and not file.is_remote
        is_one_of_many = is_small and len(self.files) >= MANY_FILES
        index = index_in_memory(file, progress, skip=skip) if is_one_of_many else None
        return index or load_index(file, progress, skip=skip)

    def load(self, file: File, summary: Summary, part: int) -> Loaded:
        index = self._index_of(file, Unseen())
        if index.summary.count != summary.count:
            raise file.miscounted(index.summary.count, summary.count)
        if summary.facts and index.summary.facts != summary.facts:  # the locator relies on them
            raise file.changed()
        return self._loaded(file, index)

    def _loaded(self, file: File, index: RecordIndex) -> Loaded:
        return Loaded(load_data(file, index, skip=self.options.skip_corrupt), index.offsets)

    def shard(self, loaded: Loaded, locator: Locator) -> Shard:
        data, offsets = loaded
        descriptor = np.array((address_of(data), len(data), address_of(offsets)), DESCRIPTOR)
        return TFRecordShard(descriptor, data, offsets)

    def add(self, file: File, summary: Summary) -> int:
        self.stats.add(file.name, summary.facts)
        may_differ = len(self.files) > 1 and not (self.options.raw or self.stats.other)
        return self._groups.add(file.name, summary.facts) if may_differ else 0

    def locators(self) -> list[Locator]:
        if len(self._groups) == 1 or self.stats.other:
            return [self._locator()] * len(self._groups)
        return [*self._groups.locators(self.stats, self.files[0].name)]

    def _locator(self) -> TFRecordLocator:
        options = self.options
        bound = bind_fields(self.stats, options.fields, self.files[0].name, raw=options.raw)
        return TFRecordLocator(bound, self.stats)

    def is_settled(self) -> bool:
        if self.options.raw:
            return True
        try:
            locator = self._locator()
        except SchemaError:
            return False
        usages = self.stats.usages
        if not all(
            field.key in usages and usages[field.key].kind for field in locator.bound.values()
        ):
            return False
        declared = self.options.fields
        if declared and all(map(is_complete, declared.values())):
            return True
        return later_files_agree(self.stats, locator.schema, self.files)

    def has_checksums(self, summary: Summary) -> bool:
        return True

    def skipped(self, file: File, summary: Summary) -> list[str]:
        return [damage(file.name, *note) for note in summary.facts.get("skipped", ())]

    def suggestions(self) -> dict[str, list[Field]]:
        locator, usages = self.locators()[0], self.stats.usages
        assert isinstance(locator, TFRecordLocator)
        return {
            name: declarations_that_fit(name, usages[field.key], self.stats)
            for name, field in locator.bound.items()
            if field.reading.field == Bytes() and field.key in usages
        }

    def problems(self, file: File, summary: Summary, reading: Iterator[str]) -> list[str]:
        # Reading a plain file checks all of it. A scan is needed only to find each bad place.
        facts = summary.facts
        if facts and not (file.is_remote or facts["compression"] or facts["skipped"]):
            errors = list(reading)
            return errors and (self.skipped(file, rescan(file, Unseen())) or errors)
        return self.skipped(file, rescan(file, Unseen())) or list(reading)
