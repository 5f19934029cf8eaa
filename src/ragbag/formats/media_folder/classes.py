"""Class names and labels, from the subfolders in which pictures or sounds lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ragbag.errors import Error
from ragbag.formats.media_suffixes import media_type
from ragbag.schema.dtypes import Int64Array
from ragbag.storage.find import FileGroup
from ragbag.storage.find.file_group import SEPARATOR
from ragbag.storage.find.splits import word_in
from ragbag.storage.location import Location

UNLABELLED = -1


class Classes(NamedTuple):
    names: list[str]
    labels: Int64Array
    """For each file, its class's place among the names, or UNLABELLED."""


def classes_of(groups: Sequence[FileGroup]) -> Classes | None:
    """A class is a folder at the first level where the files part ways, however deep they lie.

    None means that the folders are no classes.
    """
    runs = [(group.root, run) for group in groups for run in group.paths.runs]
    folders = [f"{root.name.rstrip('/')}/{run.prefix}".split("/")[:-1] for root, run in runs]
    depth = _depth_of_classes(folders, is_nested=bool(runs[0][1].prefix))
    own = {parts[depth] for parts in folders if len(parts) > depth}
    if _are_splits(own):  # split="all" joins splits that have no classes
        return None
    (root, run), parts = runs[0], folders[0]
    parent = root / run.prefix.rstrip("/") if run.prefix else root
    for _ in parts[depth:]:
        parent = parent.parent
    names = sorted(_with_other_splits(own, parent, media_type(groups[0].paths[0])))
    if len(names) < 2:
        return None
    numbers = {name: number for number, name in enumerate(names)}
    labels = [numbers[parts[depth]] if len(parts) > depth else UNLABELLED for parts in folders]
    return Classes(names, np.repeat(labels, [run.names.count(SEPARATOR) + 1 for _, run in runs]))


def _depth_of_classes(folders: list[list[str]], *, is_nested: bool) -> int:
    """How many folders lie above the classes: those that all files share, and then a split."""
    levels = zip(*folders, strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    if all(len(parts) == depth for parts in folders):
        return depth - is_nested  # one subfolder may be a class that other splits have too
    if all(len(parts) > depth for parts in folders) and _are_splits(p[depth] for p in folders):
        return depth + 1
    return depth


def _are_splits(names: Iterable[str]) -> bool:
    """Whether the names differ only in a split's word, as train2017 and val2017 do."""
    words = {name.lower(): word_in(name) for name in names}
    rests = {name.replace(word, "") for name, word in words.items() if word}
    return all(words.values()) and len(rests) <= 1


def _with_other_splits(own: set[str], parent: Location, kind: type | None) -> set[str]:
    """A split may lack a class, and must still give the rest the numbers that other splits do."""
    if not word_in(split := parent.base_name):
        return own
    others = [name for name in _subfolders(parent.parent) if name != split]
    splits = [parent.parent / name for name in others if _are_splits([name, split])]
    listed, names = [(each, set(_subfolders(each))) for each in splits], set(own)
    # Splits that share no class, as in few-shot learning, are numbered apart.
    while related := [(each, theirs) for each, theirs in listed if theirs & names]:
        for each, theirs in related:
            listed.remove((each, theirs))
            names |= {name for name in theirs - names if _holds_members(each / name, kind)}
    return names


def _subfolders(folder: Location) -> list[str]:
    try:
        listing = folder.listing()
    except Error:  # the user may be allowed to list only the split that was opened
        return []
    return [name for name in listing.folders if not name.startswith(".")] if listing else []


def _holds_members(folder: Location, kind: type | None) -> bool:
    if (listing := folder.listing()) is None:
        return False
    inside = (name for name in listing.folders if not name.startswith("."))
    return any(media_type(name) is kind and name[0] != "." for name in listing.files) or any(
        _holds_members(folder / name, kind) for name in inside
    )
