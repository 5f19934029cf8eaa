"""Writing a folder of shards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import weakref

from ragbag.batch.columns import Batch
from ragbag.errors import SchemaError, UsageError, place
from ragbag.formats.file_set import ReadOptions
from ragbag.formats.registry import ARROW, TFRECORD, Format, format_by_name, format_of
from ragbag.formats.sink import WriteOptions, plain_metadata
from ragbag.schema import Field, Schema
from ragbag.schema.merge import widen
from ragbag.schema.notation import format_schema, parse_schema
from ragbag.storage.folder import Folder
from ragbag.storage.job import Job
from ragbag.storage.location import Location
from ragbag.storage.sizes import parse_size
from ragbag.writing.shards import Part, Sharding, ShardTarget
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
        chosen = format_by_name(folder.base_name, format)
        self._job = Job(folder, "append" if append else "overwrite" if overwrite else "create")
        self._abandon = weakref.finalize(self, _abandon, self._job, os.getpid())
        self.parts: list[Part] = []
        self._is_checked = not append
        try:
            known = chosen or (append and _format_in(self._job.found)) or ARROW
            suffix = f".{known.name}"
            if known == TFRECORD:  # its metadata lies in the manifest alone
                options = dataclasses.replace(options, metadata=None)
                suffix += TFRECORD_SUFFIXES.get(str(options.compression), "")
            self.sharding = Sharding(self._job.staging, known, suffix, options, size)
            self.sharding.sink("").abort()  # a wrong option should show at once
            if append:
                self._check({}, self._job.found)
        except BaseException:
            self._abandon()
            raise
        self._own = ShardTarget(self.sharding)

    def write(self, columns: Batch, schema: Schema) -> None:
        if not self._is_checked:  # and again at the commit, but that may be hours away
            self._check(schema, self._job.found)
            self._is_checked = True
        self._own.write(columns, schema)

    def commit(self, schema: Schema) -> None:
        for part in self.parts:
            schema = self._merged(schema, part.schema, "another worker's records")
        if self._own.is_empty and not any(part.shards for part in self.parts):
            self._own.begin()  # an empty shard keeps the fields
        self._own.commit(schema)
        shards = [shard for part in (self._own.part, *self.parts) for shard in part.shards]
        check = functools.partial(self._check, schema)
        name = self.sharding.format.name
        self._job.commit(name, format_schema(schema), self._metadata, shards, check)
        self._abandon.detach()

    def abort(self, *, writers_have_stopped: bool = True) -> None:
        self._own.abort()
        if self._abandon.detach():
            self._job.abort(writers_have_stopped=writers_have_stopped)

    def _check(self, schema: Schema, folder: Folder) -> None:
        """Refuse to make a folder that would not open."""
        ours, theirs = self.sharding.format, _format_in(folder)
        if theirs and theirs != ours:
            raise UsageError(
                f"{place(self._name)} holds {theirs.name} files, so {ours.name} shards cannot join "
                "them. Leave out format=, or write to another folder."
            )
        if not schema:
            return
        distinct = {
            tuple(manifest.fields.items()): manifest.fields
            for manifest in folder.manifests
            if any(shard.summary.count for shard in manifest.shards)
        }
        stored = list(map(parse_schema, distinct.values()))
        if folder.loose:
            loose = ours.source([folder.files[name] for name in folder.loose], ReadOptions())
            stored += [loose.schema] if len(loose) else []
        for fields in stored:
            schema = self._merged(_comparable(fields), _comparable(schema), "the folder's records")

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


def _comparable(schema: Schema) -> dict[str, Field]:
    """As files keep the fields."""
    return parse_schema(format_schema(schema))


def _format_in(folder: Folder) -> Format | None:
    if folder.manifests:
        return format_by_name("", folder.manifests[0].format)
    return format_of(folder.files[folder.loose[0]]) if folder.loose else None


def _abandon(job: Job, owner: int) -> None:
    """A writer that is never closed leaves nothing behind."""
    if os.getpid() == owner:
        with contextlib.suppress(RuntimeError):  # a dying interpreter starts no threads
            job.abort(writers_have_stopped=True)
