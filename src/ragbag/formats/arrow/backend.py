"""Reading Arrow files where they lie."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ragbag.errors import Error
from ragbag.formats.arrow.chains import gathered_field
from ragbag.formats.arrow.columns import MAP, ArrowColumn
from ragbag.formats.arrow.contents import Contents
from ragbag.formats.arrow.foreign import foreign_contents, validate
from ragbag.formats.arrow.locator import ArrowLocator
from ragbag.formats.arrow.media_columns import (
    FILE_BYTES,
    FILE_PATH,
    PATH_SUFFIX,
    as_natively_read,
    only_paths,
)
from ragbag.formats.arrow.objects import BY_PYARROW, as_lists
from ragbag.formats.arrow.pandas_index import RANGE
from ragbag.formats.arrow.seal import damage_in, sealed_contents
from ragbag.formats.arrow.summary import Summariser, columns_in
from ragbag.progress import Progress, Unseen
from ragbag.reader import index_cache
from ragbag.reader.backend import Found, Locator, Part, ReadOptions, Shard
from ragbag.reader.decode import Reading, reading
from ragbag.reader.fields import ColumnBackend, SameColumns
from ragbag.schema import Bytes, Field, Json, List, Tensor
from ragbag.schema.dtypes import is_integer
from ragbag.schema.fields import Nothing, leaf_of
from ragbag.schema.media import Media
from ragbag.schema.merge import widen_dtypes
from ragbag.storage.files import File, Summary

SUMMARY_VERSION = 4
QUICK_BYTES = 8 * 2**20
"""Even if a local file this small has to be decompressed, threads would gain little."""

PANDAS_INDEX = "__index_level_"


class ArrowBackend(ColumnBackend):
    checks_lazily = True

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(files, options)
        self.may_start_early = any(file.is_remote for file in files)
        self._summariser = Summariser()
        self._is_sealed = True
        self._only_nulls: set[tuple[str, Field | None]] = set()
        """Columns to read as if they were absent, in the files in which they have this type."""

    def contents(self, file: File, progress: Progress) -> tuple[Contents, bool]:
        """Also says whether the file had to be decoded."""
        data = file.map()
        contents = sealed_contents(data, file.name)
        contents = contents or foreign_contents(data, file, progress)
        return contents, contents.data is not data

    def variant(self) -> str:
        """All but the file itself that its summary depends on."""
        return f"arrow {SUMMARY_VERSION}"

    def is_summarised(self, file: File) -> bool:
        return index_cache.is_cached(file, self.variant())

    def is_quick(self, file: File) -> bool:
        is_small = file.size <= QUICK_BYTES and not file.is_remote
        return is_small or self.is_summarised(file)

    def look(self, file: File, progress: Progress) -> Found:
        found: list[Found] = []

        def scan(emit: object = None) -> Summary:
            if not found:
                contents, is_decoded = self.contents(file, progress)
                summary = self._summariser.summary_of(contents, is_decoded)
                # A copy that stayed mapped could not be evicted to make room for the next.
                found.append(Found(summary, None if is_decoded else contents))
            return found[0].summary

        # Only what would have to be fetched or decoded again is worth keeping.
        may_be_kept = not file.summary and self.is_summarised(file)
        if file.is_remote or may_be_kept or scan().facts["is_decoded"]:
            kept = index_cache.cached_scan(file, self.variant(), scan)
            found.append(Found(kept.summary))
        progress.advance(file.size)
        return found[0]

    def load(self, file: File, summary: Summary, part: int) -> Contents:
        contents, _ = self.contents(file, Unseen())
        # The kernels trust that a file's columns are those that its locator was made for.
        known, names = columns_in(summary), self.options.fields or contents.columns
        is_same = (int(contents.rows.sum()), contents.digest) == (summary.count, summary.digest)
        if not is_same or _fields(contents.columns, names) != _fields(known, names):
            raise file.changed()
        return contents

    def parts(self, summary: Summary) -> list[Part]:
        return [Part(summary.count, summary.size, bool(summary.facts["is_decoded"]))]

    def add(self, file: File, summary: Summary) -> int:
        self._is_sealed &= self.has_checksums(summary)
        return super().add(file, summary)

    def columns(self, summary: Summary) -> Mapping[str, ArrowColumn]:
        return columns_in(summary)

    def names(self, kinds: list[SameColumns]) -> list[str]:
        """pandas saves its index only with frames whose rows are not simply numbered."""
        paths = {n for kind in kinds for n, c in kind.columns.items() if c.type_name == FILE_PATH}
        return [
            name
            for name in super().names(kinds)
            if name not in paths
            if not name.startswith(PANDAS_INDEX) or all(name in kind.columns for kind in kinds)
        ]

    def stored_fields(
        self, name: str, wanted: Field | None, kinds: list[SameColumns]
    ) -> list[Field]:
        """A column of nulls may have any type: pandas gives it float64, and Polars text."""
        stored = super().stored_fields(name, wanted, kinds)
        if not self.has_nulls(name):
            return stored
        pairs = list(zip(kinds, stored, strict=True))
        with_values = {own for kind, own in pairs if kind.null_records[name] < kind.records}
        with_values.discard(Nothing())
        for number, (kind, own) in enumerate(pairs):
            column = kind.columns.get(name)
            is_at_odds = with_values and not any(widen_dtypes(own, each) for each in with_values)
            if is_at_odds and column and own is not BY_PYARROW:
                self._only_nulls.add((name, column.field))
                stored[number] = Nothing()
        return stored

    def stored_field(self, name: str, wanted: Field | None, kind: SameColumns) -> Field:
        column = kind.columns.get(name)
        if column is not None and column.type_name == MAP:
            return BY_PYARROW
        if isinstance(wanted, Json):
            is_struct = column is None and any(n.startswith(f"{name}/") for n in kind.columns)
            if is_struct or (column is not None and column.field is None):
                return BY_PYARROW
        stored = super().stored_field(name, wanted, kind)
        if column is not None and column.type_name.startswith(FILE_BYTES):
            self._refuse_only_paths(name, wanted)
            return as_natively_read(stored, column.type_name, wanted)
        return stored

    def _refuse_only_paths(self, name: str, wanted: Field | None) -> None:
        """A value that is truly missing has no path either. One with bytes may lack a path too."""
        path, leaf = name + PATH_SUFFIX, wanted and leaf_of(wanted)
        pathless = dict(self.null_counts(path))
        is_decoded = isinstance(leaf, Media) and leaf.default is None
        gets_paths = isinstance(leaf, Bytes | None) and path in (self.options.fields or ())
        for file, count in self.null_counts(name) if self.options.refuse_nulls else ():
            if is_decoded or (count > pathless.get(file, 0) and not gets_paths):
                raise only_paths(file, name, count)

    def reading(self, name: str, stored: Field, wanted: Field) -> Reading | None:
        is_nested = isinstance(wanted, Json) and isinstance(stored, Tensor | List)
        # Only the kernels check checksums, and pyarrow has no column for a range of pandas.
        if is_nested and (self._is_sealed or self._is_range(name)):
            inner = reading(stored, stored.storage)
            return Reading(wanted, inner.gathered, functools.partial(as_lists, inner.decode))
        if stored is BY_PYARROW:
            return Reading(wanted, stored) if isinstance(wanted, Json) else None
        if is_nested or self._fills_integers(name, stored, wanted):
            return Reading(wanted, BY_PYARROW)
        gathered = gathered_field(stored, wanted)
        return None if gathered is None else reading(wanted, gathered)

    def _is_range(self, name: str) -> bool:
        columns = (kind.columns.get(name) for kind in self.kinds)
        return any(column and column.type_name == RANGE for column in columns)

    def _fills_integers(self, name: str, stored: Field, wanted: Field) -> bool:
        """Whether nulls among integers are to become floats, which the kernels cannot put there."""
        if not (isinstance(stored, Tensor) and isinstance(wanted, Tensor) and self.has_nulls(name)):
            return False
        return is_integer(stored.dtype) and not (
            is_integer(wanted.dtype) or stored.shape or wanted.shape
        )

    def locator(self, readings: dict[str, Reading]) -> Locator:
        return ArrowLocator(readings)

    def shard(self, loaded: Contents, locator: Locator) -> Shard:
        assert isinstance(locator, ArrowLocator)
        if self._only_nulls:
            loaded = copy.copy(loaded)
            loaded.columns = {
                name: column
                for name, column in loaded.columns.items()
                if (name, column.field) not in self._only_nulls
            }
        return locator.shard_maker.shard(loaded)

    def has_checksums(self, summary: Summary) -> bool:
        return bool(summary.facts["checksums"])

    def describe(self, summary: Summary) -> dict[str, Any]:
        codecs = {name: c.compression for name, c in columns_in(summary).items() if c.compression}
        return {"checksums": self.has_checksums(summary), "compression": codecs or None}

    def problems(self, file: File, summary: Summary, reading: Iterator[str]) -> list[str]:
        if self.has_checksums(summary):
            return list(damage_in(self.load(file, summary, 0), file.name)) or list(reading)
        try:
            self.validate(file)
        except Error as error:
            return list(reading) or [str(error)]  # reading names the records
        # A null is no damage, so values are read only to check declarations.
        return list(reading) if any((self.options.fields or {}).values()) else []

    def validate(self, file: File) -> None:
        """Check all of a file that has no checksums, past any cache."""
        validate(file)


def _fields(
    columns: Mapping[str, ArrowColumn], names: Mapping[str, object]
) -> dict[str, Field | None]:
    """Without the paths of media and pandas' ranges, which the summaries of version 1 lack."""
    found = {name: columns[name] for name in names if name in columns}
    return {name: c.field for name, c in found.items() if c.type_name not in (FILE_PATH, RANGE)}
