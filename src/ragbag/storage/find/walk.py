"""Going through a folder and its subfolders, to gather the files of each kind."""

from __future__ import annotations

import dataclasses
import errno
import itertools
from collections.abc import Callable, Iterator, Mapping, Set
from typing import NamedTuple

from ragbag.errors import CorruptFileError, Error, LimitError, UsageError, place
from ragbag.limits import MAX_FOLDER_DEPTH
from ragbag.storage.cache_folder import FOLDER_PREFIX
from ragbag.storage.failures import RefusedError, StorageError
from ragbag.storage.files import File, local_file
from ragbag.storage.find import hugging_face
from ragbag.storage.find.file_group import SEPARATOR
from ragbag.storage.find.kinds import COPY, SHARDS, UNKNOWN, Catalog, Classifier, Kind
from ragbag.storage.find.numbering import in_natural_order, natural
from ragbag.storage.find.splits import Label, Labels, file_labels, folder_labels, word_in
from ragbag.storage.folder import Folder
from ragbag.storage.location import Listing, LocalLocation, Location
from ragbag.storage.manifest import SHARD
from ragbag.storage.threads import ask_each

LISTINGS = 5
NAMES_KEPT = 10
"""Of one folder's files of one kind that are left out."""

GROUPS_NAMED = 20
"""A subfolder that is left out is searched only until this much has been found in it."""

NOT_DATA_FOLDERS = (
    *(".", "__MACOSX", "__pycache__", "lost+found", "$RECYCLE.BIN", FOLDER_PREFIX),
    *("@eaDir", "#recycle"),  # the thumbnails and the deleted files on a Synology server
)
"""How their names begin."""


class Branch(NamedTuple):
    """A folder, and the way to it from the one that was opened."""

    location: Location
    prefix: str = ""
    labels: Labels = ()

    def child(self, name: str) -> Branch:
        labels = self.labels + folder_labels(name)
        return Branch(self.location / name, f"{self.prefix}{name}/", labels)


@dataclasses.dataclass
class Group:
    """One folder's files of one kind, in order."""

    branch: Branch
    kind: Kind
    joined_names: str
    """One string, as a million of them would take much memory."""

    files: Mapping[str, File] | None
    """None for local files that are not expected to be examined one by one."""

    labels: Mapping[str, Labels] | None = None
    """Each file's own, where a description gives them and its name does not count."""

    failure: Error | None = None
    """Raised if these files are wanted, as a fault in one split should not block the others."""

    @property
    def names(self) -> list[str]:
        return self.joined_names.split(SEPARATOR)

    def __len__(self) -> int:
        return self.joined_names.count(SEPARATOR) + 1

    def file(self, name: str) -> File:
        if self.failure:
            raise self.failure
        file = (self.branch.location / name).file() if self.files is None else self.files[name]
        if not (file.size or file.is_remote):
            local_file(file.name)  # refuses a pipe, which a reader would wait on for ever
        return file.replace(relative=self.branch.prefix + name)


