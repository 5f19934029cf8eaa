"""From what the user names (a file, folder, glob or list of them) to the files meant."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from ragbag.errors import NotFoundError, place
from ragbag.schema.dtypes import Array
from ragbag.storage.mapping import map_file

PathArgument: TypeAlias = str | os.PathLike[str]

_BESIDE_DATA = re.compile(
    r"^[._]|_idx$|^(readme|licen[cs]e|notice)$"
    r"|\.(idx|tfindex|index|json|jsonl|txt|md|csv|tsv|ya?ml|crc|md5|sha256|spec|pbtxt|lock|tmp|log"
    r"|py|ipynb|html)$",
    re.IGNORECASE,
)
"""Indexes, metadata and notes, which often lie in a folder of records."""


@dataclasses.dataclass(frozen=True)
class File:
    """One file, as it was when it was found."""

    name: str
    size: int
    key: str
    """Changes whenever the content may have."""

    def map(self) -> Array:
        return map_file(self.name)

    def read(self, start: int, size: int) -> bytes:
        """Up to `size` bytes, without mapping the file."""
        with Path(self.name).open("rb") as file:
            file.seek(start)
            return file.read(size)

    def refreshed(self) -> File:
        return local_file(self.name)


def local_file(path: PathArgument) -> File:
    name = Path(path).absolute()
    try:
        stat = name.stat()
    except FileNotFoundError:
        raise NotFoundError(f"{place(name)}: there is no such file or folder.") from None
    # `cp -p` keeps size and mtime, but nothing keeps ctime.
    key = f"{name.resolve()}|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}"
    return File(str(name), stat.st_size, key)


def find_files(
    paths: PathArgument | Iterable[PathArgument], storage_options: dict[str, Any] | None = None
) -> list[File]:
    """The files in order: a list's as given, and a folder's or a glob's by name."""
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not named:
        raise NotFoundError("the list of paths is empty.")
    return [local_file(found) for path in named for found in _expand(Path(path).expanduser())]


def _expand(path: Path) -> list[Path]:
    if path.is_dir():
        matches = [entry for entry in path.iterdir() if not entry.is_dir()]
    elif path.exists() or not glob.has_magic(str(path)):
        return [path]
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    data = sorted((match for match in matches if not _BESIDE_DATA.search(match.name)), key=_natural)
    if not data:
        folders = sorted(entry.name for entry in path.glob("*/")) if path.is_dir() else []
        hint = f" Open one of its folders: {', '.join(map(repr, folders[:10]))}." if folders else ""
        raise NotFoundError(f"{place(path)}: there are no data files here.{hint}")
    return [found for match in data for found in (_expand(match) if match.is_dir() else [match])]


def _natural(path: Path) -> list[Any]:
    """Sorts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [(int(piece), piece) if number % 2 else piece for number, piece in enumerate(pieces)]
