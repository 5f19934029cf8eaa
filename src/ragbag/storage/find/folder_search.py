"""Finding the files of one folder or glob."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterator
from pathlib import Path

from ragbag.errors import NotFoundError, UsageError, place
from ragbag.storage.files import File
from ragbag.storage.find import hugging_face, lerobot, splits
from ragbag.storage.find.card import DEFAULT_SPLIT, Card, read_card
from ragbag.storage.find.card_files import listed_groups, patterns_of
from ragbag.storage.find.choose import TABLE, Candidates, Item
from ragbag.storage.find.file_group import SEPARATOR, FileGroup
from ragbag.storage.find.kinds import Catalog
from ragbag.storage.find.numbering import natural, refuse_generations, warn_of_gaps
from ragbag.storage.find.patterns import Glob
from ragbag.storage.find.splits import ALL
from ragbag.storage.find.walk import Branch, Group, Walk, own_labels
from ragbag.storage.location import Listing, Location
from ragbag.storage.manifest import MANIFEST


class FolderSearch:
    def __init__(
        self,
        root: Location,
        catalog: Catalog,
        split: str | None,
        config: str | None,
        *,
        check: bool,
    ) -> None:
        self.root, self._catalog, self._split, self._config = root, catalog, split, config
        self._walk = Walk(catalog, check=check)
        self._is_repository = root.name.startswith("hf://")

    @property
    def left_out(self) -> list[str]:
        """Paths from the root."""
        return list(dict.fromkeys(self._walk.left_out))

    def glob(self, parts: list[str], where: str) -> list[File]:
        """A glob asks for all that it matches, so several splits get only a warning."""
        if self._config is not None:
            raise UsageError(f"{place(where)}: config= is for a folder, and this is a glob.")
        listing, pattern = self.root.listing(), Glob(self._walk)
        groups = pattern.groups(Branch(self.root), listing, parts) if listing and parts else []
        candidates = Candidates(self.root, groups)
        items = self._choose(candidates, self._split, where)
        if self._split is None and splits.are_named_apart(items):
            warnings.warn(
                f"{place(where)} joins the splits {splits.shown(splits.names_of(items))}. Name one "
                f"in split=, or {ALL!r} if that is meant.",
                stacklevel=1,
            )
        if not pattern.has_folders:
            items.sort(key=lambda item: natural(item.path))
        files = _distinct(candidates.files(items))
        refuse_generations(files)
        return files

    def folder(self, listing: Listing) -> list[File]:
        """What describes a folder counts before the names of its files."""
        manifests = sorted(filter(MANIFEST.fullmatch, listing.files))
        card = read_card(listing) if self._config is not None or not manifests else None
        if self._config is not None and card is None:
            raise UsageError(
                f"{place(self.root.name)}: config= is for a Hugging Face dataset, and this folder "
                "has no README.md that lists configs. Leave it out."
            )
        if files := self._catalog.described(self.root, listing, self._split):
            self._walk.left_out += manifests
            return files
        self._is_repository |= card is not None or ".gitattributes" in listing.files
        if robot := lerobot.read_info(self.root, listing):
            files = self._by_names(self.root, robot.groups(self._walk, self._split), self._split)
        elif card and not self._names_other_folder(card, listing):
            files = self._by_card(card, listing)
        else:
            files = self._plain(Branch(self.root), listing)
        files = self._without_aliases(files)
        refuse_generations(files)
        warn_of_gaps(files)
        return files

    def _without_aliases(self, files: list[File]) -> list[File]:
        """A link such as latest.arrow would give the records of another of the files again."""
        counts = collections.Counter(file.key for file in files)
        repeated = [file for file in files if counts[file.key] > 1]
        links = {file.relative for file in repeated if Path(file.name).is_symlink()}
        # Links to one file that lies elsewhere, as in Hugging Face's cache, are all meant.
        targets = {file.key for file in repeated if file.relative not in links}
        aliases = {file.relative for file in repeated if file.key in targets} & links
        self._walk.left_out += sorted(aliases)
        return [file for file in files if file.relative not in aliases]

    def _plain(self, branch: Branch, listing: Listing) -> list[File]:
        if self._split is not None and self._split in listing.folders:
            return self._subfolder(branch, listing, self._split)
        return self._by_names(self.root, self._walk.tree(branch, listing), self._split)

    def _by_names(self, root: Location, groups: Iterator[Group], split: str | None) -> list[File]:
        candidates, where = Candidates(root, groups), self.root.name
        if split == DEFAULT_SPLIT and self._is_repository and not candidates.name_splits():
            split = None  # the Hub calls all of such a repository train
        items = self._choose(candidates, split, where)
        if split is None and splits.are_several(items):
            if all(item.group.branch.labels for item in items):
                known = splits.shown(splits.names_of(items))
                raise NotFoundError(
                    f"{place(where)} has its data in the folders of several splits. Pass {ALL!r} "
                    f"for every file, or name one in split=: {known}."
                )
            raise splits.several(items, where)
        if split not in (None, ALL):
            splits.refuse_several_within(items, str(split), where)
        return candidates.files(items)

    def _subfolder(self, branch: Branch, listing: Listing, name: str) -> list[File]:
        """The split is that folder, and nothing else."""
        inner = FolderSearch(
            branch.location / name, self._catalog, ALL, None, check=self._walk.check
        )
        own = inner._walk.tree(Branch(inner.root), inner.root.listing() or Listing({}, []))
        candidates = Candidates(inner.root, own)
        items = inner._choose(candidates, ALL, inner.root.name)
        splits.refuse_several_within(items, name, inner.root.name)
        prefix = f"{branch.prefix}{name}/"
        self._walk.left_out += [prefix + path for path in inner.left_out]
        if splits.word_in(name) and hugging_face.DICT not in listing.files:
            self._note_data_beside(branch, listing, name)
        files = candidates.files(items)
        if isinstance(group := files[0], FileGroup):
            above = [n for n in listing.files if TABLE.fullmatch(n)]
            tables = [listing.files[n].replace(relative=f"../{n}") for n in above]
            return [group.with_tables(tables + group.tables)]
        return [file.replace(relative=prefix + file.relative) for file in files]

    def _note_data_beside(self, branch: Branch, listing: Listing, name: str) -> None:
        """Data that belongs to no other split might have been meant too."""

        def is_another(labels: splits.Labels) -> bool:
            return any(not label.is_weak and label.name != name for label in labels)

        def skip(child: Branch) -> bool:
            return child.prefix == f"{branch.prefix}{name}/" or is_another(child.labels)

        for group in self._walk.sample(self._walk.tree(branch, listing, skip)):
            names = [n for n in group.names if not is_another(own_labels(group, n))]
            if not is_another(group.branch.labels):
                self._walk.leave_out(group.branch, [n for n in names if not TABLE.fullmatch(n)])

    def _choose(self, candidates: Candidates, split: str | None, where: str) -> list[Item]:
        """The split's files, of the likeliest kind that has any."""
        known: list[str] = []
        for groups in candidates.by_kind():
            items = candidates.items(groups)
            picked = items if split in (None, ALL) else splits.pick(items, str(split), where)
            if picked:
                self._note_others(candidates, items, picked, is_split=split not in (None, ALL))
                return picked
            known = known or splits.names_of(items)
        if candidates.groups and split is not None:
            for group in candidates.groups:
                if group.failure:
                    raise group.failure
            raise splits.no_such(split, known, where)
        others = f", other than {splits.shown(self.left_out)}" if self.left_out else ""
        raise NotFoundError(f"{place(where)}: there are no data files here{others}.")

    def _note_others(
        self, candidates: Candidates, items: list[Item], picked: list[Item], *, is_split: bool
    ) -> None:
        """Whatever was not picked is left out, unless it is plainly another split's."""
        if is_split:
            taken = set(map(id, picked))
            # Where a stem picked the split, other stems are other splits.
            is_by_stem = all(item.labels and not splits.is_elsewhere(item) for item in picked)
            for item in items:
                is_another = bool(item.labels) if is_by_stem else splits.is_elsewhere(item)
                if id(item) not in taken and not is_another:
                    self._walk.leave_out(item.group.branch, item.joined_names.split(SEPARATOR))
        words = {None} | {label.word for item in picked for label in item.labels}
        kinds = {item.group.kind for item in items}
        if not picked[0].group.kind.is_one_record:
            self._walk.left_out += [table.relative for table in candidates.tables]
        for group in candidates.groups:
            if group.kind not in kinds:
                names = group.names
                if is_split:
                    names = [n for n in names if splits.word_in(group.branch.prefix + n) in words]
                self._walk.leave_out(group.branch, names)

    def _names_other_folder(self, card: Card, listing: Listing) -> bool:
        """split= may name a subfolder, also one that the card does not call a split."""
        listed = {split for config in card.configs.values() for split in config.splits}
        is_folder = self._split in listing.folders and self._config is None
        return is_folder and bool(listed) and self._split not in listed

    def _by_card(self, card: Card, listing: Listing) -> list[File]:
        name = card.config_name(self._config, self.root.name)
        config = card.configs[name]
        if config.unknown_options:
            raise UsageError(
                f"{place(self.root.name)}: its card sets {splits.shown(config.unknown_options)} "
                "for reading its files, which ragbag does not do. Load it with Hugging Face "
                "datasets, and pass that to rb.write()."
            )
        if config.splits:
            wanted = patterns_of(config, self._split, self.root.name)
            groups = listed_groups(self._walk, self.root, listing, card, wanted)
            candidates = Candidates(self.root, groups)
            items = self._choose(candidates, ALL, f"{self.root.name}/{wanted[0]}")
            files = _distinct(candidates.files(items))
        elif config.folder:
            branch = Branch(self.root / config.folder.removesuffix("/"), config.folder)
            files = self._plain(branch, branch.location.listing() or Listing({}, []))
        else:
            files = self._plain(Branch(self.root), listing)
        if class_names := card.class_names.get(name):
            metadata = {"class_names": class_names}
            files = [file.replace(metadata=file.metadata or metadata) for file in files]
        return files


def _distinct(files: list[File]) -> list[File]:
    """Two patterns, or two ways through `**`, may match one file."""
    return list({file.name: file for file in files}.values())