class Walk:
    """One search's way through the folders. It notes the data that it passes over."""

    def __init__(self, catalog: Catalog, *, check: bool) -> None:
        self.left_out: list[str] = []
        self._classifier, self.check = Classifier(catalog), check
        self._visited: set[object] = set()

    def tree(
        self, branch: Branch, listing: Listing, skip: Callable[[Branch], bool] | None = None
    ) -> Iterator[Group]:
        """A folder's own files, and then each subfolder's."""
        if table := _table_format(branch.location, listing):
            reason = (
                f"{place(branch.location.name)} is a table of {table}, whose files may hold rows "
                "that were since deleted or replaced. Read it with its own library and pass the "
                "result to rb.write(), or give a list of the files that are current."
            )
            yield _failed(branch, UsageError(reason))
            return
        if branch.prefix and hugging_face.INFO in listing.files:
            label = Label(branch.prefix.removesuffix("/"), word_in(branch.prefix), is_dataset=True)
            branch = branch._replace(labels=(*branch.labels, label))
        groups = self.groups(branch, listing)
        yield from groups
        # A manifest or a description says what a folder's dataset is, so the rest is not of it.
        is_described = any(group.labels is not None for group in groups)
        for child, inner in self.subfolders(branch, listing, skip):
            if is_described or _is_set_aside(child.prefix.split("/")[-2]):
                self.pass_over(self.tree(child, inner))
            else:
                yield from self.tree(child, inner, skip)

    def pass_over(self, groups: Iterator[Group]) -> None:
        for group in self.sample(groups):
            self.leave_out(group.branch, group.names)

    def sample(self, groups: Iterator[Group]) -> list[Group]:
        """Enough of the groups that hold data to tell the user of them."""
        return list(itertools.islice((g for g in groups if g.kind != UNKNOWN), GROUPS_NAMED))

    def leave_out(self, branch: Branch, names: list[str]) -> None:
        self.left_out += [branch.prefix + name for name in names[:NAMES_KEPT]]

    def subfolders(
        self, branch: Branch, listing: Listing, skip: Callable[[Branch], bool] | None = None
    ) -> Iterator[tuple[Branch, Listing]]:
        if branch.prefix.count("/") > MAX_FOLDER_DEPTH:
            raise LimitError(
                f"{place(branch.location.name)} is more than {MAX_FOLDER_DEPTH} folders deep. "
                "If a link there leads back up, remove it, or name the files with a glob."
            )
        location = branch.location
        is_local = isinstance(location, LocalLocation)
        if isinstance(location, LocalLocation) and listing.folders:
            real = location.path.resolve()
            self._visited.update([real, *real.parents])
        names = [name for name in listing.folders if not name.startswith(NOT_DATA_FOLDERS)]
        children = [branch.child(name) for name in sorted(names, key=natural)]
        children = [child for child in children if not (skip and skip(child))]
        listings = ask_each(self._list, children, remote=not is_local)
        for child, inner in zip(children, listings, strict=True):
            if inner is not None:
                yield child, inner

    def _list(self, branch: Branch) -> Listing | None:
        if isinstance(branch.location, LocalLocation):
            real = branch.location.path.resolve()
            if real in self._visited:  # a link would give its files twice, or for ever
                self.left_out.append(branch.prefix)
                return None
            self._visited.add(real)
        try:
            return branch.location.listing()
        except StorageError as error:
            if not (isinstance(error, RefusedError) or error.errno == errno.EACCES):
                raise
            self.left_out.append(branch.prefix)
            return None

    def groups(self, branch: Branch, listing: Listing, only: Set[str] | None = None) -> list[Group]:
        """A folder's own files or, for a glob, `only` some of them."""
        if only is not None and not any(map(SHARD.fullmatch, only)):
            return self._by_kind(branch, listing, list(only))
        if not any(name.startswith(("_", "part-")) for name in listing.files):
            return self.loose_groups(branch, listing, list(listing.files))
        try:
            folder, groups = self._steady_groups(branch, listing, only)
        except (CorruptFileError, UsageError) as error:
            return [_failed(branch, error)]
        self.leave_out(branch, [name for name in folder.left_behind if not only or name in only])
        return groups

    def loose_groups(self, branch: Branch, listing: Listing, names: list[str]) -> list[Group]:
        """Of the files that no manifest answers for."""
        try:
            saved = hugging_face.saved_files(branch.location, listing)
        except Error as error:
            return [_failed(branch, error)]
        if not saved:
            return self._by_kind(branch, listing, names)
        others = [name for name in names if name not in saved]
        self.pass_over(iter(self._by_kind(branch, listing, others)))
        return [Group(branch, SHARDS, SEPARATOR.join(saved), listing.files, saved)]

    def _by_kind(self, branch: Branch, listing: Listing, names: list[str]) -> list[Group]:
        is_local = isinstance(branch.location, LocalLocation)
        groups = []
        for kind, alike in self._classifier.sort(names, listing.files).items():
            files = None if is_local and kind.weight < SHARDS.weight else listing.files
            groups.append(Group(branch, kind, SEPARATOR.join(in_natural_order(alike)), files))
        return groups

    def _steady_groups(
        self, branch: Branch, listing: Listing, only: Set[str] | None
    ) -> tuple[Folder, list[Group]]:
        """A listing is not atomic, so one that looks wrong may have met a job as it committed."""
        folder = Folder(branch.location, listing)
        for _ in range(LISTINGS):
            failure = None
            try:
                groups = self._with_jobs(branch, folder, only)
                is_tidy = not folder.left_behind and not any(map(SHARD.fullmatch, folder.loose))
                if groups and is_tidy:
                    return folder, groups
            except Error as error:
                failure = error
            before, folder = folder, Folder(branch.location, branch.location.listing(), folder)
            if before.files.keys() == folder.files.keys():
                if failure:
                    raise failure
                return before, groups
        return folder, self._with_jobs(branch, folder, only)

    def _with_jobs(self, branch: Branch, folder: Folder, only: Set[str] | None) -> list[Group]:
        """Files that belong to no job come first, and then each job's shards."""
        if only is None:
            groups = self.loose_groups(branch, folder.listing, folder.loose)
        else:
            groups = self._by_kind(branch, folder.listing, list(only & set(folder.loose)))
        beside = [group for group in groups if group.kind.weight == SHARDS.weight]
        if not (folder.manifests or beside) and folder.unfinished:
            raise CorruptFileError(
                f"{place(branch.location.name)}: the job that writes this folder has not finished. "
                "Wait for it or, if it died, write the folder again."
            )
        named = {each.name: (each,) for labels in labels_in(beside) for each in labels}
        sole = sole_label(beside)
        metadata = {key: value for each in folder.manifests for key, value in each.metadata.items()}
        files, empty, labels = dict[str, File](), dict[str, File](), dict[str, Labels]()
        for manifest in folder.manifests:
            # Appended records belong to the split that was there, which version 1 did not note.
            split = sole.name if sole and manifest.is_version_1 else manifest.split
            shards = folder.files_of(manifest, check=self.check)
            for entry, file in zip(manifest.shards, shards, strict=True):
                if only is None or entry.name in only:
                    into = files if entry.summary.count else empty
                    into[entry.name] = file.replace(metadata=metadata)
                    labels[entry.name] = named.get(split or "", ())
        if not (files or beside):  # a shard with no records stands in for an empty dataset's fields
            files = dict(list(empty.items())[-1:])
        if files:
            groups.append(Group(branch, SHARDS, SEPARATOR.join(files), files, labels))
        return groups


