"""Telling splits apart by the names of files and folders."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ragbag.errors import NotFoundError, UsageError, place
from ragbag.storage.find.numbering import NUMBERED

ALL = "all"
NAMES_SHOWN = 10
SYNONYMS = (
    ("train", "training"),
    ("validation", "valid", "val", "dev"),
    ("test", "testing", "eval", "evaluation"),
    ("holdout", "heldout", "held-out", "held_out"),
    ("trainval",),
)
"""The first three rows are Hugging Face's."""

PLAIN_STEMS = ("data", "part", "shard", "chunk", "file")

_WORDS = "|".join(word for row in SYNONYMS for word in row)
_WORD = re.compile(rf"(?<![a-z])({_WORDS})(?:set|data)?(?![a-z])")
_COUNTED = re.compile(r"(?P<stem>[A-Za-z][A-Za-z_-]*)[-_.]0[0-9]{2,}(\..*)?")
"""Shards with no total, such as corpus-000012.tar."""


class Label(NamedTuple):
    """What one part of a file's path says about its split."""

    name: str
    word: str | None = None
    """The usual word for a split that the name holds, as "train" for train_sft."""

    is_weak: bool = False
    """A stem that names a split only beside another one."""

    is_dataset: bool = False
    """A subfolder with a description of its own."""


Labels = tuple[Label, ...]


class Labelled(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def labels(self) -> Labels: ...


Item = TypeVar("Item", bound=Labelled)


def word_in(name: str) -> str | None:
    return next(reversed(_WORD.findall(name.lower())), None)


def count_words(names: str) -> int:
    return len(_WORD.findall(names.lower()))


def folder_labels(name: str) -> Labels:
    key, is_partition, value = name.partition("=")
    if is_partition and key.lower() == "split":
        return (Label(value, word_in(value)),)
    word = word_in(name)
    if word is None or (is_partition and word != value.lower()):
        return ()
    return (Label(word, word),)


def file_labels(name: str) -> Labels:
    word = word_in(name)
    if match := NUMBERED.fullmatch(name):
        return (Label(match["stem"], word, not word and match["stem"].lower() in PLAIN_STEMS),)
    if word:
        return (Label(word, word),)
    match = _COUNTED.fullmatch(name)
    return (Label(match["stem"], is_weak=True),) if match else ()


def are_several(items: Iterable[Labelled]) -> bool:
    """Whether these files may belong to different splits."""
    distinct = {item.labels for item in items}
    weak = {label for labels in distinct for label in labels if label.is_weak}
    return len(weak) > 1 or len(set(map(_names_in, distinct))) > 1


def are_named_apart(items: Iterable[Labelled]) -> bool:
    """Whether the names leave no doubt of it, as train beside test does."""
    words = {frozenset(label.word for label in item.labels if label.word) for item in items}
    return len(words - {frozenset()}) > 1


def is_elsewhere(item: Labelled) -> bool:
    """Whether a file that split= did not pick belongs to a split of its own."""
    return bool(_names_in(item.labels))


def _names_in(labels: Labels) -> frozenset[str]:
    return frozenset(label.name for label in labels if not label.is_weak)


def pick(items: Sequence[Item], split: str, where: str) -> list[Item]:
    """The files of a split, or none. A name counts before a word, and a word before a synonym."""
    labels = {label for item in items for label in item.labels}
    synonyms = next((row for row in SYNONYMS if split in row), ())
    matching = (
        {label for label in labels if label.name == split}
        or {label for label in labels if label.word == split}
        or {label for label in labels if label.word in synonyms}
    )
    picked = [item for item in items if not matching.isdisjoint(item.labels)]
    if len({label.word for label in matching}) > 1:
        raise several(picked, where)
    return picked or [item for item in items if _has_part(item.path, split)]


def _has_part(path: str, split: str) -> bool:
    return f"/{split}/" in f"/{path}" or path.rpartition("/")[2].partition(".")[0] == split


def refuse_several_within(picked: Sequence[Labelled], split: str, where: str) -> None:
    """What split= picked may still be several splits, as train_sft and train_gen are."""
    own = next((row for row in SYNONYMS if word_in(split) in row), ())
    distinct = {item.labels for item in picked}
    telling = [[label for label in labels if label.word or label.is_dataset] for labels in distinct]
    others = {frozenset(each.name for each in labels if each.word not in own) for labels in telling}
    variants = {
        frozenset(label.name for label in labels if label.word in own and label.name != label.word)
        for labels in distinct
    }
    if len(others) > 1 or len(variants - {frozenset()}) > 1:
        raise several(picked, where)


def several(items: Sequence[Labelled], where: str) -> UsageError:
    bare = next((item.path for item in items if not item.labels), None)
    others = f", and others that name none, such as {bare!r}" if bare is not None else ""
    return UsageError(
        f"{place(where)} has files of the splits {shown(names_of(items))}{others}. Name one in "
        f"split=, or {ALL!r} for every file."
    )


def no_such(split: str, known: Sequence[str], where: str) -> NotFoundError:
    hint = f"Name one of its own in split=: {shown(known)}." if known else "Leave out split=."
    return NotFoundError(f"{place(where)} has no split {split!r}. {hint}")


def names_of(items: Iterable[Labelled]) -> list[str]:
    """The names to offer. A weak stem is offered only where there is nothing better."""
    names: dict[str, None] = {}
    for labels in dict.fromkeys(item.labels for item in items):
        strong = [label for label in labels if not label.is_weak]
        names |= dict.fromkeys(label.name for label in strong or labels)
    return list(names)


def shown(names: Sequence[str], limit: int = NAMES_SHOWN) -> str:
    return ", ".join(map(repr, names[:limit])) + (" and more" if len(names) > limit else "")
