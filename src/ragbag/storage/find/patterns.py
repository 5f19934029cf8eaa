"""Globs, and brace patterns such as train-{000..099}.tar."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from ragbag.errors import LimitError, place
from ragbag.limits import MAX_PATTERN_NAMES
from ragbag.storage.find.numbering import natural
from ragbag.storage.find.walk import Branch, Group, Walk
from ragbag.storage.location import Listing, LocalLocation, Location
from ragbag.storage.threads import ask_each

ANY_FOLDERS = "**"
_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{}]*,[^{}]*)\}")
_RANGE = re.compile(r"([0-9]+)\.\.([0-9]+)")


def has_braces(name: str) -> bool:
    return bool(_BRACES.search(name))


def start_of_braces(name: str) -> str:
    """The folder that all of the pattern's names lie under, with a slash at its end."""
    return _BRACES.split(name)[0].rpartition("/")[0] + "/"


def expand_braces(pattern: str, shown: str) -> list[str]:
    """As a shell does. `shown` is the pattern without credentials."""
    pieces = _BRACES.split(pattern)
    if math.prod(len(_choices(piece)[0]) for piece in pieces[1::2]) > MAX_PATTERN_NAMES:
        raise LimitError(
            f"{place(shown)} stands for more than {MAX_PATTERN_NAMES:,} names. Check its numbers."
        )
    columns = [[piece] for piece in pieces]
    for position in range(1, len(pieces), 2):
        choices, width = _choices(pieces[position])
        columns[position] = [str(choice).zfill(width) for choice in choices]
    return list(map("".join, itertools.product(*columns)))


def _choices(body: str) -> tuple[Sequence[object], int]:
    """What one pair of braces stands for, and the width that zeros pad it to."""
    if not (match := _RANGE.fullmatch(body)):
        return body.split(","), 0
    first, last = map(int, match.groups())
    is_padded = any(len(end) > 1 and end.startswith("0") for end in match.groups())
    step = 1 if first <= last else -1
    return range(first, last + step, step), max(map(len, match.groups())) if is_padded else 0


def is_web(location: Location) -> bool:
    return location.name.startswith(("http://", "https://"))


def is_glob(location: Location) -> bool:
    return "*" in location.name if is_web(location) else glob.has_magic(location.name)


def split_glob(location: Location) -> tuple[Location, list[str]]:
    """The folder at a glob's fixed start, and the parts of the path after it."""
    parts: list[str] = []
    while is_glob(location) and location.parent.name != location.name:
        if isinstance(location, LocalLocation) and location.path.is_dir():
            break  # the working folder's own name is no pattern
        parts.insert(0, unquote(location.base_name) if is_web(location) else location.base_name)
        location = location.parent
    return location, parts


class Glob:
    """The files that one pattern matches, and those in the folders that it matches."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self.has_folders = False

    def groups(self, branch: Branch, listing: Listing, parts: list[str]) -> Iterator[Group]:
        part, rest = parts[0], parts[1:]
        if part == ANY_FOLDERS:
            yield from self._anywhere(branch, listing, rest)
            return
        if not rest and (names := _matching(list(listing.files), part)):
            yield from self._walk.groups(branch, listing, set(names))
        folders = sorted(_matching(listing.folders, part), key=natural)
        children = [branch.child(name) for name in folders]
        is_remote = not isinstance(branch.location, LocalLocation)
        listings = ask_each(lambda child: child.location.listing(), children, remote=is_remote)
        for child, inner in zip(children, listings, strict=True):
            if inner and rest:
                yield from self.groups(child, inner, rest)
            elif inner:
                self.has_folders = True
                yield from self._walk.tree(child, inner)

    def _anywhere(self, branch: Branch, listing: Listing, rest: list[str]) -> Iterator[Group]:
        if rest in ([], ["*"]):
            self.has_folders = True
            yield from self._walk.groups(branch, listing)
        else:
            yield from self.groups(branch, listing, rest)
        for child, inner in self._walk.subfolders(branch, listing):
            yield from self._anywhere(child, inner, rest)


def _matching(names: list[str], pattern: str) -> list[str]:
    if pattern in names:  # such as a folder called run[1]
        return [pattern]
    matches = re.compile(fnmatch.translate(pattern)).match
    return [name for name in names if matches(name) and (name[0] != "." or pattern[0] == ".")]
