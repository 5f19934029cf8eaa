"""Writing a folder of shards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import weakref
from typing import Any

from ragbag.batch.columns import Batch
from ragbag.dataset.meanings import merged_meanings
from ragbag.errors import SchemaError, UsageError, place
from ragbag.formats.catalog import CATALOG
from ragbag.formats.registry import ARROW, TFRECORD, Registered, format_by_name, format_of
from ragbag.formats.sink import WriteOptions, plain_metadata
from ragbag.reader.backend import ReadOptions
from ragbag.schema import Field, Schema
from ragbag.schema.merge import widen
from ragbag.schema.notation import format_schema, parse_schema
from ragbag.storage.byte_sizes import parse_size
from ragbag.storage.find.appending import Beside, files_beside
from ragbag.storage.folder import Folder
from ragbag.storage.job import Job, Joined
from ragbag.storage.location import Location
from ragbag.writing.shards import Sharding, ShardTarget, WrittenShards
from ragbag.writing.target import Target

SHARD_SIZE = "256MiB"
TFRECORD_SUFFIXES = {"gzip": ".gz", "zlib": ".zlib"}


class FolderTarget(Target):
    """One job. Other writers may be given its `sharding`, and their results added to `parts`."""

    def __init__(
        self,
        folder: Location,
        format: str | None,
        options: WriteOptions,
        shard_size: int | str | None,
        *,
        append: bool,
        overwrite: bool,
    ) -> None:
        if append and overwrite:
            raise UsageError(f"{place(folder.name)}: pass append=True or overwrite=True, not both.")
        size = parse_size("shard_size", SHARD_SIZE if shard_size is None else shard_size)
        self._name, self._metadata = folder.name, plain_metadata(options.metadata, folder.name)
        self._class_names = _class_names_in(self._metadata)
        chosen = format_by_name(folder.base_name, format)
        self._job = Job(folder, "append" if append else "overwrite" if overwrite else "create")
        self._abandon = weakref.finalize(self, _abandon, self._job, os.getpid())
        self.parts: list[WrittenShards] = []
        self._is_checked = not append
        try:
            found = self._job.found
            known = chosen or (append and _format_in(found, files_beside(found, CATALOG))) or ARROW
            suffix = f".{known.name}"
            if known == TFRECORD:  # its metadata lies in the manifest alone
                options = dataclasses.replace(options, metadata=None)
                suffix += TFRECORD_SUFFIXES.get(str(options.compression), "")
            self.sharding = Sharding(self._job.staging, known, suffix, options, size)
            self.sharding.sink("").abort()  # a wrong option should show at once
            if append:
                self._join({}, found)
        except BaseException:
            self._abandon()
            raise
        self._own = ShardTarget(self.sharding)

    def write(self, columns: Batch, schema: Schema) -> None:
        if not self._is_checked:  # and again at the commit, but that may be hours away
            self._join(schema, self._job.found)
            self._is_checked = True
        self._own.write(columns, schema)

    def commit(self, schema: Schema) -> None:
        for part in self.parts:
            schema = self._merged(schema, part.schema, "another worker's records")
        if self._own.is_empty and not any(part.shards for part in self.parts):
            self._own.begin()  # an empty shard keeps the fields
        self._own.commit(schema)
        shards = [shard for part in (self._own.part, *self.parts) for shard in part.shards]
        has_records = any(shard.summary.count for shard in shards)
        join = functools.partial(self._join, schema, has_records=has_records)
        name = self.sharding.format.name
        self._job.commit(name, format_schema(schema), self._metadata, shards, join)
        self._abandon.detach()

    def abort(self, *, writers_have_stopped: bool = True) -> None:
        self._own.abort()
        if self._abandon.detach():
            self._job.abort(writers_have_stopped=writers_have_stopped and self._own.has_stopped)

    def _join(self, schema: Schema, folder: Folder, *, has_records: bool = True) -> Joined:
        """Refuse to make a folder that would not open, or would not show every record."""
        beside = files_beside(folder, CATALOG)
        ours, theirs = self.sharding.format, _format_in(folder, beside)
        if theirs and theirs != ours:
            raise UsageError(
                f"{place(self._name)} holds {theirs.name} files, so {ours.name} shards cannot join "
                "them. Leave out format=, or write to another folder."
            )
        committed: Schema = {}
        for fields in folder.contents.fields:
            committed = self._merged(committed, parse_schema(fields), "the folder's other records")
        joined = self._merged(committed, _comparable(schema), "the folder's records")
        earlier = [each.metadata for each in folder.manifests] if self._class_names else []
        if schema and beside.files and len(loose := ours.source(beside.files, ReadOptions())):
            earlier.insert(0, loose.facts.metadata())
            self._merged(_comparable(loose.schema), joined, "the folder's records")
        if self._class_names:
            self._join_classes(earlier)
        return Joined(format_schema(joined if has_records else committed), beside.split)

    def _join_classes(self, earlier: list[dict[str, Any]]) -> None:
        """The last job's class names are the folder's, so they must fit the earlier labels too."""
        found = [("the folder", _class_names_in(metadata)) for metadata in earlier]
        found.append((f"the records for {place(self._name)}", self._class_names))
        self._metadata["class_names"] |= merged_meanings(found)

    def _merged(self, earlier: Schema, schema: Schema, whose: str) -> Schema:
        if not (earlier and schema):
            return earlier or schema
        merged = {}
        for name in earlier | schema:
            old, new = earlier.get(name), schema.get(name)
            field = old and new and widen(old, new)
            if field is None:
                raise SchemaError(
                    f"{place(self._name, field=name)}: it is {new or 'absent'} here, but "
                    f"{old or 'absent'} in {whose}. Nothing was added. Give all records the same "
                    "fields, and declare their types in fields=."
                )
            merged[name] = field
        return merged


def _class_names_in(metadata: dict[str, Any]) -> dict[str, Any]:
    """Users may write any metadata, and only a list for a field is taken to name its classes."""
    given = metadata.get("class_names")
    pairs = given.items() if isinstance(given, dict) else ()
    return {field: names for field, names in pairs if isinstance(names, list)}


def _comparable(schema: Schema) -> dict[str, Field]:
    """As files keep the fields."""
    return parse_schema(format_schema(schema))


def _format_in(folder: Folder, beside: Beside) -> Registered | None:
    if folder.contents.format:
        return format_by_name("", folder.contents.format)
    return format_of(beside.files[0]) if beside.files else None


def _abandon(job: Job, owner: int) -> None:
    """A writer that is never closed leaves nothing behind."""
    if os.getpid() == owner:
        with contextlib.suppress(RuntimeError):  # a dying interpreter starts no threads
            job.abort(writers_have_stopped=True)
