"""What ragbag's jobs have stored in a folder, given its manifests and markers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Set

from ragbag.errors import IS_LFS_POINTER, LFS_POINTER, CorruptFileError, UsageError, place
from ragbag.storage.files import File
from ragbag.storage.location import Listing, Location
from ragbag.storage.manifest import HIDDEN_SHARD, MANIFEST, MARKER, SHARD, Manifest, manifest_name
from ragbag.storage.threads import ask_each

HISTORIES_TRIED = 3
"""The job that began last may have committed before others, or have been moved in."""


@dataclasses.dataclass(frozen=True)
class CommittedJobs:
    """What a new job has to know of the committed ones."""

    sequence: int
    format: str | None
    fields: list[dict[str, str]]


class Folder:
    """A folder at one moment. Its manifests are read only when they are needed."""

    def __init__(
        self, location: Location, listing: Listing | None, before: Folder | None = None
    ) -> None:
        """The manifests that were read `before` are not read again."""
        self.location, self.listing = location, listing or Listing({}, [])
        self.files = self.listing.files
        self._read: dict[str, Manifest] = before._read if before else {}
        self.committed: set[str] = set()
        self.marked: set[str] = set()

        self.shards: dict[str, str] = {}
        self.hidden: dict[str, str] = {}
        """The names of shards, and their jobs."""

        self._others: list[str] = []
        for name in self.files:
            if match := SHARD.fullmatch(name):
                self.shards[name] = match["job"]
            elif match := MANIFEST.fullmatch(name):
                self.committed.add(match["job"])
            elif match := MARKER.fullmatch(name):
                self.marked.add(match["job"])
            elif match := HIDDEN_SHARD.fullmatch(name):
                self.hidden[name] = match["job"]
            else:
                self._others.append(name)
        self.unfinished = self.marked - self.committed

    def read(self, jobs: Set[str]) -> list[Manifest]:
        """These committed jobs' manifests, in the order of their commits."""
        new = [job for job in jobs if job not in self._read]
        files = [self.files[manifest_name(job)] for job in new]
        read = ask_each(Manifest.read, files, remote=any(file.is_remote for file in files))
        self._read.update(zip(new, read, strict=True))
        return sorted((self._read[job] for job in jobs), key=lambda m: (m.sequence, m.job))

    @functools.cached_property
    def replaced(self) -> set[str]:
        every = self.read(self.committed)
        overwrites = [each for each in every if each.replaces is not None]
        named = {job for each in overwrites for job in each.replaces or ()}
        # An overwrite of version 1 did not name the manifests that it found. They were all of
        # that version, and all had lower sequence numbers than its own.
        limit = max((each.sequence for each in overwrites if each.is_version_1), default=0)
        return named | {each.job for each in every if each.is_version_1 and each.sequence < limit}

    @functools.cached_property
    def manifests(self) -> list[Manifest]:
        """Those in force, in the order of their commits."""
        return [each for each in self.read(self.committed) if each.job not in self.replaced]

    @functools.cached_property
    def contents(self) -> CommittedJobs:
        """It takes one manifest's history, and the manifests that were committed after that."""
        for job in sorted(self.committed)[: -HISTORIES_TRIED - 1 : -1]:
            (recent,) = self.read({job})
            if recent.history and (described := recent.history.described(self.committed)):
                later = self.read(self.committed - described)
                if all(each.replaces is None for each in later):
                    return _contents_of([recent, *later], recent.history.fields)
        last = max((each.sequence for each in self.read(self.committed)), default=0)
        return dataclasses.replace(_contents_of(self.manifests, {}), sequence=last)

    @functools.cached_property
    def loose(self) -> list[str]:
        """The files that no job here answers for: other programs', and shards copied in."""
        known = self.committed | self.marked
        copied_in = [name for name, job in self.shards.items() if job not in known]
        return self._others + [name for name in copied_in if self.shards[name] not in self.replaced]

    @property
    def left_behind(self) -> list[str]:
        """Shards of replaced jobs that no overwrite is about to delete."""
        if any(each.replaces is not None for each in self.read(self.marked & self.committed)):
            return []
        return sorted(name for name, job in self.shards.items() if job in self.replaced)

    def shards_of(self, jobs: Set[str]) -> list[str]:
        """The names of these jobs' shards, hidden or not."""
        return [name for name, job in (self.shards | self.hidden).items() if job in jobs]

    def files_of(self, manifest: Manifest, *, check: bool) -> list[File]:
        """A job's shards, in order. Unless `check`, a shard need not be as its manifest says."""
        shards = []
        for entry in manifest.shards:
            file = self.files.get(entry.name)
            if file is None or (check and file.size != entry.size):
                if file and file.read(0, len(LFS_POINTER)) == LFS_POINTER:
                    raise UsageError(f"{place(file.name)} {IS_LFS_POINTER}")
                state = f"has {file.size} bytes, not {entry.size}" if file else "is missing"
                raise CorruptFileError(
                    f"{place((self.location / entry.name).name)}: this shard {state}. Fetch it "
                    "again, or delete the folder's _manifest files to read what is there."
                )
            summary = entry.summary if check else None
            shards.append(file.replace(summary=summary, format=manifest.format))
        return shards


def _contents_of(manifests: list[Manifest], earlier_fields: dict[str, str]) -> CommittedJobs:
    every = [earlier_fields, *(each.fields for each in manifests if each.has_records)]
    distinct = {tuple(fields.items()): fields for fields in every if fields}
    sequence = max((each.sequence for each in manifests), default=0)
    return CommittedJobs(
        sequence, manifests[0].format if manifests else None, list(distinct.values())
    )
