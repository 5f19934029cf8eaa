"""A path or URL, and the few things that ragbag does there."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import glob
import os
from collections.abc import Iterable
from pathlib import Path

from ragbag.storage.failures import explained
from ragbag.storage.files import READ_REMEDY, File, file_of, local_file
from ragbag.storage.publish import PendingFile, refuse_existing


@dataclasses.dataclass
class Listing:
    files: dict[str, File]
    folders: list[str]


class Location(abc.ABC):
    name: str
    """For messages. It holds no credentials."""

    @property
    def base_name(self) -> str:
        return self.name.rstrip("/").rpartition("/")[2]

    @property
    @abc.abstractmethod
    def parent(self) -> Location: ...

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @abc.abstractmethod
    def file(self) -> File:
        """The file here, or NotFoundError."""

    @abc.abstractmethod
    def listing(self) -> Listing | None:
        """What is in this folder. None if it is not one."""

    @abc.abstractmethod
    def matches(self) -> list[tuple[Location, File | None]] | None:
        """What this glob matches, with None for a folder. None if it is not a glob."""

    @abc.abstractmethod
    def workplace(self) -> Path:
        """A local folder in which to write the files that will be put in this folder."""

    @abc.abstractmethod
    def put(self, pending: PendingFile, *, overwrite: bool) -> None:
        """Publish a file here, whole or not at all."""

    @abc.abstractmethod
    def refuse_existing(self) -> None: ...

    @abc.abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Remove files from this folder, if they are there."""

    def put_bytes(self, data: bytes, *, overwrite: bool) -> None:
        pending = PendingFile(self.parent.workplace())
        pending.write(data)
        self.put(pending, overwrite=overwrite)


class LocalLocation(Location):
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.name = str(self.path)

    @property
    def parent(self) -> LocalLocation:
        return LocalLocation(self.path.parent)

    def __truediv__(self, name: str) -> LocalLocation:
        return LocalLocation(self.path / name)

    def file(self) -> File:
        return local_file(self.path)

    def listing(self) -> Listing | None:
        if not self.path.is_dir():
            return None
        listing, real = Listing({}, []), self.path.resolve()
        with explained(self.name, READ_REMEDY), os.scandir(self.path) as entries:
            for entry in entries:
                if entry.is_dir():
                    listing.folders.append(entry.name)
                elif entry.is_symlink():
                    # A broken link to data must fail when it is read, and not just go missing.
                    is_sound = Path(entry).exists()
                    found = local_file(entry) if is_sound else File(entry.path, 1, entry.path)
                    listing.files[entry.name] = found
                else:
                    with contextlib.suppress(FileNotFoundError):  # a job has just renamed it
                        name = f"{real}/{entry.name}"
                        listing.files[entry.name] = file_of(entry.path, name, entry.stat())
        return listing

    def matches(self) -> list[tuple[Location, File | None]] | None:
        if not glob.has_magic(self.name) or self.path.exists():
            return None
        # The working folder's own name is no pattern.
        here = Path.cwd()
        pattern = self.path.relative_to(here) if self.path.is_relative_to(here) else self.path
        found = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
        return [(LocalLocation(p), None if p.is_dir() else local_file(p)) for p in found]

    def workplace(self) -> Path:
        self.path.mkdir(parents=True, exist_ok=True)
        return self.path

    def put(self, pending: PendingFile, *, overwrite: bool) -> None:
        pending.publish(self.path, overwrite=overwrite)

    def refuse_existing(self) -> None:
        refuse_existing(self.path)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
