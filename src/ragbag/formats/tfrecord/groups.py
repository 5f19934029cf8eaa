"""Files that store a field in different dtypes. Each group of like files gets its own locator."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

from ragbag.formats.tfrecord.bind import Binder, Bound
from ragbag.formats.tfrecord.feature_stats import FeatureStats
from ragbag.formats.tfrecord.infer import NATIVE_DTYPES, field_keys
from ragbag.formats.tfrecord.locator import TFRecordLocator
from ragbag.formats.tfrecord.tag import parse_tag
from ragbag.schema import Field, Tensor
from ragbag.schema.dtypes import DType
from ragbag.schema.fields import leaf_of
from ragbag.schema.merge import Declared, disagreement, widen_dtypes

FileFacts = tuple[str, dict[str, Any]]
"""A file's name, and what scanning learned about it."""


@dataclasses.dataclass
class _Group:
    dtypes: dict[str, DType] = dataclasses.field(default_factory=dict)
    files: list[FileFacts] = dataclasses.field(default_factory=list)


class DtypeGroups:
    """Sorts files into as few groups as have one dtype for each wanted field. Usually that is 1."""

    def __init__(self, declared: Declared | None) -> None:
        self._declared, self._groups = declared, [_Group()]
        self._numbers: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._groups)

    def add(self, file: str, facts: dict[str, Any]) -> int:
        """Returns the number of the file's group."""
        kinds = frozenset((name, space, words[0]) for name, space, words in facts["keys"])
        signature = kinds, *facts["tags"]  # files that share it have the same dtypes
        if signature not in self._numbers:
            self._numbers[signature] = self._join(self._dtypes_in(_stats_of([(file, facts)])))
        number = self._numbers[signature]
        self._groups[number].files.append((file, facts))
        return number

    def _dtypes_in(self, stats: FeatureStats) -> dict[str, DType]:
        kinds = {name: stats.usages[key].kind for name, key in field_keys(stats).items()}
        dtypes = {
            name: NATIVE_DTYPES[kind] for name, kind in kinds.items() if kind in NATIVE_DTYPES
        }
        for tag, file in stats.tags.items():
            for name, field in parse_tag(tag, file).items():
                if isinstance(leaf := leaf_of(field), Tensor):
                    dtypes[name] = leaf.dtype
        return {name: dtypes[name] for name in self._declared or dtypes if name in dtypes}

    def _join(self, dtypes: dict[str, DType]) -> int:
        for number, group in enumerate(self._groups):
            if all(group.dtypes.get(name, dtype) == dtype for name, dtype in dtypes.items()):
                group.dtypes |= dtypes
                return number
        self._groups.append(_Group(dtypes))
        return len(self._groups) - 1

    def locators(self, stats: FeatureStats, file: str) -> list[TFRecordLocator]:
        """One for each group. `stats` are those of all the files, for which `file` stands."""
        whole = Binder(stats, file)
        binders = [Binder(_stats_of(group.files), group.files[0][0]) for group in self._groups]
        bound: list[dict[str, Bound]] = [{} for _ in binders]
        for name, wanted in (self._declared or dict.fromkeys(whole.keys)).items():
            if len({group.dtypes[name] for group in self._groups if name in group.dtypes}) > 1:
                holders = [binder for binder in binders if binder.knows_type_of(name)]
                widest = wanted or _widest(name, holders)
                found = {binder: binder.bind(name, wanted, widest) for binder in holders}
            else:
                found = {whole: whole.bind(name, wanted)}
            for fields, binder in zip(bound, binders, strict=True):
                fields[name] = found.get(binder) or next(iter(found.values()))
        return list(map(TFRecordLocator, bound, [binder.stats for binder in binders]))


def _stats_of(files: list[FileFacts]) -> FeatureStats:
    stats = FeatureStats()
    for file, facts in files:
        stats.add(file, facts)
    return stats


def _widest(name: str, binders: list[Binder]) -> Field:
    widest, *others = (binder.bind(name, None).reading.field for binder in binders)
    for binder, field in zip(binders[1:], others, strict=True):
        wider = widen_dtypes(widest, field)
        if wider is None:
            raise disagreement(binder.file, name, field, widest)
        widest = wider
    return widest
