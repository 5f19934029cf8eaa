"""The files that a Hub dataset's card lists for a split."""

from __future__ import annotations

import dataclasses
import glob
import itertools
import re
from collections.abc import Callable, Iterator

from ragbag.errors import NotFoundError, UsageError, place
from ragbag.storage.find.card import Card, Config
from ragbag.storage.find.file_group import SEPARATOR
from ragbag.storage.find.splits import ALL, no_such, shown
from ragbag.storage.find.walk import Branch, Group, Walk
from ragbag.storage.location import Listing, Location


def patterns_of(config: Config, split: str | None, where: str) -> list[str]:
    known = list(config.splits)
    if split in config.splits:
        return config.splits[split]
    if split == ALL or (split is None and len(known) == 1):
        return config.patterns
    if split is None:
        raise UsageError(
            f"{place(where)} has the splits {shown(known)}. Name one in split=, or {ALL!r} for "
            "every file."
        )
    raise no_such(split, known, where)


def listed_groups(
    walk: Walk, root: Location, listing: Listing, card: Card, wanted: list[str]
) -> list[Group]:
    """What the `wanted` patterns match, in their order. Data that no config lists is noted."""
    every = [pattern for config in card.configs.values() for pattern in config.patterns]
    groups = list(walk.tree(Branch(root), listing, _is_anothers(wanted, every)))
    is_listed = _matcher(every)
    walk.pass_over(_filtered(groups, lambda path: not is_listed(path)))
    matching = []
    for pattern in wanted:
        found = list(_filtered(groups, _matcher([pattern])))
        if not found and not glob.has_magic(pattern):
            raise NotFoundError(
                f"{place(root.name)}: README.md lists {pattern!r}, but there is no such data file "
                "that ragbag reads. Fetch it, or open the others with a glob."
            )
        matching += found
    return matching


def _is_anothers(wanted: list[str], every: list[str]) -> Callable[[Branch], bool]:
    """Tells the folders of other configs and splits. There may be thousands, a request each."""
    ours, theirs = _folders_leading_to(wanted), _folders_leading_to(every)
    has_subfolders = [each for each in wanted if re.search(r"\*\*|[*?[].*/", each)]
    searched_whole = tuple(map(_fixed_start, has_subfolders))

    def is_anothers(folder: Branch) -> bool:
        is_ours = folder.prefix in ours or folder.prefix.startswith(searched_whole)
        return folder.prefix in theirs and not is_ours

    return is_anothers


def _folders_leading_to(patterns: list[str]) -> set[str]:
    starts = (re.findall("[^/]*/", _fixed_start(pattern)) for pattern in patterns)
    return {folder for parts in starts for folder in itertools.accumulate(parts)}


def _fixed_start(pattern: str) -> str:
    """The folder that all of a pattern's matches lie under."""
    folders = itertools.takewhile(lambda part: not glob.has_magic(part), pattern.split("/")[:-1])
    return "".join(f"{folder}/" for folder in folders)


def _filtered(groups: list[Group], keep: Callable[[str], object]) -> Iterator[Group]:
    for group in groups:
        if names := [name for name in group.names if keep(group.branch.prefix + name)]:
            yield dataclasses.replace(group, joined_names=SEPARATOR.join(names))


def _matcher(patterns: list[str]) -> Callable[[str], object]:
    """For paths from the root, with fsspec's meaning of `*` and `**`, as on the Hub."""
    from fsspec.utils import glob_translate

    # The Hub's documents also give `**.csv`, for such files at any depth.
    spelled = [re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", pattern) for pattern in patterns]
    spelled = [re.sub(r"(?<=[^/*])\*\*+", "*", pattern) for pattern in spelled]
    return re.compile("|".join(map(glob_translate, spelled)) or "(?!)").match
