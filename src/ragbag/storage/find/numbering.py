"""The numbers in file names: their order, and shards such as train-00001-of-00004."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Iterable, Iterator

from ragbag.errors import UsageError, place
from ragbag.storage.files import File

NUMBERED = re.compile(
    r"(?P<stem>.*)[-_.](?P<number>[0-9]+)[-_]of[-_](?P<total>[0-9]{1,9})"
    r"(?:-(?P<hash>[0-9a-f]{8,}))?(?P<rest>[-_][^.]*)?(?:\..*)?"
)
"""The Hugging Face Hub's older shards end in a hash."""

_NUMBER = re.compile(r"[0-9]+")
_AS_ZEROS = str.maketrans("123456789", "0" * 9)


def natural(name: str) -> str:
    """A key that sorts part-2 before part-10."""
    return _NUMBER.sub(_number_key, name)


def _number_key(match: re.Match[str]) -> str:
    digits = match[0].lstrip("0")
    return f"\0{chr(len(digits))}{digits}{match[0]}\0"


def in_natural_order(names: list[str]) -> list[str]:
    shapes = set("\0".join(names).translate(_AS_ZEROS).split("\0"))
    # Numbers of equal width sort as text, which is several times as fast.
    return sorted(names) if len(shapes) == 1 else sorted(names, key=natural)


def refuse_generations(files: Iterable[File]) -> None:
    """Shards that were written again under other names would give each record twice."""
    totals: dict[object, tuple[int, File]] = {}
    hashes: dict[object, tuple[str, File]] = {}
    for file, series, match in _numbered(files):
        total, first = totals.setdefault(series, (int(match["total"]), file))
        mark, twin = hashes.setdefault((series, int(match["number"])), (match["hash"], file))
        if total != int(match["total"]) or mark != match["hash"]:
            other = first if total != int(match["total"]) else twin
            raise UsageError(
                f"{place(file.name)} and {place(other.name)} are shards of two different "
                "generations. Delete the older ones, or name one generation with a glob."
            )


def warn_of_gaps(files: Iterable[File]) -> None:
    """Only a warning, as people also fetch a few shards on purpose."""
    found: dict[tuple[str, int], list[str]] = collections.defaultdict(list)
    for _, (folder, stem, _), match in _numbered(files):
        found[stem, int(match["total"])].append(folder)  # one series may span several folders
    for (stem, total), folders in found.items():
        if len(folders) < total:
            warnings.warn(
                f"{place(folders[0])} has only {len(folders)} of the {total} shards of {stem!r}. "
                "If that is meant, open them with a glob.",
                stacklevel=1,
            )


def _numbered(files: Iterable[File]) -> Iterator[tuple[File, tuple[str, str, str], re.Match[str]]]:
    for file in files:
        folder, _, name = file.name.rpartition("/")
        if match := NUMBERED.fullmatch(name):
            yield file, (folder, match["stem"], match["rest"]), match
