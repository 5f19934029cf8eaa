"""A path or URL, and the few things that ragbag does there."""

from __future__ import annotations

import abc
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from stat import S_ISLNK

from ragbag.storage.failures import explained
from ragbag.storage.files import READ_REMEDY, File, found_file, local_file
from ragbag.storage.publish import PendingFile, refuse_existing


@dataclasses.dataclass
class Listing:
    files: Mapping[str, File]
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


class _LocalFiles(Mapping[str, File]):
    """A folder's files. Each is examined only when it is asked for, as there may be millions."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        self._folder, self._real = folder, folder.resolve()
        self._files: dict[str, File | None] = dict.fromkeys(names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> File:
        file = self._files[name] = self._files[name] or self._examine(name)
        return file

    def _examine(self, name: str) -> File:
        path = self._folder / name
        with explained(path, READ_REMEDY):
            stat = path.lstat()
        if not S_ISLNK(stat.st_mode):
            return found_file(str(path), f"{self._real}/{name}", stat)
        # A broken link to data must fail when it is read, and not just go missing.
        return local_file(path) if path.exists() else File(str(path), 1, str(path))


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
        names, folders = list[str](), list[str]()
        with explained(self.name, READ_REMEDY), os.scandir(self.path) as entries:
            for entry in entries:
                (folders if entry.is_dir() else names).append(entry.name)
        return Listing(_LocalFiles(self.path, names), folders)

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
