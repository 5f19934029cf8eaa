"""Adding shards to a folder, so that all of them appear at once or none ever does.

A job leaves a marker, stores its shards, and commits by writing its manifest. Readers ignore the
shards of a job that has a marker and no manifest, so object stores need no rename.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ragbag.errors import Error, ExistsError, place
from ragbag.storage import manifest as names
from ragbag.storage.commit_lock import commit_lock
from ragbag.storage.find.kinds import may_be_shard
from ragbag.storage.folder import Folder
from ragbag.storage.integrity import BOOT_ID
from ragbag.storage.location import LocalLocation, Location
from ragbag.storage.locks import if_unused, lock, taking_turns
from ragbag.storage.manifest import HIDDEN_SHARD, SHARD, History, ListedFile, Manifest, job_of
from ragbag.storage.publish import PendingFile

Mode: TypeAlias = Literal["create", "append", "overwrite"]


@dataclasses.dataclass(frozen=True)
class StagingArea:
    """Where a job's shards wait for its commit. Any process or machine may be given one."""

    folder: Location
    job: str

    def put(self, name: str, pending: PendingFile) -> None:
        # On a disk they wait under hidden names, so that other programs' globs miss them too.
        if isinstance(self.folder, LocalLocation):
            (self.folder / names.hidden_name(name)).put(pending, overwrite=False)
        else:
            (self.folder / name).put(pending, overwrite=True)


@dataclasses.dataclass(frozen=True)
class Joined:
    """How a job's records fit in with those that the folder holds."""

    fields: dict[str, str]
    """Of all the records together."""

    split: str | None = None


