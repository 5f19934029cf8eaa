"""Numbers that stand for times, classes or sound must mean the same in data that is joined."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ragbag.errors import SchemaError, place
from ragbag.reader.file_source import FileSource
from ragbag.schema import Audio, Tensor
from ragbag.schema.audio import DECLARE_A_RATE
from ragbag.schema.fields import leaf_of
from ragbag.source import Source


def common_meanings(sources: Iterable[Source]) -> dict[str, Any]:
    """Those of `Facts.meanings`, for all the sources together. Raises if two disagree."""
    return merged_meanings(
        (f"dataset {n}", _usable_meanings(source)) for n, source in enumerate(sources)
    )


def _usable_meanings(source: Source) -> dict[str, Any]:
    """Users may write any metadata, so what it has for a field is not always a list of names."""
    return {
        name: meaning
        for name, meaning in source.facts.meanings().items()
        if isinstance(meaning, str | list) or isinstance(source.schema.get(name), Audio)
    }


def check_classes_of_files(source: FileSource) -> None:
    """Raise if a number stands for different classes in two of the files that are indexed."""
    names = {name for name, field in source.schema.items() if isinstance(leaf_of(field), Tensor)}
    by_file = []
    for file, summary in zip(source.files, source.list.summaries, strict=False):
        classes = (source.list.backend.metadata(summary) | (file.metadata or {})).get("class_names")
        if isinstance(classes, dict):
            lists = {n: each for n, each in classes.items() if isinstance(each, list)}
            by_file.append((place(file.name), {n: lists[n] for n in lists if n in names}))
    merged_meanings(by_file)


def merged_meanings(found: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """`found` has each part's name and meanings. A list of classes may go on where another ends."""
    common: dict[str, Any] = {}
    for part, meanings in found:
        for name, meaning in meanings.items():
            if (earlier := common.setdefault(name, meaning)) != meaning:
                _refuse_disagreement(name, part, meaning, earlier)
                common[name] = meaning if len(meaning) > len(earlier) else earlier
    return common


def _refuse_disagreement(name: str, part: str, meaning: Any, earlier: Any) -> None:
    if isinstance(meaning, int) or isinstance(earlier, int):
        raise SchemaError(
            f"{place(field=name)}: the sounds of {part} have {meaning} samples a second, but those "
            f"of an earlier one have {earlier}. {DECLARE_A_RATE}"
        )
    if isinstance(meaning, str) or isinstance(earlier, str):
        raise SchemaError(
            f"{place(field=name)}: {part} counts time in {meaning!r:.40}, but an earlier one in "
            f"{earlier!r:.40}. Convert it with a map, such as "
            f"ds.map(lambda batch: batch | {{{name!r}: batch[{name!r}] * 1000}})."
        )
    for label, (own, other) in enumerate(zip(meaning, earlier, strict=False)):
        if own != other:
            raise SchemaError(
                f"{place(field=name)}: {label} stands for {own!r} in {part}, but for {other!r} in "
                "an earlier one. Give each its own map that renumbers the classes, and then join "
                "them. If they are meant to differ, have the map return a copy of the labels."
            )
