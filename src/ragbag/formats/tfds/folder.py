"""Recognising a TFDS folder, and the shards that its dataset_info.json gives for a split."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from ragbag.errors import CorruptFileError, Error, NotFoundError, UsageError, place
from ragbag.formats.tfds.features import get, leaves_of
from ragbag.storage.files import File, Summary
from ragbag.storage.find.descriptions import content, understanding
from ragbag.storage.find.kinds import may_be_shard
from ragbag.storage.find.numbering import natural
from ragbag.storage.find.splits import ALL
from ragbag.storage.location import Listing, Location
from ragbag.storage.manifest import MAX_COUNT

INFO, FEATURES = "dataset_info.json", "features.json"
TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
SHARD_DIGITS = 5
LEVELS = 3
"""From TFDS's data folder down: the dataset, its config and its version."""


def tfds_files(location: Location, listing: Listing, split: str | None) -> list[File] | None:
    """The shards of a split, with their counts and the description. None if this is not TFDS."""
    for _ in range(LEVELS + 1):
        if info := _read_info(listing):
            with _understanding(listing.files[INFO]):
                return _Folder(location, listing, info).shards(split)
        if split in listing.folders or not (inner := _inner_folder(location, listing)):
            break
        location /= inner
        listing = location.listing() or Listing({}, [])
    return None


def _read_info(listing: Listing) -> dict[str, Any] | None:
    """Hugging Face has a file of the same name, whose splits are not a list."""
    if INFO not in listing.files:
        return None
    try:
        with _understanding(listing.files[INFO]):
            info = json.loads(content(listing.files[INFO]))
            return info if isinstance(info.get("splits"), list) and "name" in info else None
    except CorruptFileError:
        if FEATURES in listing.files:
            raise
        return None


def _inner_folder(location: Location, listing: Listing) -> str | None:
    """Where TFDS itself would look: in the newest version, or the only or the default config."""
    if any(map(may_be_shard, listing.files)):
        return None
    folders = [name for name in listing.folders if may_be_shard(name) and name != "downloads"]
    if versions := list(filter(VERSION.fullmatch, folders)):
        return max(versions, key=natural)
    if len(folders) > 1 and ".config" in listing.folders:
        with contextlib.suppress(NotFoundError):
            file = (location / ".config" / "metadata.json").file()
            with _understanding(file):
                default = json.loads(content(file))["default_config_name"]
            folders = [name for name in folders if name == default]
    return folders[0] if len(folders) == 1 else None


def _understanding(file: File) -> contextlib.AbstractContextManager[None]:
    remedy = "Fetch it again, or name the shards with a glob to read them as plain TFRecords."
    return understanding(file, remedy)


class _Folder:
    def __init__(self, location: Location, listing: Listing, info: dict[str, Any]) -> None:
        self.location, self.files, self.info = location, listing.files, info
        self.splits = {split["name"]: split for split in info["splits"]}

    def shards(self, split: str | None) -> list[File]:
        names = self._split_names(split)
        metadata = self._metadata() | {"split": "+".join(names)}
        files = [file for name in names for file in self._shards_of(name)]
        return [file.replace(format="tfds", metadata=metadata) for file in files]

    def _split_names(self, split: str | None) -> list[str]:
        if split == ALL or (split is None and len(self.splits) == 1):
            return list(self.splits)
        where, known = place(self.location.name), ", ".join(map(repr, self.splits)) or "none"
        if split is None:
            raise UsageError(f"{where} has the splits {known}. Name one in split=.")
        names = [name.strip() for name in split.split("+")]
        for name in names:
            if name not in self.splits:
                hint = " For a part of one, use ds.select()." if "[" in name else ""
                raise NotFoundError(f"{where} has no split {name!r}, only {known}.{hint}")
        return names

    def _metadata(self) -> dict[str, Any]:
        described = ("name", "configName", "version", "description", "citation")
        metadata = {key: value for key in described if (value := get(self.info, key))}
        if "configName" in metadata:
            metadata["config"] = metadata.pop("configName")
        file = self.files.get(FEATURES)
        with _understanding(file or self.files[INFO]):
            features = json.loads(content(file)) if file else self.info.get("features")
            leaves = list(leaves_of(features)) if file or features else []
            for leaf in leaves:
                _ = leaf.item and leaf.field  # so that a fault shows here, with the file's name
        class_names = {}
        for leaf in leaves:
            if labels := self.files.get(f"{leaf.file_stem}.labels.txt"):
                with _understanding(labels):
                    lines = content(labels).decode("utf-8-sig").split("\n")
                class_names[leaf.name] = list(filter(None, map(str.strip, lines)))
        return metadata | {
            "splits": {name: sum(_counts(split)) for name, split in self.splits.items()},
            "class_names": class_names,
            "num_classes": {leaf.name: leaf.classes for leaf in leaves if leaf.classes},
            "features": features,
        }

    def _shards_of(self, name: str) -> Iterator[File]:
        split = self.splits[name]
        counts = _counts(split)
        total = len(counts) or int(get(split, "numShards", 0))  # the oldest files give no counts
        if total <= 0:
            raise NotFoundError(f"{place(self.location.name)}: the split {name!r} has no shards.")
        seen = set()
        for number in range(total):
            path = self._shard_path(split, number, total)
            if path in seen or {"", ".."} & set(path.replace("\\", "/").split("/")):
                raise ValueError(f"{path!r} cannot be the path of shard {number}")
            seen.add(path)
            file = self._shard(path)
            if counts:
                facts = self.info["name"], self.info.get("version"), path, file.size
                digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
                file = file.replace(summary=Summary(counts[number], digest, file.size, {}))
            yield file

    def _shard_path(self, split: dict[str, Any], number: int, total: int) -> str:
        digits = max(SHARD_DIGITS, len(str(total)))
        index, count = f"{number:0{digits}}", f"{total:0{digits}}"
        values = {
            "DATASET": self.info["name"],
            "SPLIT": split["name"],
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": index,
            "NUM_SHARDS": count,
            "SHARD_X_OF_Y": f"{index}-of-{count}",
        }
        template = get(split, "filepathTemplate") or TEMPLATE
        return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], template)

    def _shard(self, path: str) -> File:
        if path in self.files:
            return self.files[path]
        if "/" in path:
            with contextlib.suppress(NotFoundError):
                return (self.location / path).file()
        raise self._missing(path)

    def _missing(self, path: str) -> Error:
        format = get(self.info, "fileFormat") or "tfrecord"
        if "tfrecord" not in (format, *get(self.info, "alternativeFileFormats", ())):
            return UsageError(
                f"{place(self.location.name)}: this dataset is stored as {format!r}, and ragbag "
                "reads TFDS's tfrecord format. Add that with `tfds convert_format`."
            )
        return CorruptFileError(
            f"{place((self.location / path).name)}: this shard is missing, though {INFO} lists "
            "it. Fetch it again, or name the others with a glob to read them as plain TFRecords."
        )


def _counts(split: dict[str, Any]) -> list[int]:
    counts = [int(count) for count in get(split, "shardLengths", ())]
    if not all(0 <= count < MAX_COUNT for count in counts):
        raise ValueError("a shard's length is out of range")
    return counts
