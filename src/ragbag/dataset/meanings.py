"""Numbers that stand for times, classes or sound must mean the same in datasets that are joined."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ragbag.errors import SchemaError, place
from ragbag.schema.audio import DECLARE_A_RATE
from ragbag.source import Source


def common_meanings(sources: Iterable[Source]) -> dict[str, Any]:
    """Those of `Facts.meanings`, for all the sources together. Raises if two disagree.

    One list of classes may go on where another ends.
    """
    common: dict[str, Any] = {}
    for number, source in enumerate(sources):
        for name, meaning in source.facts.meanings().items():
            if (earlier := common.setdefault(name, meaning)) != meaning:
                _refuse_disagreement(name, number, meaning, earlier)
                common[name] = meaning if len(meaning) > len(earlier) else earlier
    return common


def _refuse_disagreement(name: str, number: int, meaning: Any, earlier: Any) -> None:
    if isinstance(meaning, int) or isinstance(earlier, int):
        raise SchemaError(
            f"{place(field=name)}: the sounds of dataset {number} have {meaning} samples a second, "
            f"but those of an earlier one have {earlier}. {DECLARE_A_RATE}"
        )
    if isinstance(meaning, str) or isinstance(earlier, str):
        raise SchemaError(
            f"{place(field=name)}: dataset {number} counts time in {meaning!r:.40}, but an earlier "
            f"one in {earlier!r:.40}. Convert it with a map, such as "
            f"ds.map(lambda batch: batch | {{{name!r}: batch[{name!r}] * 1000}})."
        )
    for label, (own, other) in enumerate(zip(meaning, earlier, strict=False)):
        if own != other:
            raise SchemaError(
                f"{place(field=name)}: {label} stands for {own!r} in dataset {number}, but for "
                f"{other!r} in an earlier one. Give the classes one numbering with ds.map(). If "
                "they are meant to differ, have a map return a copy of the labels."
            )
