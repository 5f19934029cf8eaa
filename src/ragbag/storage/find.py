"""From what the user names (a file, folder, glob, URL or list of them) to the files meant."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ragbag.errors import CorruptFileError, Error, NotFoundError, UsageError, place
from ragbag.storage.files import File, PathArgument, not_found
from ragbag.storage.folder import Folder, is_data, natural, stem_of
from ragbag.storage.location import Listing, LocalLocation, Location
from ragbag.storage.manifest import SHARD
from ragbag.storage.threads import ask_each

StorageOptions: TypeAlias = Mapping[str, Any] | None
Described: TypeAlias = Callable[[Location, Listing, str | None], list[File] | None]
"""Gives a split's files if the folder is one that a format describes in its own way."""

HUGGING_FACE_STATE = "state.json"
FOLDERS_SHOWN = 10
LISTINGS = 5
_SPLIT = re.compile(r"(?<![a-z])(?:train|training|val|valid|validation|dev|eval|test)(?![a-z])")
_URL = re.compile(r"[a-z][a-z0-9+.:-]+://")


def locate(path: PathArgument, storage_options: StorageOptions = None) -> Location:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a path or URL, not {type(path).__name__}.")
    name = os.fsdecode(path).removeprefix("file://")
    if not _URL.match(name):
        return LocalLocation(Path(name).expanduser())
    from ragbag.storage.remote import remote_location

    return remote_location(name, storage_options)


def find_files(
    paths: PathArgument | Iterable[PathArgument],
    storage_options: StorageOptions = None,
    *,
    split: str | None = None,
    check: bool = True,
    described: Described | None = None,
) -> list[File]:
    """The files in order: a list's as given, a manifest's as committed, and others by name."""
    named = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not named:
        raise NotFoundError("the list of paths is empty.")
    locations = [locate(path, storage_options) for path in named]

    def files_of(location: Location) -> list[File]:
        return files_at(location, split=split, check=check, described=described)

    is_local = isinstance(locations[0], LocalLocation)
    found = ask_each(files_of, locations, remote=not is_local)
    return [file for files in found for file in files]


def files_at(
    location: Location,
    *,
    split: str | None = None,
    check: bool = True,
    described: Described | None = None,
) -> list[File]:
    if (matches := location.matches()) is not None:
        return _matching(location, matches, split, check)
    listing = location.listing()
    if listing and described and (files := described(location, listing, split)):
        return files
    if listing is None:
        file = location.file()
        if split is not None:
            raise UsageError(f"{place(location.name)}: split= is for a folder, and this is a file.")
        return [file]
    if split is not None and split in listing.folders:
        return files_at(location / split, check=check)
    files = _saved_to_disk(location, listing) or _dataset_in(location, listing, check)
    files = _named_split(location, listing, files, split)
    if not files:
        raise NotFoundError(
            f"{place(location.name)}: there are no data files here.{_hint(listing)}"
        )
    return files


def _named_split(
    location: Location, listing: Listing, files: list[File], split: str | None
) -> list[File]:
    """Many folders hold train-00000 beside test-00000, which must not be read as one unasked."""
    names = [file.name.rpartition("/")[2] for file in files]
    words = [next(reversed(_SPLIT.findall(name.lower())), None) for name in names]
    labels = [stem_of(name) or word for name, word in zip(names, words, strict=True)]
    known = list(dict.fromkeys(filter(None, labels)))
    if (split == "all" and files) or (split is None and (len(known) < 2 or not any(words))):
        return files
    rows = list(zip(files, labels, words, strict=True))
    matching = {split} if split in known else {label for _, label, word in rows if word == split}
    if split is not None and len(matching) == 1:
        return [file for file, label, _ in rows if label in matching]
    where, shown = place(location.name), ", ".join(map(repr, known[:FOLDERS_SHOWN]))
    if split is None or matching:
        raise UsageError(
            f"{where} has files of the splits {shown}. Name one in split=, or 'all' for every file."
        )
    hint = f" Its files' names have {shown}." if known else _hint(listing)
    raise NotFoundError(f"{where} has no split {split!r}.{hint}")


def _hint(listing: Listing) -> str:
    names = ", ".join(map(repr, sorted(listing.folders)[:FOLDERS_SHOWN]))
    return names and f" Open one of its folders, or name it in split=: {names}."


def _dataset_in(location: Location, listing: Listing | None, check: bool) -> list[File]:
    """A listing is not atomic, so one that looks wrong may just have met a job as it committed."""
    for _ in range(LISTINGS):
        failure = None
        try:
            folder = Folder(location, listing)
            files = folder.dataset(check=check)
            if files and not any(map(SHARD.fullmatch, folder.loose)):
                return files
        except Error as error:
            failure = error
        before, listing = listing, location.listing()
        if before and listing and before.files.keys() == listing.files.keys():
            if failure:
                raise failure
            return files
    return Folder(location, listing).dataset(check=check)


def _matching(
    pattern: Location, matches: list[tuple[Location, File | None]], split: str | None, check: bool
) -> list[File]:
    """A glob's files. Of ragbag's shards, it gives only those that their folder's dataset has."""
    datasets: dict[str, dict[str, File]] = {}
    files = []
    for location, file in sorted(matches, key=lambda match: natural(match[0].name)):
        if not is_data(location.base_name):
            continue
        if file is None or split is not None:
            files += files_at(location, split=split, check=check)
        elif SHARD.fullmatch(location.base_name):
            folder = location.parent
            if folder.name not in datasets:
                found = _dataset_in(folder, folder.listing(), check)
                datasets[folder.name] = {shard.name: shard for shard in found}
            files += filter(None, [datasets[folder.name].get(file.name)])
        else:
            files.append(file)
    if not files:
        raise NotFoundError(f"{place(pattern.name)}: there are no data files here.")
    return list({file.name: file for file in files}.values())  # `**` finds folders and their files


def _saved_to_disk(location: Location, listing: Listing) -> list[File]:
    """The files of a Hugging Face dataset, beside which its `map` leaves others."""
    state = listing.files.get(HUGGING_FACE_STATE)
    if state is None or "dataset_info.json" not in listing.files:
        return []
    try:
        names = [str(e["filename"]) for e in json.loads(state.read(0, state.size))["_data_files"]]
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise CorruptFileError(
            f"{place(state.name)} does not list the dataset's files ({error!r}). "
            "Save the dataset again, or name its files with a glob."
        ) from None
    for name in names:
        if name not in listing.files:
            raise not_found((location / name).name)
    return [listing.files[name] for name in names]