class Job:
    def __init__(self, folder: Location, mode: Mode) -> None:
        self._folder, self._mode, self._id = folder, mode, names.new_job()
        self._path = folder.path if isinstance(folder, LocalLocation) else None
        self.staging = StagingArea(folder, self._id)
        self._made_folder = self._path is not None and not self._path.exists()
        is_shared = self._path is not None and not self._made_folder
        with self._turn() if is_shared else contextlib.nullcontext():
            self.found = Folder(folder, folder.listing())
            self._refuse_conflict(self.found)
            # Read now, so that a damaged manifest stops the job before it has done its work.
            _ = self.found.manifests if mode == "overwrite" else self.found.contents
        marker = PendingFile(folder.workplace())
        marker.write(_this_machine())
        lock(marker.fileno(), fcntl.LOCK_SH)
        self._sign_of_life = os.fdopen(os.dup(marker.fileno()), "rb")
        (folder / names.marker_name(self._id)).put(marker, overwrite=self._path is None)
        with contextlib.suppress(OSError, Error):  # another job may be sweeping the same files
            self._sweep(self.found)

    def _turn(self) -> contextlib.AbstractContextManager[None]:
        if self._path:
            return taking_turns(self._path)
        # Appends to data that was there do not conflict, and thousands may finish together.
        if self._mode == "append" and self.found.committed:
            return contextlib.nullcontext()
        return commit_lock(self._folder, self._id)

    def _look(self) -> Folder:
        return Folder(self._folder, self._folder.listing(), self.found)

    def _refuse_conflict(self, folder: Folder) -> None:
        if self._mode == "append":
            return
        where, data = place(self._folder.name), list(filter(may_be_shard, folder.loose))
        if self._mode == "create" and (folder.committed or data):
            raise ExistsError(
                f"{where} already holds data. Pass append=True to add to it, or overwrite=True to "
                "replace it."
            )
        if foreign := [name for name in data if not SHARD.fullmatch(name)]:
            raise ExistsError(
                f"{where} holds files that are not ragbag's shards, such as {min(foreign)!r}, and "
                "overwrite=True deletes no others. Remove them, or write to another folder."
            )

    def commit(
        self,
        format: str,
        fields: dict[str, str],
        metadata: dict[str, Any],
        shards: list[ListedFile],
        join: Callable[[Folder], Joined],
    ) -> None:
        """`join` is asked in an append, and may refuse to add to what the folder holds by now."""
        with self._turn():
            folder = self._look()
            self._refuse_conflict(folder)
            if self._mode == "append":
                joined = join(folder)
            else:
                joined = Joined(fields if any(shard.summary.count for shard in shards) else {})
            replaces, kept = None, folder.committed
            if self._mode == "overwrite":
                # Earlier replacements are named again, for copies that still hold their shards.
                copied_in = filter(None, (job_of(name, SHARD) for name in folder.loose))
                replaces, kept = sorted({*folder.committed, *folder.replaced, *copied_in}), set()
            history = History.of({*kept, self._id}, folder.unfinished, joined.fields)
            sequence = 1 + folder.contents.sequence
            manifest = Manifest(
                self._id,
                sequence,
                replaces,
                format,
                fields,
                metadata,
                shards,
                joined.split,
                history,
            )
            self._reveal(folder, shards)
            self._flush()
            target = self._folder / names.manifest_name(self._id)
            target.put_bytes(manifest.encode(), overwrite=self._path is None)
            self._flush()
            self._sign_of_life.close()
            with contextlib.suppress(OSError, Error):  # it is committed, and the next job sweeps
                self._clean_up_after(manifest, folder)

    def _reveal(self, folder: Folder, shards: list[ListedFile]) -> None:
        for shard in shards:
            name = names.hidden_name(shard.name) if self._path else shard.name
            if name not in folder.files or folder.files[name].size != shard.size:
                raise Error(
                    f"{place(self._folder.name)}: the shard {shard.name!r} went missing before the "
                    "job ended, so nothing was published. Every writer must see the same folder."
                )
            if self._path:
                (self._path / name).rename(self._path / shard.name)

    def _flush(self) -> None:
        """After a power cut, a manifest must not have outlived the names of its shards."""
        if self._path:
            descriptor = os.open(self._path, os.O_RDONLY)
            with contextlib.suppress(OSError):  # not every file system can
                os.fsync(descriptor)
            os.close(descriptor)

    def abort(self, *, writers_have_stopped: bool = True) -> None:
        """Remove what was stored. Whatever cannot be removed stays marked as unfinished."""
        with self._sign_of_life, contextlib.suppress(OSError, Error):
            listing = self._folder.listing()
            if listing is None or names.manifest_name(self._id) in listing.files:
                return
            mine = [name for name in listing.files if job_of(name, SHARD, HIDDEN_SHARD) == self._id]
            self._folder.delete(mine)
            if writers_have_stopped:
                self._folder.delete([names.marker_name(self._id)])
            if self._path and self._made_folder and self._mode != "append":
                self._path.rmdir()

    def _clean_up_after(self, manifest: Manifest, folder: Folder) -> None:
        """Delete what a commit made useless. Its marker goes last, to show that this is done."""
        replaced = set(manifest.replaces or ())
        listed = {shard.name for shard in manifest.shards}
        listed.update([names.hidden_name(name) for name in listed])
        shards = folder.shards_of({*replaced, manifest.job})
        self._folder.delete(name for name in shards if name not in listed)
        self._folder.delete(map(names.manifest_name, replaced & folder.committed))
        self._folder.delete([names.marker_name(manifest.job)])

    def _sweep(self, folder: Folder) -> None:
        """Finish the cleaning up that other jobs did not live to do."""
        for manifest in folder.read(folder.marked & folder.committed):
            self._clean_up_after(manifest, folder)
        if self._path:
            for job in folder.unfinished - {self._id}:
                self._sweep_if_dead(self._path / names.marker_name(job), job)
            for name, job in folder.hidden.items():  # a worker may have outlived its job
                if not (self._path / names.marker_name(job)).exists():
                    self._folder.delete([name])

    def _sweep_if_dead(self, marker: Path, job: str) -> None:
        """A free lock proves it only here: not every shared file system shares its locks."""
        with contextlib.suppress(OSError), if_unused(marker) as is_unused:
            if is_unused and marker.read_bytes() == _this_machine():
                folder = self._look()  # it may have committed just before it ended
                if job in folder.unfinished:
                    self._folder.delete(folder.shards_of({job}))
                    marker.unlink()


def _this_machine() -> bytes:
    boot = BOOT_ID.read_text().strip() if BOOT_ID.exists() else ""
    return f"{socket.gethostname()} {boot}\n".encode()
