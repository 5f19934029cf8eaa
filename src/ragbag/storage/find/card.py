"""The card of a Hugging Face Hub dataset: the YAML that heads its README.md."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from ragbag.errors import NotFoundError, UsageError, place
from ragbag.storage.find.descriptions import content, understanding
from ragbag.storage.find.splits import shown
from ragbag.storage.location import Listing

README = "README.md"
DEFAULT_CONFIG, DEFAULT_SPLIT = "default", "train"
MAX_CARD_DEPTH, MAX_CARD_VALUES = 100, 10_000_000
RESHAPING_OPTIONS = ("field", "column_names", "names", "skiprows", "comment")
"""They make Hugging Face's JSON or CSV loader read other records than the file's own."""

REMEDY = "Mend the YAML at its top, or open the dataset's files by their folder or with a glob."

_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_ABOUT_DATA = re.compile(r"^(configs|dataset_info):", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Config:
    """One of the datasets that a repository holds."""

    folder: str
    """From the root, with a slash at its end unless it is empty."""

    splits: dict[str, list[str]]
    """Each split's patterns, from the root. Without any, the names of the files tell."""

    is_default: bool = False

    unknown_options: tuple[str, ...] = ()
    """Those of `RESHAPING_OPTIONS` that it sets."""

    @property
    def patterns(self) -> list[str]:
        named = [pattern for patterns in self.splits.values() for pattern in patterns]
        return named or [f"{self.folder}**"]


@dataclasses.dataclass(frozen=True)
class Card:
    configs: dict[str, Config]
    class_names: dict[str, dict[str, list[str]]]
    """By config, and then by field."""

    def config_name(self, asked: str | None, where: str) -> str:
        known = shown(list(self.configs))
        if asked is not None:
            if asked not in self.configs:
                raise NotFoundError(f"{place(where)} has no config {asked!r}, only {known}.")
            return asked
        defaults = [name for name, config in self.configs.items() if config.is_default]
        if len(defaults) != 1 and len(self.configs) > 1:
            raise UsageError(f"{place(where)} has the configs {known}. Name one in config=.")
        return next(iter(defaults or self.configs))


def read_card(listing: Listing) -> Card | None:
    """None if there is no README.md, or if it has no header."""
    if README not in listing.files:
        return None
    file = listing.files[README]
    header = _HEADER.match(content(file).decode("utf-8-sig", "replace"))
    if header is None:
        return None
    with understanding(file, REMEDY):
        body = _load(header[1]) if _ABOUT_DATA.search(header[1]) else {}
        # Older cards list only the names of their configs.
        entries = [entry for entry in body.get("configs") or () if not isinstance(entry, str)]
        configs = {str(entry["config_name"]): _config(entry) for entry in entries}
        infos = body.get("dataset_info") or []
        class_names = {
            str(info.get("config_name", DEFAULT_CONFIG)): dict(_class_names(info.get("features")))
            for info in (infos if isinstance(infos, list) else [infos])
        }
    if not configs:  # then the whole repository is one dataset, whatever its card calls it
        sole = list(class_names) if len(class_names) == 1 else [DEFAULT_CONFIG]
        configs = {sole[0]: Config("", {})}
    return Card(configs, class_names)


def _load(text: str) -> Any:
    import yaml

    # Every value stays a string, so that a config called `no` is Norwegian and not False.
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        _refuse_excess(yaml.parse(text, loader))
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _refuse_excess(events: Iterator[Any]) -> None:
    """libyaml recurses without a limit, and aliases let a few lines stand for billions."""
    import yaml

    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in events:
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor or ""] = count - start
        if len(opened) > MAX_CARD_DEPTH or count > MAX_CARD_VALUES:
            raise ValueError("it is nested too deeply, or has too many values")


def _config(entry: dict[str, Any]) -> Config:
    folder = _inside(entry.get("data_dir") or "")
    folder += "/" if folder else ""
    splits: dict[str, list[str]] = {}
    for each in _as_list(entry.get("data_files") or []):
        name, paths = (
            (DEFAULT_SPLIT, each) if isinstance(each, str) else (each["split"], each["path"])
        )
        splits.setdefault(str(name), []).extend(_inside(folder + path) for path in _as_list(paths))
    is_flagged = str(entry.get("default")).lower() in ("true", "yes")
    options = tuple(option for option in RESHAPING_OPTIONS if entry.get(option))
    return Config(folder, splits, is_flagged or entry["config_name"] == DEFAULT_CONFIG, options)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _inside(path: str) -> str:
    """A card is someone else's text, so it may name only files of its own repository."""
    plain = posixpath.normpath(path)
    if "://" in path or plain.startswith("/") or ".." in plain.split("/"):
        raise ValueError(f"{path!r} lies outside the dataset's folder")
    return "" if plain == "." else plain


def _class_names(feature: Any, name: str = "") -> Iterator[tuple[str, list[str]]]:
    """A struct's members are called struct/member, as their fields are."""
    if isinstance(feature, list):
        for member in feature:
            yield from _class_names(member, f"{name}/{member['name']}".removeprefix("/"))
    elif isinstance(feature, dict):
        if names := (feature.get("class_label") or {}).get("names"):
            in_order = (
                [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
            )
            yield name, list(map(str, in_order))
        for key in ("dtype", "struct", "list", "large_list", "sequence"):
            yield from _class_names(feature.get(key), name)
