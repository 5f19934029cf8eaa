"""Many files that are a record each, such as pictures, without an object for each."""

from __future__ import annotations

import bisect
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self, overload

import numpy as np

from ragbag.storage.files import File
from ragbag.storage.location import Location

SEPARATOR = "\0"
"""No file system allows it in a name."""


class AdjacentFiles(NamedTuple):
    """Files of one folder that follow each other."""

    prefix: str
    """The folder's path from the root, with a slash at its end."""

    names: str
    """Joined by SEPARATOR."""

    listed: Mapping[str, File] | None
    """Kept for a remote folder, where asking about a file again would take a request."""


class Paths(Sequence[str]):
    """Paths from a root, at little more than a byte for each character of a name."""

    def __init__(self, runs: list[AdjacentFiles]) -> None:
        self.runs = runs
        lengths = [np.fromiter(map(len, run.names.split(SEPARATOR)), np.int64) for run in runs]
        self._ends = [np.cumsum(each + len(SEPARATOR)) for each in lengths]
        self._firsts = [0, *itertools.accumulate(map(len, lengths))]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __iter__(self) -> Iterator[str]:
        for run in self.runs:
            yield from map(run.prefix.__add__, run.names.split(SEPARATOR))

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        run, name = self.find(index)
        return run.prefix + name

    def find(self, index: int) -> tuple[AdjacentFiles, str]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._firsts, index) - 1
        run, ends, own = self.runs[number], self._ends[number], index - self._firsts[number]
        return run, run.names[ends[own - 1] if own else 0 : ends[own] - len(SEPARATOR)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileGroup(File):
    """It stands for all of them. Its name is their root's, and its format their kind's."""

    root: Location = dataclasses.field(repr=False)
    paths: Paths = dataclasses.field(repr=False)

    tables: list[File] = dataclasses.field(repr=False)
    """The metadata.csv, .jsonl or .parquet files that describe them."""

    @classmethod
    def of(cls, root: Location, format: str, runs: list[AdjacentFiles], tables: list[File]) -> Self:
        digest = hashlib.sha256()
        for run in runs:
            digest.update(os.fsencode(f"{run.prefix}{SEPARATOR}{run.names}{SEPARATOR * 2}"))
        version = digest.hexdigest()
        group = cls(
            root.name, 0, "", version, format=format, root=root, paths=Paths(runs), tables=[]
        )
        return group.with_tables(tables)

    @classmethod
    def of_files(cls, first: Location, format: str, files: list[File]) -> Self:
        """Of files that were named one by one. Their root is the deepest folder above them all."""
        levels = zip(*(file.name.split("/")[:-1] for file in files), strict=False)
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)
        start = "".join(f"{parts[0]}/" for parts in shared)
        root = first.parent
        while len(root.name) > len(start) and root.parent.name != root.name:
            root = root.parent
        listed: list[tuple[str, dict[str, File]]] = []
        for file in files:
            folder, _, name = file.name.rpartition("/")
            # Web URLs that differ only in their queries have one name, but are different files.
            if not listed or listed[-1][0] != folder or name in listed[-1][1]:
                listed.append((folder, {}))
            listed[-1][1][name] = file
        runs = [
            AdjacentFiles(f"{folder}/".removeprefix(start), SEPARATOR.join(run), run)
            for folder, run in listed
        ]
        return cls.of(root, format, runs, [])

    def with_tables(self, tables: list[File]) -> Self:
        key = "|".join([self.name, self.version, *(table.key for table in tables)])
        return self.replace(key=key, tables=tables)

    def member(self, index: int) -> File:
        run, name = self.paths.find(index)
        path = run.prefix + name
        file = (self.root / path).file() if run.listed is None else run.listed[name]
        return file.replace(relative=path)

    def refreshed(self) -> Self:
        return self
