"""metadata.csv and its like, as Hugging Face has them: each row is a record, and names its file."""

from __future__ import annotations

import posixpath
import unicodedata
import warnings
from collections.abc import Mapping

import numpy as np

from ragbag.errors import NotFoundError, SchemaError, place
from ragbag.formats.media_folder.members import FolderFiles
from ragbag.formats.media_suffixes import media_type
from ragbag.formats.registry import formats_of
from ragbag.reader.backend import ReadOptions
from ragbag.reader.file_source import FileSource
from ragbag.schema import Text
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import Declared
from ragbag.source import Request
from ragbag.storage.files import File
from ragbag.storage.find import FileGroup

FILE_NAME = "file_name"

ELSEWHERE, MISSING = -1, -2
"""In place of a file's number: it is in another split or outside the pattern, or it is nowhere."""


class MetadataTable:
    """The rows that describe these files, and the files that each row names."""

    def __init__(self, members: FolderFiles, *, skip_corrupt: bool) -> None:
        self._members = members
        self._files = [table for group in members.groups for table in group.tables]
        self._format, *others = formats_of(self._files)
        if set(others) - {self._format}:
            shown = ", ".join(place(file.name) for file in self._files)
            raise SchemaError(f"the tables {shown} differ in format. Keep one kind of them.")
        whole = self.open(None, refuse_nulls=False)
        self.fingerprint = whole.facts.fingerprint()
        self.metadata = whole.facts.metadata()
        self.columns = [name for name in whole.schema if not f"_{name}".endswith(f"_{FILE_NAME}")]
        naming = sorted(whole.schema.keys() - self.columns, key=lambda n: (n != FILE_NAME, n))
        if not naming:
            raise SchemaError(
                f"{place(self._files[0].name)}: it has no column {FILE_NAME!r}, but only "
                f"{self.columns}. Give that name to the column that has each file's path or, to "
                "read the files without this table, give the table another name."
            )
        self.skipped: list[str] = []
        names = self.open(dict.fromkeys(naming, Text()))
        numbers, owners = self._look_up(names, skip_corrupt=skip_corrupt)
        self.rows = np.flatnonzero((numbers >= 0).all(0))
        self.has_other_rows = len(self.rows) < len(names)
        self.counts = np.bincount(owners[self.rows], minlength=len(members.groups)).tolist()
        """The records of each group."""

        self.files = {
            name.removesuffix(FILE_NAME)[:-1]: n[self.rows]
            for name, n in zip(naming, numbers, strict=True)
        }
        """By what comes before `_file_name` in a column's name, each record's file's number."""

        self._warn_of_unnamed(numbers)

    def open(self, fields: Declared | None, *, refuse_nulls: bool = True) -> FileSource:
        return self._format.source(self._files, ReadOptions(fields, refuse_nulls=refuse_nulls))

    def _look_up(self, names: FileSource, *, skip_corrupt: bool) -> tuple[Int64Array, Int64Array]:
        """For each column the files' numbers, and for each row the number of its group."""
        numbers = np.empty((len(names.schema), len(names)), np.int64)
        counts = iter([summary.count for summary in names.list.summaries])
        owners, first = np.empty(len(names), np.int64), 0
        for owner, group in enumerate(self._members.groups):
            finder = _Finder(self._members, group, self._members.firsts[owner])
            for table in group.tables:
                rows = np.arange(first, first := first + next(counts))
                owners[rows] = owner
                named = names.read(Request.for_batch(rows))[0]
                found = finder.numbers_of(table, list(named.values()))
                numbers[:, rows] = found
                for column, row in np.argwhere(found == MISSING).tolist():
                    name = list(named)[column]
                    self.skipped.append(
                        _no_such_file(place(table.name, row, name), named[name][row])
                    )
                    if not skip_corrupt:
                        raise NotFoundError(self.skipped[0])
        return numbers, owners

    def _warn_of_unnamed(self, numbers: Int64Array) -> None:
        unnamed = np.setdiff1d(np.arange(self._members.firsts[-1]), numbers)
        if len(unnamed):
            warnings.warn(
                f"{place(self._files[0].name)} has no row for {len(unnamed)} file(s), which are "
                f"left out. The first is {self._members.path(int(unnamed[0]))!r}.",
                stacklevel=2,
            )


def _no_such_file(where: str, name: str | None) -> str:
    return (
        f"{where}: there is no picture or sound {name!r} in this folder. Give its path from the "
        'table\'s own folder, or leave such rows out with on_corrupt="skip".'
    )


class _Finder:
    """Finds the files that rows name. It never looks outside the folder that was opened."""

    def __init__(self, members: FolderFiles, group: FileGroup, first: int) -> None:
        # A group's root may be a split's folder, with a table for all splits above it.
        is_split = any(table.relative.startswith("../") for table in group.tables)
        self._prefix = f"{group.root.base_name}/" if is_split else ""
        self._members, self._root = members, group.root.parent if is_split else group.root
        self._type = media_type(group.paths[0])
        self._numbers = {self._prefix + path: n for n, path in enumerate(group.paths, first)}
        self._listings: dict[str, Mapping[str, File]] = {}

    def numbers_of(self, table: File, columns: list[list[str | None]]) -> Int64Array:
        """The first column decides whether a row is among the records that were asked for."""
        folder = posixpath.dirname(posixpath.normpath(self._prefix + table.relative))
        numbers = np.full((len(columns), len(columns[0])), ELSEWHERE)
        numbers[0] = [self._number_of(folder, name, is_main=True) for name in columns[0]]
        rows = np.flatnonzero(numbers[0] >= 0).tolist()
        for own, names in zip(numbers[1:], columns[1:], strict=True):
            own[rows] = [self._number_of(folder, names[row], is_main=False) for row in rows]
        return numbers

    def _number_of(self, folder: str, name: str | None, *, is_main: bool) -> int:
        if name is None:
            return MISSING
        if (number := self._numbers.get(f"{folder}/{name}" if folder else name)) is not None:
            return number
        path = posixpath.normpath(posixpath.join(folder, name.replace("\\", "/")))
        path = path.removeprefix(self._root.name.rstrip("/") + "/")
        for form in ("NFC", "NFD"):  # macOS stores accents apart from their letters
            if (number := self._numbers.get(unicodedata.normalize(form, path))) is not None:
                return number
        above, base = posixpath.split(path)
        if path.startswith(("/", "../")) or not media_type(base) or base not in self._files(above):
            return MISSING
        if is_main and media_type(base) is self._type:
            return ELSEWHERE
        return self._members.add(self._files(above)[base].replace(relative=path))

    def _files(self, folder: str) -> Mapping[str, File]:
        if folder not in self._listings:
            listing = (self._root / folder if folder else self._root).listing()
            self._listings[folder] = listing.files if listing else {}
        return self._listings[folder]
