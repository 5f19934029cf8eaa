"""LeRobot's datasets, whose frames lie in data/ and whose other tables in meta/ describe them."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator

from ragbag.errors import NotFoundError, UsageError, place
from ragbag.storage.find.descriptions import content, understanding
from ragbag.storage.find.splits import ALL, Label, Labels, shown, word_in
from ragbag.storage.find.walk import Branch, Group, Walk
from ragbag.storage.location import Listing, Location

DATA, META, INFO = "data", "meta", "info.json"
_EPISODE = re.compile(r"episode_([0-9]+)\.parquet")


@dataclasses.dataclass(frozen=True)
class RobotDataset:
    root: Location
    listing: Listing
    episodes: dict[str, range]
    """Of each split."""

    def groups(self, walk: Walk, split: str | None) -> Iterator[Group]:
        others = sorted(set(self.listing.folders) - {DATA, META})
        walk.left_out += [f"{name}/" for name in others if not name.startswith(".")]
        walk.pass_over(iter(walk.groups(Branch(self.root), self.listing)))
        branch = Branch(self.root).child(DATA)
        for group in list(walk.tree(branch, branch.location.listing() or Listing({}, []))):
            labels = {name: () if split == ALL else self._labels(name) for name in group.names}
            yield dataclasses.replace(group, labels=labels)

    def _labels(self, name: str) -> Labels:
        own = list(self.episodes)
        if len(own) > 1:
            if not (match := _EPISODE.fullmatch(name)):
                raise UsageError(
                    f"{place(self.root.name)} has the splits {shown(own)} within its files. Pass "
                    f"split={ALL!r}, and select records by their episode_index."
                )
            own = [split for split in own if int(match[1]) in self.episodes[split]]
        return tuple(Label(split, word_in(split)) for split in own)


def read_info(root: Location, listing: Listing) -> RobotDataset | None:
    if DATA not in listing.folders or META not in listing.folders:
        return None
    try:
        file = (root / META / INFO).file()
    except NotFoundError:
        return None
    with understanding(file, f"Fetch it again, or open the folder {DATA!r}."):
        info = json.loads(content(file))
        if "codebase_version" not in info:
            return None
        spans = {name: span.split(":") for name, span in (info.get("splits") or {}).items()}
        episodes = {name: range(int(first), int(stop)) for name, (first, stop) in spans.items()}
    return RobotDataset(root, listing, episodes)
