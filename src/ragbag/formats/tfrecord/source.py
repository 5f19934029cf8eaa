"""Reading TFRecord files where they lie."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ragbag.cpus import usable_cpus
from ragbag.errors import SchemaError, place
from ragbag.formats.file_set import ReadOptions
from ragbag.formats.files import FileSource
from ragbag.formats.plan import Plan
from ragbag.formats.shard import Shard, Unseen
from ragbag.formats.tfrecord.bind import bind_fields
from ragbag.formats.tfrecord.index import (
    Index,
    index_in_memory,
    is_indexed,
    load_data,
    load_index,
    rescan,
)
from ragbag.formats.tfrecord.infer import declarations_that_fit
from ragbag.formats.tfrecord.kernels.locate import DESCRIPTOR
from ragbag.formats.tfrecord.plan import TFRecordPlan
from ragbag.formats.tfrecord.quick_start import is_complete, later_files_agree
from ragbag.formats.tfrecord.scanner import damage
from ragbag.formats.tfrecord.survey import Survey
from ragbag.kernels.memory import address_of
from ragbag.progress import Progress
from ragbag.schema import Bytes, Field
from ragbag.schema.dtypes import Int64Array
from ragbag.storage.files import File, Summary
from ragbag.storage.threads import in_parallel

THREADED_BYTES = 2**19
"""Indexing a smaller file is mostly Python, which threads only slow down."""

SMALL_BYTES, MANY_FILES = 2**17, 64
"""The indexes of many small files would take longer to keep and find than to make again."""

Result = TypeVar("Result")


@dataclasses.dataclass
class TFRecordShard(Shard):
    offsets: Int64Array

    def distrust(self) -> bool:
        return True  # every read checks


class TFRecordSource(FileSource):
    format = "tfrecord"
    plan: TFRecordPlan

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(files, options)
        self.survey = Survey()
        self.summaries: list[Summary] = []
        self._unused_indexes: dict[int, Index] = {}
        self._index(1 if self._may_start_early() else len(files))
        if len(self.summaries) < len(files) and not self._schema_is_settled():
            self._index(len(files))
        self.plan = self.bind()
        self._add_indexed()
        self.probe()

    def bind(self) -> TFRecordPlan:
        """Plan for the files that have been surveyed."""
        options = self.options
        bound = bind_fields(self.survey, options.fields, self.files[0].name, raw=options.raw)
        return TFRecordPlan(bound, self.survey)

    def make_plan(self, names: Sequence[str]) -> Plan:
        return TFRecordPlan({name: self.plan.bound[name] for name in names}, self.survey)

    def _may_start_early(self) -> bool:
        skip = self.options.skip_corrupt  # what was skipped must be known at once
        return not skip and not all(
            self._is_known(file) or is_indexed(file, skip=skip) for file in self.files[1:]
        )

    def _is_known(self, file: File) -> bool:
        """Whether a file can be added on the word of its manifest."""
        return file.summary is not None and self._waits(file, file.summary)

    def _waits(self, file: File, summary: Summary) -> bool:
        return self.must_wait(file) or not summary.facts or bool(summary.facts["compression"])

    def _schema_is_settled(self) -> bool:
        """Whether the first file, and the user, have said all that the later files could."""
        if self.options.raw:
            return True
        try:
            plan = self.bind()
        except SchemaError:
            return False
        usages = self.survey.usages
        if not all(field.key in usages and usages[field.key].kind for field in plan.bound.values()):
            return False
        declared = self.options.fields
        if declared and all(map(is_complete, declared.values())):
            return True
        return later_files_agree(self.survey, plan.schema, self.files)

    @classmethod
    def summarise(cls, file: File, options: ReadOptions, progress: Progress) -> Summary:
        if not file.inode and not file.is_remote:  # it is still being written, so cache nothing
            return rescan(file, progress)
        return load_index(file, progress, skip=options.skip_corrupt).summary()

    def _index(self, count: int) -> None:
        """Index the next `count` files, several at a time."""
        numbers = range(len(self.summaries), len(self.files))[:count]

        def look_at(number: int) -> Summary:
            file = self.files[number]
            if file.summary and self._is_known(file):
                return file.summary
            index = self._index_of(file, progress)
            summary = index.summary()
            if file.summary and file.summary.digest != summary.digest:
                raise file.changed()
            if not self._waits(file, summary):
                self._unused_indexes[number] = index
            return summary

        with Progress("indexing", sum(self.files[n].size for n in numbers)) as progress:
            summaries = self._for_each(look_at, numbers)
            for number, summary in zip(numbers, summaries, strict=True):
                name = self.files[number].name
                if summary.facts:
                    self.survey.add(name, summary.facts)
                    self.skipped += [damage(name, *note) for note in summary.facts["skipped"]]
                self.summaries.append(summary)

    def _index_of(self, file: File, progress: Progress) -> Index:
        skip = self.options.skip_corrupt
        is_small = file.size <= SMALL_BYTES and not file.is_remote
        is_one_of_many = is_small and len(self.files) >= MANY_FILES
        index = index_in_memory(file, progress, skip=skip) if is_one_of_many else None
        return index or load_index(file, progress, skip=skip)

    def _for_each(self, work: Callable[[int], Result], numbers: range) -> Iterator[Result]:
        """Work on files, in threads where that pays."""
        is_remote = self.files[0].is_remote
        if is_remote or sum(self.files[n].size for n in numbers) >= THREADED_BYTES * len(numbers):
            return in_parallel(work, numbers, remote=is_remote)
        return map(work, numbers)

    def _add_indexed(self) -> None:
        for number in range(len(self.shards), len(self.summaries)):
            summary = self.summaries[number]
            if number in self._unused_indexes:
                self.add(self._shard(self.files[number], self._unused_indexes[number]))
                del self._unused_indexes[number]
            else:
                self.add_summary(summary, is_converted=bool(summary.facts.get("compression")))

    def load(self, number: int, file: File) -> Shard:
        index = self._index_of(file, Unseen())
        shard, known = self._shard(file, index), self.summaries[number]
        if not known.facts:
            return dataclasses.replace(shard, digest=known.digest)
        # The plan was made for the facts that were known.
        return shard if index.facts == known.facts else dataclasses.replace(shard, digest="")

    def _shard(self, file: File, index: Index) -> Shard:
        data, summary = load_data(file, index, skip=self.options.skip_corrupt), index.summary()
        descriptor = np.array((address_of(data), len(data), address_of(index.offsets)), DESCRIPTOR)
        return TFRecordShard(summary.count, summary.digest, descriptor, data, index.offsets)

    def extents(self, shard: Shard, first: int, stop: int) -> list[tuple[int, int]]:
        assert isinstance(shard, TFRecordShard)
        return [(int(shard.offsets[first]), int(shard.offsets[stop]))]

    def add_more(self, *, everything: bool) -> None:
        first = len(self.shards)
        if first == len(self.files):
            return
        self._index(len(self.files) if everything else usable_cpus())
        plan = self.bind()
        if plan.schema != self.plan.schema:
            for file in self.files:  # the next open then sees them all before it settles the fields
                load_index(file, Unseen(), skip=False)
            raise SchemaError(
                f"{place(self.files[first].name)}: from about here on the fields are "
                f"{plan.schema}, but reading began with {self.plan.schema}. All files are indexed "
                "now: open them again to get fields that fit every record."
            )
        self.plan = plan
        self._add_indexed()

    def describe(self) -> list[dict[str, Any]]:
        return [
            facts | {"compression": summary.facts.get("compression")}
            for facts, summary in zip(super().describe(), self.summaries, strict=True)
        ]

    def hints(self) -> dict[str, list[Field]]:
        self.add_all()
        return {
            name: declarations_that_fit(name, self.survey.usages[field.key], self.survey)
            for name, field in self.plan.bound.items()
            if field.reading.field == Bytes() and field.key in self.survey.usages
        }

    def verify(self) -> Iterator[str]:
        def problems_in(number: int) -> list[str]:
            file, summary = self.files[number], self.summaries[number]
            # Reading a plain file checks all of it. A scan is needed only to find each bad place.
            is_plain = not self._waits(file, summary) and not summary.facts["skipped"]
            if is_plain and not any(self.read_through(number)):
                progress.advance(file.size)
                return []
            found = [damage(file.name, *note) for note in rescan(file, progress).facts["skipped"]]
            return found or list(self.read_through(number))

        self.add_all()
        with Progress("verifying", sum(file.size for file in self.files)) as progress:
            for problems in self._for_each(problems_in, range(len(self.files))):
                yield from problems
