"""The rule for finding files, from what the user names to the files that are read."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ragbag.errors import NotFoundError, UsageError, place
from ragbag.storage.failures import RefusedError
from ragbag.storage.files import File, PathArgument
from ragbag.storage.find import patterns, splits
from ragbag.storage.find.file_group import FileGroup
from ragbag.storage.find.folder_search import FolderSearch
from ragbag.storage.find.kinds import Catalog
from ragbag.storage.find.numbering import natural
from ragbag.storage.location import Listing, LocalLocation, Location
from ragbag.storage.threads import ask_each

StorageOptions: TypeAlias = Mapping[str, Any] | None

LEFT_OUT_SHOWN = 20
_URL = re.compile(r"[a-z][a-z0-9+.:-]+://", re.IGNORECASE)
_COLLAPSED_URL = re.compile(r"([a-z][a-z0-9]+:)/")
"""pathlib turns s3://bucket into s3:/bucket."""


def location_of(path: PathArgument, storage_options: StorageOptions = None) -> Location:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a path or URL, not {type(path).__name__}.")
    name = os.fsdecode(path).removeprefix("file://")
    if url := _URL.match(name):
        from ragbag.storage.remote import remote_location

        return remote_location(url[0].lower() + name[url.end() :], storage_options)
    if not name:  # as from a variable that is not set
        raise UsageError("the path is empty. For the working folder, give '.'.")
    if (collapsed := _COLLAPSED_URL.match(name)) and not Path(collapsed[1]).is_dir():
        raise UsageError(
            f"this path begins with {collapsed[0]!r}, like a URL that has lost a slash. Give a URL "
            f"as a string that begins with {collapsed[0] + '/'!r}, and not as a pathlib.Path."
        )
    # Unlike Path.expanduser, this leaves a name such as "~draft" as it is.
    return LocalLocation(Path(os.path.expanduser(name)))  # noqa: PTH111


def find_files(
    paths: PathArgument | Iterable[PathArgument],
    storage_options: StorageOptions = None,
    *,
    catalog: Catalog,
    split: str | None = None,
    config: str | None = None,
    check: bool = True,
) -> list[File]:
    """The files in order: a list's as given, a manifest's as committed, and others by name.

    Unless `check`, a shard need not be as its manifest says.
    """
    named = _as_list(paths)
    if not named:
        raise NotFoundError("the list of paths is empty.")
    for option, value in (("split", split), ("config", config)):
        if not isinstance(value, str | None):
            raise UsageError(f"{option}= must be a name, not {type(value).__name__}.")
    search = _Search(storage_options, catalog, split, config, check)
    found = search.each(named)
    _warn_of_left_out(search.searched)
    return _with_groups(found, catalog)


def _as_list(paths: Any) -> list[PathArgument]:
    if isinstance(paths, set | frozenset):  # its own order differs from one process to the next
        return sorted(paths, key=lambda path: natural(str(path)))
    # A dict's keys, such as "train", might name folders by chance. It is refused as no path.
    is_list = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    return list(paths) if is_list else [paths]


def _megatron_tokens(location: Location) -> Location | None:
    """The .bin file of that prefix, if it and its .idx are both there."""
    prefix = location.base_name.removesuffix(".idx")
    with contextlib.suppress(NotFoundError, RefusedError):
        (tokens := location.parent / f"{prefix}.bin").file()
        (location.parent / f"{prefix}.idx").file()
        return tokens
    return None


@dataclasses.dataclass
class _Found:
    location: Location
    files: list[File]
    is_file: bool = False


@dataclasses.dataclass
class _Search:
    storage_options: StorageOptions
    catalog: Catalog
    split: str | None
    config: str | None
    check: bool
    searched: list[FolderSearch] = dataclasses.field(default_factory=list)

    def each(self, paths: list[PathArgument]) -> list[_Found]:
        is_remote = not isinstance(location_of(paths[0], self.storage_options), LocalLocation)
        return [found for each in ask_each(self._at, paths, remote=is_remote) for found in each]

    def _at(self, path: PathArgument) -> list[_Found]:
        """A name is a pattern only if nothing has that very name."""
        location = location_of(path, self.storage_options)
        has_braces = patterns.has_braces(location.name) and patterns.has_braces(os.fsdecode(path))
        if not (has_braces or patterns.is_glob(location)):
            return [self._named(location)]
        there = None
        if not patterns.is_web(location):  # where such characters would have been escaped
            # If one may not list, S3 refuses a missing name rather than say that it is missing.
            with contextlib.suppress(NotFoundError, RefusedError):
                there = self._look(location)
        if isinstance(there, File) or (there and (there.files or there.folders)):
            return [self._literal(location, there)]
        if has_braces:
            return self._expanded(os.fsdecode(path), location)
        root, parts = patterns.split_glob(location)
        return [_Found(location, self._search(root).glob(parts, location.name))]

    def _named(self, location: Location) -> _Found:
        """What has this name. Megatron's .bin may also be named by its .idx, or by their prefix."""
        if location.base_name.endswith(".idx") and (tokens := _megatron_tokens(location)):
            location = tokens
        try:
            there = self._look(location)
        except NotFoundError:
            if not (tokens := _megatron_tokens(location)):
                raise
            location, there = tokens, tokens.file()
        return self._literal(location, there)

    def _look(self, location: Location) -> File | Listing:
        # Whoever may fetch an object may not be allowed to list, and a listing can be long.
        if not isinstance(location, LocalLocation) and self.catalog.by_name(location.base_name):
            with contextlib.suppress(NotFoundError):
                return location.file()
        return location.listing() or location.file()

    def _literal(self, location: Location, there: File | Listing) -> _Found:
        if isinstance(there, Listing):
            return _Found(location, self._search(location).folder(there))
        if self.split is not None or self.config is not None:
            option = "split" if self.split is not None else "config"
            raise UsageError(
                f"{place(location.name)}: {option}= is for a folder, and this is a file."
            )
        return _Found(location, [there.replace(relative=location.base_name)], is_file=True)

    def _expanded(self, pattern: str, location: Location) -> list[_Found]:
        found = self.each(list(patterns.expand_braces(pattern, location.name)))
        start = patterns.start_of_braces(location.name)
        for each in found:
            each.files = [
                file.replace(relative=file.name.removeprefix(start)) for file in each.files
            ]
        return found

    def _search(self, root: Location) -> FolderSearch:
        search = FolderSearch(root, self.catalog, self.split, self.config, check=self.check)
        self.searched.append(search)
        return search


def _with_groups(found: list[_Found], catalog: Catalog) -> list[File]:
    """Pictures or sounds that are named one after another become one group."""

    def kind_of(each: _Found) -> str | None:
        kind = catalog.by_name(each.location.base_name) if each.is_file else None
        return kind.name if kind and kind.is_one_record else None

    files: list[File] = []
    for kind, run in itertools.groupby(found, kind_of):
        members = list(run)
        own = [file for each in members for file in each.files]
        files += [FileGroup.of_files(members[0].location, kind, own)] if kind else own
    return files


def _warn_of_left_out(searched: list[FolderSearch]) -> None:
    places = [
        f"{place(search.root.name)}: {splits.shown(search.left_out, LEFT_OUT_SHOWN)}"
        for search in sorted(searched, key=lambda search: search.root.name)
        if search.left_out
    ]
    if places:
        warnings.warn(
            f"left out what may be data, such as this in {'; in '.join(places[:LEFT_OUT_SHOWN])}. "
            "To choose for yourself, name the files with a glob or a list.",
            stacklevel=4,
        )
