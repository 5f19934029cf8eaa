"""Reading a text table through the Arrow copy that is made of it."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ragbag.cpus import usable_cpus
from ragbag.errors import CorruptFileError
from ragbag.formats.arrow.backend import ArrowBackend
from ragbag.formats.arrow.contents import Contents
from ragbag.formats.arrow.foreign import foreign_contents
from ragbag.formats.arrow.stream import as_stream
from ragbag.formats.arrow.summary import columns_in
from ragbag.formats.text.convert import Parser, convert, report_of
from ragbag.kernels.crc import sampled_digest
from ragbag.progress import Progress, Unseen
from ragbag.reader import index_cache
from ragbag.reader.backend import Found, ReadOptions
from ragbag.reader.compression import SUFFIXES, codec_of
from ragbag.reader.file_list import for_each
from ragbag.schema import Field
from ragbag.schema.dtypes import Array
from ragbag.schema.fields import Nothing
from ragbag.schema.merge import widen_dtypes
from ragbag.storage import cache
from ragbag.storage.files import File, Summary
from ragbag.storage.mapping import may_stay_mapped

VERSION = 2
"""Of the copies. Raise it when a file would be parsed otherwise."""

SMALL_BYTES = 2**15
"""A plain local file up to this size is parsed into memory, which costs no more than a look-up."""


class TextBackend(ArrowBackend):
    """Each file is parsed by itself, and so the files may give a column types that do not join.

    Such a column is then parsed again as it was written: as text in CSV, and as JSON in JSON.
    """

    parser: ClassVar[type[Parser]]
    as_written: ClassVar[Field]
    """The field of the parser's fallback type."""

    checks_lazily = False

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        # An index or another dataset may have described the files under other declarations.
        self._declared = self.parser.bearing_on_values(options.fields or {})
        if not all(self._is_described(file, options) for file in files):
            files = [file.replace(summary=None) if file.summary else file for file in files]
        super().__init__(files, options)
        self.may_start_early = True
        self._threads = -(-usable_cpus() // len(files))
        self._warned_of: set[str] = set()
        self._looked: dict[str, Found] = {}
        """What settling the types across files has found, by the file's name."""

        self._kept = {f.name: f.summary.facts["as_written"] for f in files if f.summary}
        """By file, the columns that are kept as written so as to agree with other files."""

        if len(files) > 1 and not self.is_settled() and not files[0].summary:
            self._settle_across_files()

    def _is_described(self, file: File, options: ReadOptions) -> bool:
        """Whether the file comes with a summary that was made under the same declarations."""
        if file.summary is None:
            return False
        told = file.summary.facts.get("declared", {})
        return self._declared == {n: told[n] for n in options.fields or told if n in told}

    def _settle_across_files(self) -> None:
        """A column that no one type holds in all files is read as written in each of them."""

        def look(file: File) -> Found | None:
            with contextlib.suppress(CorruptFileError):  # the reader looks again, and reports it
                found = self._look(file, progress)
                return found if may_stay_mapped(file.size) else Found(found.summary)
            return None

        with Progress("indexing", sum(file.size for file in self.files)) as progress:
            for file, found in zip(self.files, for_each(look, self.files), strict=True):
                if found:
                    self._looked[file.name] = found
            mixed = self._mixed_columns([each.summary for each in self._looked.values()])
            for file in self.files:
                if mixed and file.name in self._looked:
                    columns = columns_in(self._looked[file.name].summary)
                    kept = [n for n in mixed if n in columns and self._is_changed(columns[n].field)]
                    if kept:
                        self._kept[file.name] = kept
                        self._looked[file.name] = self._look(file, progress)

    def _mixed_columns(self, summaries: list[Summary]) -> list[str]:
        """The wanted columns that have no declared type, and whose types do not join."""
        fields: dict[str, set[Field]] = collections.defaultdict(set)
        for columns in {id(each): each for each in map(columns_in, summaries)}.values():
            for name, column in columns.items():
                fields[name].add(column.field or Nothing())
        declared = self.options.fields or dict.fromkeys(fields)
        return [name for name in declared if not declared[name] and self._are_mixed(fields[name])]

    def _are_mixed(self, fields: set[Field]) -> bool:
        widest: Field | None = None
        for field in fields - {Nothing()}:
            widest = widen_dtypes(widest, field) if widest else field
            if widest is None:
                return True
        return widest == self.as_written and len(fields) > 1

    def _is_changed(self, field: Field | None) -> bool:
        """Whether a column of this type may differ from what it would be as it was written."""
        return field != self.as_written and (field != Nothing() or self.parser.has_words_for_null)

    def look(self, file: File, progress: Progress) -> Found:
        return self._looked.get(file.name) or self._look(file, progress)

    def _look(self, file: File, progress: Progress) -> Found:
        kept = self._kept.get(file.name, [])
        loaded: list[Contents] = []

        def scan(emit: object = None) -> Summary:
            contents, facts = self._parsed(file, progress)
            loaded.append(contents)
            summary = self._summariser.summary_of(contents, not _is_small(file))
            summary.facts.update(facts, declared=self._declared, as_written=kept)
            return summary

        if _is_small(file):
            summary = scan()
        else:
            summary = index_cache.cached_scan(file, self._variant(kept), scan).summary
        progress.advance(file.size)
        return Found(summary, loaded[0] if loaded else None)

    def _variant(self, kept: list[str], *, is_whole: bool = False) -> str:
        """All but the file itself that its copy depends on."""
        chosen = None if is_whole or not self.options.fields else sorted(self.options.fields)
        options = [chosen, self._declared, sorted(kept), self.options.skip_corrupt]
        return f"{self.parser.__name__} {VERSION}|{json.dumps(options, sort_keys=True)}"

    def is_quick(self, file: File) -> bool:
        is_known = file.name in self._looked or _is_small(file)
        return is_known or index_cache.is_cached(file, self._variant([]))

    def contents(self, file: File, progress: Progress) -> tuple[Contents, bool]:
        return self._parsed(file, progress)[0], not _is_small(file)

    def _parsed(self, file: File, progress: Progress) -> tuple[Contents, dict[str, Any]]:
        """The copy's contents, and what was noted in making it."""
        kept = self._kept.get(file.name, [])
        if _is_small(file):
            stream = self._convert(file, progress, pa.BufferOutputStream)
            copy: Array = np.frombuffer(stream.getvalue(), np.uint8)
        else:
            # A copy of all the columns serves any choice of them, as for ds["label"].
            whole = cache.load(f"{file.key}|{self._variant(kept, is_whole=True)}", "data")
            build = functools.partial(self._copy_to_cache, file, progress)
            key = f"{file.key}|{self._variant(kept)}"
            copy = cache.cached(key, "data", build) if whole is None else whole
        contents, report = foreign_contents(copy, file, Unseen()), report_of(copy)
        contents.digest = report.pop("digest")
        return contents, report

    def _copy_to_cache(self, file: File, progress: Progress, entry: cache.Entry) -> None:
        def new_stream() -> Any:
            if entry.size:  # ext4 writes a file out at once if it has been cut to nothing
                entry.resize(0)
            return as_stream(entry.write)

        entry.reserve(min(file.size, cache.cache_limit()))  # about what it will take
        self._convert(file, progress, new_stream)

    def _convert(self, file: File, progress: Progress, new_stream: Callable[[], Any]) -> Any:
        data, options = file.map(), self.options
        parser = self.parser(data, file.name, options.fields, skips=options.skip_corrupt)
        facts = {"digest": sampled_digest(data), "compression": codec_of(data[:4].tobytes())}
        return convert(
            parser, new_stream, self._kept.get(file.name, []), self._threads, facts, progress
        )

    def add(self, file: File, summary: Summary) -> int:
        if file.name in self._looked:  # the reader holds what was loaded, for as long as it needs
            self._looked[file.name] = Found(summary)
        for name, doubt in summary.facts["doubts"].items():
            if name not in self._warned_of and name in (self.options.fields or [name]):
                self._warned_of.add(name)
                warnings.warn(doubt, stacklevel=1)
        return super().add(file, summary)

    def skipped(self, file: File, summary: Summary) -> list[str]:
        return list(summary.facts["skipped"])

    def describe(self, summary: Summary) -> dict[str, Any]:
        return {"checksums": False, "compression": summary.facts["compression"]}

    def validate(self, file: File) -> None:
        self._convert(file, Unseen(), pa.MockOutputStream)


def _is_small(file: File) -> bool:
    is_compressed = re.fullmatch(SUFFIXES, "." + file.name.lower().rpartition(".")[2])
    return file.size <= SMALL_BYTES and not (file.is_remote or is_compressed)
