"""Reading TFRecord shards as their features.json describes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ragbag.batch.columns import Batch
from ragbag.errors import SchemaError, place
from ragbag.formats.tfds.bind import Binding, bind_leaf
from ragbag.formats.tfds.features import Leaf, leaves_of
from ragbag.formats.tfrecord.backend import TFRecordBackend
from ragbag.formats.tfrecord.bind import bind_fields
from ragbag.formats.tfrecord.feature_stats import FeatureStats
from ragbag.formats.tfrecord.infer import field_keys
from ragbag.formats.tfrecord.locator import TFRecordLocator
from ragbag.progress import Progress
from ragbag.reader.backend import Derive, ReadOptions
from ragbag.schema import Field, Tensor
from ragbag.schema.fields import leaf_of
from ragbag.schema.merge import Declared, cannot_read_as, unknown_field
from ragbag.source import Request
from ragbag.storage.files import File, Summary
from ragbag.storage.threads import in_parallel

CHECKED_AT_ONCE_BYTES = 64 * 2**20
"""A larger split's shards are indexed, and their counts checked, only when they are first read."""


class TFDSBackend(TFRecordBackend):
    """Its files come from `tfds_files`, which gives them their counts and the description."""

    may_start_early = False  # with the counts known, every file is added at once

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        features = (files[0].metadata or {}).get("features")
        for file in files:
            if (file.metadata or {}).get("features") != features:
                raise SchemaError(
                    f"{place(file.name)} has other features than {place(files[0].name)}. Open the "
                    "datasets apart, and join them with rb.concat()."
                )
        self._leaves = {leaf.name: leaf for leaf in leaves_of(features)} if features else {}
        if options.skip_corrupt:  # what is sound has to be counted
            files = [file.replace(summary=None) for file in files]
        super().__init__(files, options)
        self._is_small = sum(file.size for file in files) <= CHECKED_AT_ONCE_BYTES

    def add(self, file: File, summary: Summary) -> int:
        # No read would ever reach a shard that is said to be empty.
        if (self._is_small and not file.is_remote) or (file.size and not summary.count):
            self.load(file, summary, 0)
        return 0

    def _locator(self) -> TFRecordLocator:
        if self.options.raw:
            return super()._locator()
        wanted = self.options.fields or dict.fromkeys(self._names())
        described = {name: self._bind_described(name, field) for name, field in wanted.items()}
        others = self._bind_others({n: field for n, field in wanted.items() if not described[n]})
        bindings = {name: described[name] or others[name] for name in wanted}
        parts = {n: part for each in bindings.values() for n, part in each.parts.items()}
        joins = {name: _derived(each.join) for name, each in bindings.items() if each.join}
        schema = {name: binding.field for name, binding in bindings.items()}
        return TFRecordLocator(parts, FeatureStats(), joins, schema)

    def _names(self) -> list[str]:
        """A feature that ragbag does not know is given as the keys that it is stored under."""
        names = []
        for leaf in self._leaves.values() or [Leaf()]:
            if leaf.item:
                names.append(leaf.name)
                continue
            prefix = leaf.name and f"{leaf.name}/"
            names += [key for key in field_keys(self._all_stats) if f"{key}/".startswith(prefix)]
        return names

    def _bind_described(self, name: str, wanted: Field | None) -> Binding | None:
        leaf = self._leaves.get(name)
        if leaf is None or leaf.item is None:
            return None
        field = wanted or leaf.field
        binding = bind_leaf(leaf, field)
        if binding is None and isinstance(leaf.item, Tensor) and isinstance(leaf_of(field), Tensor):
            raise cannot_read_as(self.files[0].name, name, leaf.field, field)
        return binding

    def _bind_others(self, wanted: Declared) -> dict[str, Binding]:
        """What features.json does not cover is read as in any other TFRecord."""
        if not wanted:
            return {}
        first_keys = field_keys(self._stats_of(self.files[:1]))
        for name, field in wanted.items():
            is_known = name in self._leaves or name in first_keys or not self.options.fields
            if self._leaves and not is_known and field is None:  # say so before a long scan
                raise unknown_field(name, self._leaves, self.files[0].name)
        bound = bind_fields(self._all_stats, wanted, self.files[0].name, raw=False)
        return {name: Binding(each.reading.field, {name: each}) for name, each in bound.items()}

    @cached_property
    def _all_stats(self) -> FeatureStats:
        return self._stats_of(self.files)

    def _stats_of(self, files: Sequence[File]) -> FeatureStats:
        stats = FeatureStats()
        with Progress("indexing", sum(file.size for file in files)) as progress:
            found = in_parallel(lambda file: self.look(file, progress).summary, files)
            for file, summary in zip(files, found, strict=True):
                stats.add(file.name, summary.facts)
        return stats


def _derived(join: Callable[[Batch, Request], Any]) -> Derive:
    return lambda columns, request, records: join(columns, request)
