"""The one Source of records in files, whatever their format."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import socket
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ragbag.audio.codecs import header_of
from ragbag.errors import Error, place
from ragbag.reader.backend import Backend, ReadOptions, Shard
from ragbag.reader.file_list import FileList
from ragbag.reader.file_reader import FileReader
from ragbag.reader.measuring import measure
from ragbag.schema import Audio, Tensor
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.fields import leaf_of
from ragbag.source import Change, Facts, Placement, Request
from ragbag.storage.files import File

PROBED_BYTES = 16 * 2**20
"""A larger record is only measured at opening, and not copied."""

MakeBackend = Callable[[Sequence[File], ReadOptions], Backend]


class FileSource(FileReader):
    """Adds to reading what is known of the files as a whole, and how to open them again."""

    def __init__(
        self, format: str, make_backend: MakeBackend, files: Sequence[File], options: ReadOptions
    ) -> None:
        self.format, self._make_backend, self.options = format, make_backend, options
        super().__init__(FileList(make_backend(files, options)))
        self._lent: dict[int, Shard] = {}
        self._digest: str | None = None
        self._given, self._files_of_parts = files, np.zeros(0, np.int64)
        self._probe()

    def _probe(self) -> None:
        """Read one record, so that a wrong declaration shows at once and not inside a worker."""
        if not (self.shards.records and any((self.options.fields or {}).values())):
            return
        entry, first = self.shards.entries[self.shards.find(0)[0]], np.zeros(1, np.int64)
        if self.list.backend.starts_small and (
            entry.file.is_remote or entry.part.size > PROBED_BYTES
        ):
            return  # opening promises to read little more than footers
        with contextlib.suppress(*(Error,) if self.options.skip_corrupt else ()):
            if entry.part.size // entry.part.records > PROBED_BYTES:
                self.gather(entry.locator, first, measuring=True)
            else:
                self.read(Request.for_batch(first))

    @property
    def facts(self) -> Facts:
        locator, is_counted = self.list.locators[0], self.list.is_counted
        is_plain = not (locator.decoders or locator.derived) and self.is_one_piece()
        return Facts(
            self._fingerprint,
            self._placement,
            self._metadata,
            meanings=self._meanings,
            count_up_to=None if is_counted else self.list.count_up_to,
            skipped=self.list.skipped,
            is_random=any(locator.schema[name].is_random for name in locator.decoded_last),
            can_slice=all(each.can_slice for each in set(self.list.locators)),
            layout=locator.layout if is_plain else None,
            files=[self],
        )

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        return measure(self, name, indices)

    def spans(self, name: str, indices: Int64Array) -> Int64Array:
        """Each checked value's (address, bytes), for kernels that read it where it lies.

        The field must vary in size and be stored raw. The addresses last as long as this source.
        """
        numbers = set(self.shards.numbers_of(indices).tolist())
        self._lent |= {number: self.shards.get(number) for number in numbers}
        return self.gather(self.only(self.list.locators[0], name), indices).spans()

    def rebuilt(self, change: Change) -> FileSource:
        options, declared = self.options, self.options.fields or {}
        if change.names and list(change.names) != list(self.schema):
            options = options.replace(fields={name: declared.get(name) for name in change.names})
        if change.as_version_1 and self.list.backend.has_changed_since_version_1:
            options = options.replace(as_version_1=True)
        if options is self.options:
            return self
        if change.is_brief and (shared := self._sharing_shards(change.names or ())) is not None:
            return shared
        # What looking found of remote files holds only for the fields that were wanted then.
        files = self._given if len(self._given) == len(self.files) else self.files
        source = FileSource(self.format, self._make_backend, files, options)
        source.list.skipped = self.list.skipped
        return source

    def _sharing_shards(self, names: Sequence[str]) -> FileSource | None:
        """One field of the files as they are open, unless loading them decodes the others too."""
        is_in_place = self.list.is_counted and self._placement().room is None
        if len(names) > 1 or not is_in_place or any(each.derived for each in self.list.locators):
            return None
        source = object.__new__(FileSource)
        vars(source).update(vars(self), list=copy.copy(self.list))
        source.list.locators = [self.only(each, names[0]) for each in self.list.locators]
        return source

    def file_numbers(self, indices: Int64Array) -> Int64Array:
        """Which file each of these records lies in."""
        if len(self._files_of_parts) < len(self.shards.entries):
            self._files_of_parts = (
                np.cumsum([not entry.number for entry in self.shards.entries]) - 1
            )
        return self._files_of_parts[self.shards.numbers_of(indices)]

    def _metadata(self) -> dict[str, Any]:
        own = list(map(self.list.backend.metadata, self.list.summaries))
        given = {id(file.metadata): file.metadata or {} for file in self.files}
        return {key: value for each in (*own, *given.values()) for key, value in each.items()}

    def _meanings(self) -> dict[str, Any]:
        classes = self._metadata().get("class_names")
        found = self.list.backend.time_units() | (classes if isinstance(classes, dict) else {})
        numbers = {name for name, f in self.schema.items() if isinstance(leaf_of(f), Tensor)}
        return {name: each for name, each in found.items() if name in numbers} | self._sound_rates()

    def _sound_rates(self) -> dict[str, int]:
        """The first record's, in each field whose sounds must all have one rate."""
        rates, first = {}, np.zeros(1, np.int64)
        for name, field in self.schema.items():
            if isinstance(field, Audio) and field.needs_one_rate and len(self):
                with contextlib.suppress(Error):  # reading the record will say what is wrong
                    rates[name] = header_of(self.stored_values(name, first)[0]).rate
        return rates

    def _placement(self) -> Placement:
        self.list.count_all()
        return self.shards.placement()

    def _fingerprint(self) -> str:
        if self._digest is None:
            self.list.count_all()
            digests = "".join(f"{each.count}:{each.digest};" for each in self.list.summaries)
            self._digest = hashlib.sha256(digests.encode()).hexdigest()
        return self._digest

    def __reduce__(self) -> tuple[Any, ...]:
        fingerprint, backend = self._fingerprint(), self.list.backend
        unchecked = [not backend.has_checksums(summary) for summary in self.list.summaries]
        arguments = self.format, self._make_backend, self.files, self.options
        return _reopen, (*arguments, fingerprint, unchecked, socket.gethostname())


def _reopen(
    format: str,
    make_backend: MakeBackend,
    files: list[File],
    options: ReadOptions,
    fingerprint: str,
    unchecked: list[bool],
    machine: str,
) -> FileSource:
    """Another machine may have its own copies. Here, only checksums show a file to be the same."""
    is_here = machine == socket.gethostname()
    pairs = zip(files, unchecked, strict=True)
    files = [file if is_here and is_unchecked else file.refreshed() for file, is_unchecked in pairs]
    source = FileSource(format, make_backend, files, options)
    if source.facts.fingerprint() != fingerprint:
        others = " or a file after it" if len(files) > 1 else ""
        raise Error(f"{place(files[0].name)}{others} changed since it was opened. Open it again.")
    return source
