"""What users give: paths, choices, lines of text, and the names of contigs and samples."""

from __future__ import annotations

import collections
import difflib
import glob
import gzip
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
from isal import isal_zlib

from ragbag.arguments import whole_number
from ragbag.errors import NotFoundError, UsageError, place
from ragbag.schema.dtypes import Int64Array
from ragbag.storage.find.numbering import natural

PathLike: TypeAlias = str | os.PathLike[str]

INFLATE_ERROR = cast(type[Exception], isal_zlib.error)
"""isal's own type hints wrongly call this class an instance."""

NAMES_SHOWN = 5
MAX_LINE = 2**26
"""The characters in a line. A table of phenotypes has a column for each person."""


def existing_file(path: PathLike, what: str) -> Path:
    file = Path(path).expanduser()
    if not file.exists() or file.is_dir():
        raise NotFoundError(f"{place(path)}: there is no {what} here.")
    return file.absolute()


def matching_files(given: PathLike | Iterable[PathLike], what: str) -> list[Path]:
    """One file, those that match a pattern with their numbers in order, or a list of either."""
    if isinstance(given, set | frozenset) or not isinstance(given, str | os.PathLike | Iterable):
        raise UsageError(f"give each {what} by a path or a pattern, or in a list; not {given!r}.")
    files = []
    for each in [given] if isinstance(given, str | os.PathLike) else given:
        if not isinstance(each, str | os.PathLike):
            raise UsageError(f"a {what} is given by its path, not by {each!r}.")
        path = Path(each).expanduser()
        folder = glob.escape(str(path.parent)) if path.parent.is_dir() else path.parent
        found = [] if path.exists() else glob.glob(f"{folder}/{path.name}")  # noqa: PTH207
        files += [existing_file(file, what) for file in sorted(found, key=natural) or [str(each)]]
    if not files:
        raise UsageError(f"no {what} was given.")
    return files


def choice(name: str, value: Any, allowed: Sequence[str]) -> int:
    """Which of the allowed values an option has."""
    if not isinstance(value, str) or value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return allowed.index(value)


def swapped_order(pairs: Iterable[tuple[int, int]], count: int) -> Int64Array:
    """The numbers below `count`, with those of each pair in one another's place."""
    order, seen = np.arange(count), set[int]()
    for pair in pairs:
        if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise UsageError(
                f"pairs must list (plus, minus) places, such as [(0, 1)], not {pair!r}."
            )
        plus, minus = (whole_number("a place in pairs", each, 0, count - 1) for each in pair)
        if (plus in seen or minus in seen) and order[plus] != minus:
            raise UsageError(f"pairs: a place in {(plus, minus)} is in another pair too.")
        order[plus], order[minus] = minus, plus
        seen |= {plus, minus}
    return order


def numbered_lines(path: PathLike, what: str) -> Iterator[tuple[int, str]]:
    """The lines of a plain or gzipped file that are not blank, stripped."""
    file = existing_file(path, what)
    opener: Any = gzip.open if file.suffix in (".gz", ".bgz") else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise UsageError(f"{place(path)}, line {number}: too long for a {what}.")
                if line := line.strip():
                    yield number, line
    except (UnicodeError, OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"{place(path)}: cannot read this {what} as UTF-8 text ({error}). Save it as UTF-8."
        ) from error


def some(names: Iterable[str], like: str = "") -> str:
    """A few names for a message: those most like a wrong one, or else the first."""
    names = list(names)
    shown = difflib.get_close_matches(like, names, NAMES_SHOWN) or names[:NAMES_SHOWN]
    return ", ".join(map(repr, shown)) + (f" ({len(names)} in all)" if names != shown else "")


class ContigNames:
    """Finds a contig by its name, or by the one other spelling: `1` and `chr1`, `M` and `MT`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact = {name: number for number, name in enumerate(self.names)}
        self._alike = collections.defaultdict(list)
        for name in self.names:
            self._alike[plain_contig_name(name)].append(name)

    def find(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        alike = self._alike.get(plain_contig_name(name), ())
        return self._exact[alike[0]] if len(alike) == 1 else None

    def number(self, name: str, where: str) -> int:
        number = self.find(name)
        if number is not None:
            return number
        if alike := self._alike.get(plain_contig_name(name)):
            raise UsageError(f"{where}: the contig {name!r} could be any of {some(alike)}.")
        raise UsageError(
            f"{where}: the reference has no contig {name!r}. It has {some(self.names, name)}."
        )


def plain_contig_name(name: str) -> str:
    """What the spellings of one contig's name have in common."""
    plain = name.lower().removeprefix("chr")
    return "m" if plain == "mt" else plain


def sample_numbers(
    wanted: PathLike | Iterable[str] | None, names: Sequence[str], holder: str
) -> list[int]:
    """The places among `names` of all samples, some, one, or those in a file with one a line."""
    if wanted is None:
        return list(range(len(names)))
    numbers = {name: number for number, name in enumerate(names)}
    if isinstance(wanted, set | frozenset):  # its order would differ from one run to the next
        wanted = sorted(wanted, key=lambda name: numbers.get(name, -1))
    if isinstance(wanted, str) and (wanted in numbers or not Path(wanted).expanduser().exists()):
        source, entries = "samples", [("", wanted)]
    elif isinstance(wanted, str | os.PathLike):
        source = place(wanted)
        lines = numbered_lines(wanted, "sample list")
        entries = [(f", line {number}", line) for number, line in lines if line[0] != "#"]
    elif not isinstance(wanted, Iterable):
        raise UsageError(f"samples must be a list of names or a file of them, not {wanted!r}.")
    else:
        source, entries = "samples", [(f"[{n}]", name) for n, name in enumerate(wanted)]
    chosen: dict[str, int] = {}
    for where, name in entries:
        if not isinstance(name, str):
            raise UsageError(f"{source}{where}: give each sample's name as text, not {name!r}.")
        if name not in numbers:
            name = name.strip('"')  # as R and spreadsheets write them
        if name not in numbers:
            kind = "sample" if where else "sample, and there is no file,"
            raise UsageError(
                f"{source}{where}: {holder} has no {kind} {name!r}. It has {some(names, name)}."
            )
        if name in chosen:
            raise UsageError(f"{source}{where}: the sample {name!r} is listed twice.")
        chosen[name] = numbers[name]
    if not chosen:
        raise UsageError(f"{source}: no sample is listed.")
    return list(chosen.values())
