"""A file, as it was when it was found."""

from __future__ import annotations

import dataclasses
import io
import os
import time
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any, ClassVar, Self, TypeAlias

from ragbag.errors import CorruptFileError, NotFoundError, UsageError, place
from ragbag.schema.dtypes import Array
from ragbag.storage.cache import discard
from ragbag.storage.cache_folder import END_OF_FILE_KEY
from ragbag.storage.failures import explained
from ragbag.storage.mapping import map_descriptor
from ragbag.storage.threads import pause, stop_if_exiting

PathArgument: TypeAlias = str | os.PathLike[str]
READ_REMEDY = "Check that it may be read or, if it is being replaced, open the data again."
READ_BUFFER = 2
"""The least there is. Unlike a bare read, a buffered one goes on past the system's 2 GiB."""


@dataclasses.dataclass(frozen=True)
class Summary:
    """All that is needed of a file until one of its records is read."""

    count: int
    digest: str
    size: int
    """In bytes, once it has been decompressed or decoded."""

    facts: dict[str, Any]
    """What its format has to know to settle the fields, as plain JSON.

    Empty if the fields are known some other way, and then only `count` is checked.
    """


@dataclasses.dataclass(frozen=True)
class File:
    name: str
    size: int
    key: str
    """Changes whenever the content may have. Keys in the cache begin with it."""

    version: str = ""
    """Like `key`, but the same on every machine."""

    inode: int = 0
    attributes: int = 0
    """A hash of its mode, owner and number of links."""

    summary: Summary | None = None
    """What a manifest or shared index says about it."""

    format: str | None = None
    metadata: dict[str, Any] | None = None
    relative: str = ""
    """Its path from the folder that was opened, or from the fixed start of a pattern."""

    is_remote: ClassVar[bool] = False

    def map(self) -> Array:
        """All of the file, or an error if it is no longer the one that was found."""
        with explained(self.name, READ_REMEDY), io.FileIO(self.name) as file:
            data = map_descriptor(file.fileno())
            self._refuse_change(os.fstat(file.fileno()))
            return data

    def read(self, start: int, size: int) -> bytes:
        """Up to `size` bytes without mapping the file, or the same error as from `map`."""
        stop_if_exiting()
        with explained(self.name, READ_REMEDY), open(self.name, "rb", READ_BUFFER) as file:  # noqa: PTH123
            file.seek(min(start, self.size))
            data = file.read(max(0, min(size, self.size - start)))
            self._refuse_change(os.fstat(file.fileno()))  # last, to see a write during the read
            return data

    def _refuse_change(self, stat: os.stat_result) -> None:
        if self.key.endswith(stamp_of(stat)):
            return
        # chmod, chown and a new hard link move ctime too, and leave the content as it was.
        found = self.inode, self.size, self.version
        is_same = found == (stat.st_ino, stat.st_size, str(stat.st_mtime_ns))
        if not is_same or self.attributes == _attributes_of(stat):
            raise self.changed()

    def discard_copies(self) -> bool:
        """Drop all that the cache holds of this file, when its content has failed a check.

        Says whether reading it again could give something else.
        """
        return discard(self.key) or self.is_remote

    def changed(self) -> CorruptFileError:
        since = "its manifest or index was written" if self.summary else "it was opened"
        remedy = "Restore it or, if the change is meant, open" if self.summary else "Open"
        return CorruptFileError(
            f"{place(self.name)} changed since {since}. {remedy} the data again."
        )

    def beside(self, name: str) -> File:
        """The file of that name in the same folder, or NotFoundError."""
        return local_file(Path(self.name).with_name(name))

    def miscounted(self, found: int, told: int) -> CorruptFileError:
        return CorruptFileError(
            f"{place(self.name)} has {found} records, but was said to have {told}. It changed or "
            "was cut short: fetch it, and open the data again."
        )

    def refreshed(self) -> Self:
        """The file that has this name now, for a caller that checks the whole of its content."""
        now = local_file(self.name)
        identity = ("size", "key", "version", "inode", "attributes")
        return self.replace(**{name: getattr(now, name) for name in identity})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def local_file(path: PathArgument) -> File:
    name = Path(path).absolute()
    with explained(name, READ_REMEDY):
        try:
            stat = name.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise not_found(name) from None
    refuse_special(name, stat)
    return found_file(str(name), str(name.resolve()), stat)


def refuse_special(name: object, stat: os.stat_result) -> None:
    if not (S_ISREG(stat.st_mode) or S_ISDIR(stat.st_mode)):
        raise UsageError(f"{place(name)} is a pipe or a device. ragbag needs a real file.")


def found_file(name: str, real_name: str, stat: os.stat_result) -> File:
    """A user's file, once any further change to it is sure to change its key.

    Some file systems, such as Lustre, keep times in whole seconds. What was cached in the second
    of a file's last change would outlive another change in that same second.
    """
    if not stat.st_ctime_ns % 10**9 and 0 <= (age := time.time() - stat.st_ctime) < 1:
        pause(1 - age)
    return file_of(name, real_name, stat)


def file_of(name: str, real_name: str, stat: os.stat_result) -> File:
    key, version = real_name + stamp_of(stat), str(stat.st_mtime_ns)
    return File(name, stat.st_size, key, version, stat.st_ino, _attributes_of(stat))


def stamp_of(stat: os.stat_result) -> str:
    # `cp -p` keeps size and mtime, but nothing keeps ctime. The inode is left out, as FUSE and
    # SMB mounts may give one file several numbers over time.
    return f"|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}{END_OF_FILE_KEY}"


def _attributes_of(stat: os.stat_result) -> int:
    return hash((stat.st_mode, stat.st_uid, stat.st_gid, stat.st_nlink))


def not_found(name: object) -> NotFoundError:
    return NotFoundError(f"{place(name)}: there is no such file or folder.")
