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
from ragbag.storage.folder import Folder
from ragbag.storage.location import LocalLocation, Location
from ragbag.storage.locks import if_unused, lock, taking_turns
from ragbag.storage.manifest import HIDDEN_SHARD, SHARD, Entry, Manifest, job_of
from ragbag.storage.publish import PendingFile

Mode: TypeAlias = Literal["create", "append", "overwrite"]
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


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


class Job:
    def __init__(self, folder: Location, mode: Mode) -> None:
        self._folder, self._mode, self._id = folder, mode, names.new_job()
        self._path = folder.path if isinstance(folder, LocalLocation) else None
        self._latest: Folder | None = None
        self.staging = StagingArea(folder, self._id)
        self._made_folder = self._path is not None and not self._path.exists()
        with contextlib.nullcontext() if self._made_folder else self._turn():
            self.found = self._look()
        self._refuse_conflict(self.found)
        marker = PendingFile(folder.workplace())
        marker.write(_this_machine())
        lock(marker.fileno(), fcntl.LOCK_SH)
        self._sign_of_life = os.fdopen(os.dup(marker.fileno()), "rb")
        (folder / names.marker_name(self._id)).put(marker, overwrite=self._path is None)
        self._sweep(self.found)

    def _turn(self) -> contextlib.AbstractContextManager[None]:
        return taking_turns(self._path) if self._path else contextlib.nullcontext()

    def _look(self) -> Folder:
        self._latest = Folder(self._folder, self._folder.listing(), self._latest)
        return self._latest

    def _refuse_conflict(self, folder: Folder) -> None:
        where = place(self._folder.name)
        if self._mode == "create" and (folder.manifests or folder.loose):
            raise ExistsError(
                f"{where} already holds data. Pass append=True to add to it, or overwrite=True to "
                "replace it."
            )
        foreign = [name for name in folder.loose if not SHARD.fullmatch(name)]
        if self._mode == "overwrite" and foreign:
            raise ExistsError(
                f"{where} holds files that are not ragbag's shards, such as {foreign[0]!r}, and "
                "overwrite=True deletes no others. Remove them, or write to another folder."
            )

    def commit(
        self,
        format: str,
        fields: dict[str, str],
        metadata: dict[str, Any],
        shards: list[Entry],
        check: Callable[[Folder], None],
    ) -> None:
        """`check` may refuse to add to what the folder holds by now."""
        with self._turn():
            folder = self._look()
            self._refuse_conflict(folder)
            replaces = None
            if self._mode == "overwrite":
                replaces = sorted({job_of(n, SHARD) or "" for n in folder.loose} | folder.replaced)
            else:
                check(folder)
            self._reveal(folder, shards)
            sequence = 1 + max((each.sequence for each in folder.manifests), default=0)
            manifest = Manifest(self._id, sequence, replaces, format, fields, metadata, shards)
            self._flush()
            target = self._folder / names.manifest_name(self._id)
            target.put_bytes(manifest.encode(), overwrite=self._path is None)
            self._flush()
            self._sign_of_life.close()
            with contextlib.suppress(OSError, Error):  # it is committed, and the next job sweeps
                self._sweep(self._look())

    def _reveal(self, folder: Folder, shards: list[Entry]) -> None:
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

    def _sweep(self, folder: Folder) -> None:
        """Delete what no reader or writer can need. Shards go before what marks them."""
        listed = {shard.name for manifest in folder.manifests for shard in manifest.shards}
        ended = folder.committed | folder.replaced
        self._folder.delete(name for name in folder.names_of(ended) if name not in listed)
        superseded = map(names.manifest_name, folder.replaced)
        ends = [*superseded, *map(names.marker_name, folder.committed)]
        self._folder.delete(name for name in ends if name in folder.files)
        if self._path:
            for job in folder.unfinished - {self._id}:
                self._sweep_if_dead(self._path / names.marker_name(job), job)
            for name in folder.files:  # a worker may have outlived its job, and the job's marker
                owner = job_of(name, HIDDEN_SHARD)
                if owner and not (self._path / names.marker_name(owner)).exists():
                    self._folder.delete([name])

    def _sweep_if_dead(self, marker: Path, job: str) -> None:
        """A free lock proves it only here: not every shared file system shares its locks."""
        with contextlib.suppress(OSError), if_unused(marker) as is_unused:
            if is_unused and marker.read_bytes() == _this_machine():
                folder = self._look()  # it may have committed just before it ended
                if job in folder.unfinished:
                    self._folder.delete(folder.names_of({job}))
                marker.unlink()


def _this_machine() -> bytes:
    boot = BOOT_ID.read_text().strip() if BOOT_ID.exists() else ""
    return f"{socket.gethostname()} {boot}\n".encode()
