"""A file, as it was when it was found."""

from __future__ import annotations

import dataclasses
import io
import os
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any, ClassVar, Self, TypeAlias

from ragbag.errors import CorruptFileError, NotFoundError, UsageError, place
from ragbag.schema.dtypes import Array
from ragbag.storage.failures import explained
from ragbag.storage.mapping import map_descriptor

PathArgument: TypeAlias = str | os.PathLike[str]
READ_REMEDY = "Check that it may be read or, if it is being replaced, open the data again."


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
    """Changes whenever the content may have."""

    version: str = ""
    """Like `key`, but the same on every machine."""

    inode: int = 0
    summary: Summary | None = None
    """What a manifest or shared index says about it."""

    format: str | None = None
    metadata: dict[str, Any] | None = None
    relative: str = ""
    """Its path from the folder that was opened, or from the fixed start of a pattern."""

    is_remote: ClassVar[bool] = False

    def map(self) -> Array:
        with explained(self.name, READ_REMEDY), io.FileIO(self.name) as file:
            stat = os.fstat(file.fileno())
            if (stat.st_size, str(stat.st_mtime_ns)) != (self.size, self.version):
                raise self.changed()
            return map_descriptor(file.fileno())

    def read(self, start: int, size: int) -> bytes:
        """Up to `size` bytes, without mapping the file."""
        with explained(self.name, READ_REMEDY), io.FileIO(self.name) as file:
            return os.pread(file.fileno(), min(size, self.size), start)

    def changed(self) -> CorruptFileError:
        since = "its manifest or index was written" if self.summary else "it was opened"
        remedy = "Restore it or, if the change is meant, open" if self.summary else "Open"
        return CorruptFileError(
            f"{place(self.name)} changed since {since}. {remedy} the data again."
        )

    def refreshed(self) -> Self:
        """The file that has this name now."""
        now = local_file(self.name)
        return self.replace(size=now.size, key=now.key, version=now.version, inode=now.inode)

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
    return file_of(str(name), str(name.resolve()), stat)


def refuse_special(name: object, stat: os.stat_result) -> None:
    if not (S_ISREG(stat.st_mode) or S_ISDIR(stat.st_mode)):
        raise UsageError(f"{place(name)} is a pipe or a device. ragbag needs a real file.")


def file_of(name: str, real_name: str, stat: os.stat_result) -> File:
    return File(name, stat.st_size, real_name + stamp_of(stat), str(stat.st_mtime_ns), stat.st_ino)


def stamp_of(stat: os.stat_result) -> str:
    # `cp -p` keeps size and mtime, but nothing keeps ctime.
    return f"|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}"


def not_found(name: object) -> NotFoundError:
    return NotFoundError(f"{place(name)}: there is no such file or folder.")
