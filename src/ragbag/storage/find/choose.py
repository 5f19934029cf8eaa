"""From the files that lie under a path to those that are read: one kind, and one split."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ragbag.errors import Error
from ragbag.storage.files import File
from ragbag.storage.find import splits
from ragbag.storage.find.file_group import SEPARATOR, AdjacentFiles, FileGroup
from ragbag.storage.find.kinds import SHARDS, UNKNOWN, Kind
from ragbag.storage.find.numbering import natural
from ragbag.storage.find.splits import Label, Labels
from ragbag.storage.find.walk import Group, own_labels
from ragbag.storage.location import Location

TABLE = re.compile(r"metadata\.(csv|jsonl|parquet)")
"""Beside pictures or sounds, it gives their other fields."""


class Item(NamedTuple):
    """A file or, of files that are a record each, a run that shares its labels."""

    group: Group
    joined_names: str
    labels: Labels

    @property
    def path(self) -> str:
        return self.group.branch.prefix + self.joined_names.partition(SEPARATOR)[0]


class Candidates:
    """The files under one path."""

    def __init__(self, root: Location, groups: Iterable[Group]) -> None:
        self.root, self.groups = root, list(groups)
        self.tables: list[File] = []
        if any(group.kind.is_one_record for group in self.groups):
            self._set_tables_apart()

    def _set_tables_apart(self) -> None:
        for group in self.groups:
            if not group.kind.is_one_record and "metadata." in group.joined_names:
                names = group.names
                self.tables += [group.file(name) for name in names if TABLE.fullmatch(name)]
                group.joined_names = SEPARATOR.join(n for n in names if not TABLE.fullmatch(n))
        self.groups = [group for group in self.groups if group.joined_names or group.failure]

    def by_kind(self) -> Iterator[list[Group]]:
        """The files of each kind, beginning with the kind that is most likely meant."""
        kinds: dict[Kind, list[Group]] = collections.defaultdict(list)
        for group in self.groups:
            kinds[group.kind].append(group)
        # Record files are chosen together, so that the caller can refuse two formats of them. But
        # a format that lies only deeper than the rest is usually their source, or a copy of them.
        records = [group for group in self.groups if group.kind.weight == SHARDS.weight]
        if records:
            top = min(group.branch.prefix.count("/") for group in records)
            upper = {group.kind for group in records if group.branch.prefix.count("/") == top}
            yield [group for group in records if group.kind in upper or group.kind == SHARDS]
        scores = {kind: kind.weight * sum(map(len, groups)) for kind, groups in kinds.items()}
        counted = [kind for kind in kinds if 0 < kind.weight < SHARDS.weight]
        for kind in sorted(counted, key=lambda k: (-scores[k], -_first_size(kinds[k]), k.name)):
            yield kinds[kind]
        if list(kinds) == [UNKNOWN]:  # the caller can tell what is wrong with them
            yield kinds[UNKNOWN]

    def items(self, groups: list[Group]) -> list[Item]:
        if groups[0].kind.is_one_record:
            return self._runs(groups)
        items = []
        for _, run in itertools.groupby(groups, lambda g: (g.branch.prefix, g.labels is None)):
            alike = list(run)
            own = [
                Item(group, name, group.branch.labels + own_labels(group, name))
                for group in alike
                for name in group.names
            ]
            if len({group.kind for group in alike}) > 1:  # one folder's files of several formats
                own.sort(key=lambda item: natural(item.joined_names))
            items += own
        return items

    def name_splits(self) -> bool:
        """Whether the names of the likeliest files point to any split."""
        groups = next(self.by_kind(), None)
        return groups is not None and any(map(splits.is_elsewhere, self.items(groups)))

    def _runs(self, groups: list[Group]) -> list[Item]:
        """A class or a picture may be called bullet_train, so only the outermost name counts."""
        labelled = sum(bool(group.branch.labels) for group in groups)
        if labelled > (len(groups) // 2 if splits.word_in(self.root.base_name) else 0):
            return [Item(group, group.joined_names, group.branch.labels[:1]) for group in groups]
        if labelled or not _are_mostly_labelled(groups):
            return [Item(group, group.joined_names, ()) for group in groups]
        return [
            Item(group, SEPARATOR.join(names), (Label(word, word),) if word else ())
            for group in groups
            for word, names in itertools.groupby(group.names, splits.word_in)
        ]

    def files(self, items: list[Item]) -> list[File]:
        kind = items[0].group.kind
        if not kind.is_one_record:
            return [item.group.file(item.joined_names) for item in items]
        runs = [AdjacentFiles(i.group.branch.prefix, i.joined_names, i.group.files) for i in items]
        folders = {""} | {above for run in runs for above in _folders_above(run.prefix)}
        tables = [table for table in self.tables if table.relative.rpartition("/")[0] in folders]
        return [FileGroup.of(self.root, kind.name, runs, tables)]


def _folders_above(prefix: str) -> Iterator[str]:
    return itertools.accumulate(prefix.split("/")[:-1], "{}/{}".format)


def _are_mostly_labelled(groups: list[Group]) -> bool:
    words = sum(splits.count_words(group.joined_names) for group in groups)
    return 2 * words >= sum(map(len, groups))


def _first_size(groups: list[Group]) -> int:
    try:
        return groups[0].file(groups[0].joined_names.partition(SEPARATOR)[0]).size
    except Error:  # a broken link matters only if it is read
        return 0
