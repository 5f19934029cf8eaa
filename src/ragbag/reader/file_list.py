"""Looking at a dataset's files, all at once or as reading reaches them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ragbag.cpus import usable_cpus
from ragbag.errors import CorruptFileError, SchemaError, place
from ragbag.progress import Progress
from ragbag.reader.backend import Backend, Found
from ragbag.reader.shards import Shards
from ragbag.storage import cache
from ragbag.storage.files import File, Summary
from ragbag.storage.mapping import may_stay_mapped
from ragbag.storage.retry import with_fresh_copies
from ragbag.storage.threads import TRANSFERS, in_parallel

THREADED_BYTES = 2**19
"""Work on a smaller file is mostly Python, which threads only slow down."""

Result = TypeVar("Result")


class FileList:
    """The files that have been counted, and the locators of their fields.

    If the first file settles the fields, the others are looked at only when they are needed.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.files = backend, list(backend.files)
        self.summaries: list[Summary] = []
        self.skipped: list[str] = []
        self.locator_numbers: list[int] = []
        """For each part."""

        self._counted, self._lock = 0, threading.RLock()
        self._waiting: list[tuple[Found, int]] = []
        self._look(1 if self._may_start_early() else len(self.files))
        if len(self.summaries) < len(self.files) and not backend.is_settled():
            self._look(len(self.files))
        if not self.files:
            raise CorruptFileError(self.skipped[0])
        self.locators = backend.locators()
        unseen = len(self.files) - len(self.summaries)  # each of these is one part
        parts = sum(len(backend.parts(summary)) for summary in self.summaries)
        self.shards = Shards(backend, parts + unseen)
        self._number_records()

    def _may_start_early(self) -> bool:
        backend = self.backend
        if backend.options.skip_corrupt:  # what was skipped must be known at once
            return False
        unknown = (file for file in self.files[1:] if not file.summary)
        if not backend.may_start_early or all(map(backend.is_quick, unknown)):
            return False
        return cache.load(self._fields_changed_key(), "mark") is None

    def _fields_changed_key(self) -> str:
        """Of the mark that an early start on these very files has failed."""
        return f"{self.files[0].key}|fields changed|{[file.key for file in self.files]}"

    @property
    def is_counted(self) -> bool:
        return self._counted == len(self.files)

    def count_up_to(self, wanted: int) -> int:
        while self.shards.records < wanted and not self.is_counted:
            self._add(TRANSFERS if self.files[-1].is_remote else usable_cpus())
        return min(wanted, self.shards.records)

    def count_all(self) -> int:
        if not self.is_counted:
            self._add(len(self.files))
        return self.shards.records

    def _add(self, count: int) -> None:
        with self._lock:
            if self.is_counted:
                return
            first, schema = self.files[self._counted], self.locators[0].schema
            self._look(count)
            locators = self.backend.locators()
            if locators[0].schema != schema:
                cache.cached(self._fields_changed_key(), "mark", lambda entry: None)
                raise SchemaError(
                    f"{place(first.name)}: from about here on the fields are {locators[0].schema}, "
                    f"but reading began with {schema}. To get fields that fit every record, "
                    "open them again: all the files will then be indexed first."
                )
            self.locators = locators
            self._number_records()

    def _look(self, count: int) -> None:
        """Look at the next `count` files, and tell the backend what they hold."""
        files = self.files[len(self.summaries) :][:count]
        with Progress("indexing", sum(file.size for file in files)) as progress:
            is_quick = all(not file.is_remote and self.backend.is_quick(file) for file in files)
            work = functools.partial(self._look_at, progress=progress)
            found = map(work, files) if is_quick else for_each(work, files)
            for file, each in zip(files, found, strict=True):
                if isinstance(each, CorruptFileError):
                    self.skipped.append(str(each))
                    del self.files[len(self.summaries)]
                    continue
                self._waiting.append((each, self.backend.add(file, each.summary)))
                self.skipped += self.backend.skipped(file, each.summary)
                if file.is_remote:  # a copy sent to another machine need not fetch it
                    self.files[len(self.summaries)] = file.replace(summary=each.summary)
                self.summaries.append(each.summary)

    def _look_at(self, file: File, progress: Progress) -> Found | CorruptFileError:
        told, may_stay = file.summary, not file.is_remote and may_stay_mapped(file.size)
        if told and not (told.facts and may_stay and not self.backend.parts(told)[0].is_converted):
            return Found(told)  # looking would not leave it ready to read
        try:
            found = with_fresh_copies(file, self.backend.look, progress)
        except CorruptFileError as error:
            if not self.backend.options.skip_corrupt:
                raise
            return error.with_traceback(None)
        if told and told.digest != found.summary.digest:
            raise file.changed()
        return found if may_stay else Found(found.summary)

    def _number_records(self) -> None:
        for (summary, loaded), number in self._waiting:
            before = len(self.shards.entries)
            self.shards.add(self.files[self._counted], summary, loaded, self.locators[number])
            self.locator_numbers += [number] * (len(self.shards.entries) - before)
            self._counted += 1
        self._waiting = []


def for_each(work: Callable[[File], Result], files: Sequence[File]) -> Iterator[Result]:
    """Work on files, in threads where that pays."""
    is_remote = any(file.is_remote for file in files)
    if is_remote or sum(file.size for file in files) >= THREADED_BYTES * len(files):
        return in_parallel(work, files, remote=is_remote)
    return map(work, files)
