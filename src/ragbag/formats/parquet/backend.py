"""Reading Parquet: opening reads the footers, and row groups are decoded when they are needed."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ragbag.formats.arrow.backend import ArrowBackend
from ragbag.formats.arrow.contents import Contents
from ragbag.formats.arrow.decoded import contents_in_memory, decoded_contents
from ragbag.formats.arrow.foreign import recognises as is_arrow
from ragbag.formats.arrow.foreign import worded
from ragbag.formats.arrow.media_columns import FILE_BYTES, FILE_PATH
from ragbag.formats.arrow.pandas_index import with_index
from ragbag.formats.arrow.summary import columns_in, count_nulls, format_columns
from ragbag.formats.parquet import row_groups
from ragbag.formats.parquet.footer import MAGIC, Footer, RecentFooters, holding_columns
from ragbag.formats.parquet.version_1 import as_version_1
from ragbag.kernels.crc import sampled_digest
from ragbag.progress import Progress
from ragbag.reader import index_cache
from ragbag.reader.backend import Found, Part, ReadOptions
from ragbag.reader.fields import Nulls, unfilled_nulls
from ragbag.schema.merge import Declared
from ragbag.storage.cache import refuse_oversized
from ragbag.storage.files import File, Summary

ARROW_SUFFIXES = (".arrow", ".feather", ".ipc")
HEAD_BYTES = 8
PART_BYTES = 2 * 2**20
"""Smaller row groups are loaded together, as each load costs some Python."""

NULL_SEARCH_BYTES = 64 * 2**20
"""What is decoded at opening, at most, to count the nulls that footers leave in doubt."""


class RowGroups(NamedTuple):
    """The row groups that make one part."""

    numbers: range
    part: Part


class ParquetBackend(ArrowBackend):
    """Reads Arrow files too, so that files of both formats can be one dataset."""

    has_changed_since_version_1 = True

    def __init__(self, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(files, options)
        self.may_start_early = False  # a footer is quick to read, and a file is several parts
        self.starts_small = not options.as_version_1
        self._footers = RecentFooters()
        self._groups: dict[int, tuple[Summary, list[RowGroups]]] = {}

    def is_quick(self, file: File) -> bool:
        return not (file.is_remote or self.options.as_version_1)

    def look(self, file: File, progress: Progress) -> Found:
        if not _is_parquet(file):
            return super().look(file, progress)
        options = self.options
        variant = f"parquet 3|{options.fields!r}|{options.as_version_1}"
        with worded(file, "Parquet"):
            if file.is_remote or options.as_version_1:
                summary = index_cache.cached_scan(file, variant, lambda _: self._summary(file))[1]
            else:
                summary = self._summary(file)
        progress.advance(file.size)
        return Found(summary)

    def _summary(self, file: File) -> Summary:
        footer = self._footers.of(file)
        groups, shares = footer.estimates()
        size = sum(size for _, size in groups)
        nulls, doubtful = _nulls_by_footer(footer, self.options.fields or {})
        doubtful_bytes = size * sum(shares[name] for name in doubtful) * len(self.files)
        if doubtful and not file.is_remote and doubtful_bytes <= NULL_SEARCH_BYTES:
            schema, batches = row_groups.decode(file, footer, range(len(groups)), doubtful)
            nulls |= count_nulls(contents_in_memory(schema, list(batches), ""))
        facts = {
            "columns": format_columns(footer.columns),
            "is_decoded": True,
            "checksums": False,
            "metadata": footer.notes,
            "nulls": nulls,
            "parquet": True,
            "row_groups": groups,
            "shares": shares,
        }
        summary = Summary(sum(footer.rows), footer.digest, size, facts)
        if self.options.as_version_1:
            return as_version_1(file, summary, self.options.fields)
        return summary

    def _groups_of(self, summary: Summary) -> list[RowGroups]:
        if id(summary) not in self._groups:
            shares = summary.facts["shares"]
            share = sum(shares[name] for name in holding_columns(shares, self.options.fields))
            self._groups[id(summary)] = summary, list(_merged(summary.facts["row_groups"], share))
        return self._groups[id(summary)][1]

    def parts(self, summary: Summary) -> list[Part]:
        if "row_groups" not in summary.facts:
            return super().parts(summary)
        return [groups.part for groups in self._groups_of(summary)]

    def add(self, file: File, summary: Summary) -> int:
        parts = self.parts(summary)
        counts = [part.records for part in parts]
        if sum(counts) != summary.count or min(counts) < 0:  # as a damaged index may have them
            raise file.changed()
        refuse_oversized(max(part.size * part.is_converted for part in parts), file.name)
        return super().add(file, summary)

    def load(self, file: File, summary: Summary, part: int) -> Contents:
        if "row_groups" not in summary.facts and not _is_parquet(file):
            return super().load(file, summary, part)
        with worded(file, "Parquet"):
            footer = self._footers.of(file)
            if "row_groups" in summary.facts:
                numbers, digest = self._groups_of(summary)[part].numbers, footer.digest
            else:  # as version 1 knew it, in a loader's state or in a shared index
                numbers, digest = range(footer.metadata.num_row_groups), sampled_digest(file.map())
            names = holding_columns(footer.schema.names, self.options.fields)
            decode = functools.partial(row_groups.decode, file, footer, numbers, names)
            if digest != summary.digest:
                raise file.changed()
            key = f"{file.key}|parquet|{numbers}|{names}"
            contents = decoded_contents(key, digest, decode, is_costly=file.is_remote)
        known = columns_in(summary)
        found = {n: c.field for n, c in contents.columns.items() if c.type_name != FILE_PATH}
        is_same = all(name in known and known[name].field == each for name, each in found.items())
        if not is_same or contents.rows.sum() != self.parts(summary)[part].records:
            raise file.changed()
        return with_index(contents, footer.index, sum(footer.rows[: numbers.start]))

    def describe(self, summary: Summary) -> dict[str, Any]:
        described = super().describe(summary)
        return described if "parquet" in summary.facts else described | {"format": "arrow"}

    def validate(self, file: File) -> None:
        if not _is_parquet(file):
            return super().validate(file)
        with worded(file, "Parquet"):
            footer = Footer(file)
            for number in range(footer.metadata.num_row_groups):
                for batch in row_groups.decode(file, footer, [number], footer.schema.names)[1]:
                    batch.validate(full=True)


def _nulls_by_footer(footer: Footer, declared: Declared) -> tuple[dict[str, Nulls], list[str]]:
    """The nulls that matter in the wanted fields, and the columns whose nulls only decoding shows.

    They matter if the field has no value for them, if they may be media that have only a path, or
    if there is nothing else in the column, whose type then has no say among several files.
    """
    wanted = {n: c for n, c in footer.columns.items() if n in declared or not declared}
    media = {name for name, column in wanted.items() if column.type_name.startswith(FILE_BYTES)}
    unfilled = {
        name
        for name, column in wanted.items()
        if column.field
        if any(
            unfilled_nulls(each, Nulls(1)) for each in (column.field, declared.get(name)) if each
        )
    }
    nulls, doubtful, rows = {}, [], sum(footer.rows)
    columns = set(holding_columns(footer.schema.names, unfilled | media))
    for path, leaf, count in zip(footer.paths, footer.leaves, footer.null_counts, strict=True):
        if count == 0 or not (rows and leaf.max_definition_level):
            continue
        is_media = path[-1] == "bytes" and "/".join(path[:-1]) in media
        name = "/".join(path[:-1] if is_media else path)  # which is no field if it lies in a list
        is_all_null = count == rows and len(path) == 1 and name in wanted
        if count and (is_all_null or (path[0] in columns and name in footer.columns)):
            nulls[name] = Nulls(count)
        elif path[0] in columns:
            doubtful.append(path[0])
    return nulls, list(dict.fromkeys(doubtful))


def _is_parquet(file: File) -> bool:
    """A remote file's suffix is trusted. A local one that is neither kind is damaged Parquet."""
    if file.is_remote:
        return not file.name.lower().endswith(ARROW_SUFFIXES)
    head = file.read(0, HEAD_BYTES)
    return head.startswith(MAGIC) or not (
        is_arrow(head) or file.name.lower().endswith(ARROW_SUFFIXES)
    )


def _merged(groups: list[list[int]], share: float) -> Iterator[RowGroups]:
    """The parts, from each row group's rows and bytes and the wanted columns' share of those."""
    first = rows = size = 0
    for stop, (own_rows, own_size) in enumerate(groups, 1):
        rows, size = rows + own_rows, size + int(own_size * share) + 1
        if size >= PART_BYTES or stop == len(groups):
            yield RowGroups(range(first, stop), Part(rows, size, is_converted=True))
            first, rows, size = stop, 0, 0
    if not groups:
        yield RowGroups(range(0), Part(0, 0, is_converted=True))
