"""Reading TFRecord files where they lie."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.cpus import usable_cpus
from ragbag.errors import SchemaError, place
from ragbag.formats.files import FileSource, Plan, ReadOptions, Shard
from ragbag.formats.shard import Unseen
from ragbag.formats.tfrecord.bind import bind_fields
from ragbag.formats.tfrecord.index import Index, is_indexed, load_data, load_index, rescan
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
            return rescan(file, progress).summary()
        return load_index(file, progress, skip=options.skip_corrupt).summary()

    def _index(self, count: int) -> None:
        """Index the next `count` files, several at a time."""
        numbers = range(len(self.summaries), len(self.files))[:count]

        def look_at(number: int) -> Summary:
            file = self.files[number]
            if file.summary and self._is_known(file):
                return file.summary
            index = load_index(file, progress, skip=self.options.skip_corrupt)
            summary = index.summary()
            if file.summary and file.summary.digest != summary.digest:
                raise file.changed()
            if not self._waits(file, summary):
                self._unused_indexes[number] = index
            return summary

        size, is_remote = sum(self.files[n].size for n in numbers), self.files[0].is_remote
        with Progress("indexing", size) as progress:
            summaries = in_parallel(look_at, numbers, remote=is_remote)
            if not is_remote and size < THREADED_BYTES * len(numbers):
                summaries = map(look_at, numbers)
            for number, summary in zip(numbers, summaries, strict=True):
                name = self.files[number].name
                if summary.facts:
                    self.survey.add(name, summary.facts)
                    self.skipped += [damage(name, *note) for note in summary.facts["skipped"]]
                self.summaries.append(summary)

    def _add_indexed(self) -> None:
        for number in range(len(self.shards), len(self.summaries)):
            summary = self.summaries[number]
            if number in self._unused_indexes:
                self.add(self._shard(self.files[number], self._unused_indexes[number]))
                del self._unused_indexes[number]
            else:
                self.add_summary(summary, is_converted=bool(summary.facts.get("compression")))

    def load(self, number: int, file: File) -> Shard:
        index = load_index(file, Unseen(), skip=self.options.skip_corrupt)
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
            self._index(len(self.files))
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
        is_sound = True
        with Progress("verifying", sum(file.size for file in self.files)) as progress:
            scans = in_parallel(lambda file: rescan(file, progress), self.files)
            for file, index in zip(self.files, scans, strict=True):
                for note in index.facts["skipped"]:
                    is_sound = False
                    yield damage(file.name, *note)
        if is_sound:
            yield from super().verify()