def _is_set_aside(folder: str) -> bool:
    """Whether a folder's name is like _temporary or data.bak. A partition's never is."""
    return "=" not in folder and (folder.startswith("_") or bool(COPY.search(folder)))


def _failed(branch: Branch, error: Error) -> Group:
    """Stands for a folder's data, which cannot be read."""
    return Group(branch, SHARDS, "", None, {"": ()}, error)


def _table_format(location: Location, listing: Listing) -> str | None:
    """These keep old Parquet files beside the new, and only their logs tell which is which."""
    if "_delta_log" in listing.folders:
        return "Delta Lake"
    if ".hoodie" in listing.folders:
        return "Apache Hudi"
    if "data" in listing.folders and "metadata" in listing.folders:
        logs = (location / "metadata").listing()
        if logs and any(name.endswith(".metadata.json") for name in logs.files):
            return "Apache Iceberg"
    return None


def own_labels(group: Group, name: str) -> Labels:
    return file_labels(name) if group.labels is None else group.labels[name]


def labels_in(groups: list[Group]) -> set[Labels]:
    return {own_labels(group, name) for group in groups for name in group.names}


def sole_label(groups: list[Group]) -> Label | None:
    """The split that all these files name, which records appended to them belong to as well."""
    distinct = labels_in(groups)
    return next(iter(distinct.pop()), None) if len(distinct) == 1 else None
