"""Whether `rb.open` would show records that are appended to a folder, with those that it has."""

from __future__ import annotations

from typing import NamedTuple

from ragbag.errors import UsageError, place
from ragbag.storage.files import File
from ragbag.storage.find import hugging_face, splits
from ragbag.storage.find.choose import Candidates
from ragbag.storage.find.kinds import SHARDS, Catalog
from ragbag.storage.find.walk import Branch, Walk, sole_label
from ragbag.storage.folder import Folder

NOTES_WEIGHT = 0.25
"""A kind that counts for no more than this is more often notes than data."""


class Beside(NamedTuple):
    """The data files in a folder that no job wrote."""

    files: list[File]
    split: str | None
    """The one that all their names give."""


def files_beside(folder: Folder, catalog: Catalog) -> Beside:
    """Refuses a folder in which new shards would be missed, or would hide what is there."""
    walk, root, where = Walk(catalog, check=True), Branch(folder.location), folder.location.name
    if _is_described(folder, catalog):
        raise _refusal(where, "its description lists its files, so new ones would not be read")
    groups = walk.loose_groups(root, folder.listing, folder.loose)
    records = [group for group in groups if group.kind.weight == SHARDS.weight]
    if not folder.committed:
        # A manifest makes a folder's own files its whole dataset. Tables of text and the like
        # may well be a job's notes, if they are JSON or lie in a subfolder.
        hidden = [] if records else [g for g in groups if g.kind.weight > NOTES_WEIGHT]
        for child, listing in walk.subfolders(root, folder.listing):
            hidden += [g for g in walk.sample(walk.tree(child, listing)) if g.kind.weight >= 1]
        if hidden:
            path = hidden[0].branch.prefix + hidden[0].names[0]
            raise _refusal(where, f"beside new shards, {path!r} would no longer be read")
    if not records:
        return Beside([], None)
    candidates = Candidates(folder.location, records)
    items = candidates.items(next(candidates.by_kind()))
    if splits.are_several(items):
        names = splits.shown(splits.names_of(items))
        raise _refusal(where, f"it has files of the splits {names}, and new ones would be of none")
    label = sole_label(records)
    return Beside(candidates.files(items), label.name if label else None)


def _is_described(folder: Folder, catalog: Catalog) -> bool:
    if folder.committed and hugging_face.INFO not in folder.files:
        return False
    return bool(catalog.described(folder.location, folder.listing, splits.ALL))


def _refusal(where: str, reason: str) -> UsageError:
    return UsageError(
        f"{place(where)} cannot be appended to: {reason}. Write to another folder, and open both "
        "with a list."
    )
