"""Reading TFRecord files where they lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.cpus import usable_cpus
from ragbag.errors import SchemaError, place
from ragbag.formats.files import FileSource, Plan, ReadOptions, Shard, in_parallel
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
from ragbag.storage.files import File


class TFRecordSource(FileSource):
    format = "tfrecord"
    plan: TFRecordPlan

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(files, options)
        self.survey = Survey()
        self.indexes: list[Index] = []
        self._index(1 if self._may_start_early() else len(files))
        if len(self.indexes) < len(files) and not self._schema_is_settled():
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
        return not skip and not all(is_indexed(file, skip=skip) for file in self.files[1:])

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

    def _index(self, count: int) -> None:
        """Index the next `count` files, several at a time."""
        files = self.files[len(self.indexes) :][:count]
        skip = self.options.skip_corrupt
        with Progress("indexing", sum(file.size for file in files)) as progress:
            indexes = in_parallel(lambda file: load_index(file, progress, skip=skip), files)
            for file, index in zip(files, indexes, strict=True):
                self.survey.add(file.name, index.facts)
                self.skipped += [damage(file.name, *note) for note in index.facts["skipped"]]
                self.indexes.append(index)

    def _add_indexed(self) -> None:
        for number in range(len(self.shards), len(self.indexes)):
            index = self.indexes[number]
            data = load_data(self.files[number], index, skip=self.options.skip_corrupt)
            descriptor = np.array(
                (address_of(data), len(data), address_of(index.offsets)), DESCRIPTOR
            )
            self.add(Shard(len(index.offsets) - 1, str(index.facts["digest"]), descriptor, data))

    def add_more(self, *, everything: bool) -> None:
        first = len(self.shards)
        if first == len(self.files):
            return
        self._index(len(self.files) if everything else usable_cpus())
        plan = self.bind()
        if plan.schema != self.plan.schema:
            self._index(len(self.files))
            raise SchemaError(
                f"{place(self.files[first].name)}: from about here on the fields are {plan.schema}, "
                f"but reading began with {self.plan.schema}. All files are indexed now: open them "
                "again to get fields that fit every record."
            )
        self.plan = plan
        self._add_indexed()

    def describe(self) -> list[dict[str, Any]]:
        return [
            facts | {"compression": index.facts["compression"]}
            for facts, index in zip(super().describe(), self.indexes, strict=True)
        ]

    def hints(self) -> dict[str, list[Field]]:
        len(self)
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
