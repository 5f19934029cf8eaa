"""Some of a source's fields, under names of the user's choice."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ragbag.batch.columns import Batch
from ragbag.batch.pad import pad_batches
from ragbag.dataset.views import View
from ragbag.schema import Schema
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import unknown_field
from ragbag.source import Change, Facts, Request, Source

PADDING_SUFFIXES = ("_length", "_shape")


def with_names(source: Source, names: Mapping[str, str], change: Change | None = None) -> Source:
    """The fields that are the values of `names`, called by its keys. No other field is read."""
    narrow = source.rebuilt((change or Change()).replace(names=list(names.values())))
    is_done = list(narrow.schema) == list(names) == list(names.values())
    return narrow if is_done else Named(narrow, names)


def with_classes_of(metadata: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """The metadata, with the class names of just these fields, under their new names."""
    if not isinstance(classes := metadata.get("class_names"), dict):
        return metadata
    return metadata | {"class_names": _renamed(classes, names)}


def _renamed(by_field: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {new: by_field[old] for new, old in names.items() if old in by_field}


class Named(View):
    def __init__(self, inner: Source, names: Mapping[str, str]) -> None:
        super().__init__(inner)
        self._names = dict(names)
        self._new_names = {old: new for new, old in names.items()}

    @property
    def schema(self) -> Schema:
        schema = self.inner.schema
        return {new: schema[old] for new, old in self._names.items()}

    @property
    def facts(self) -> Facts:
        inner, names = self.inner.facts, self._names
        return inner.replace(
            metadata=lambda: with_classes_of(inner.metadata(), names),
            guessed_fields=lambda: _renamed(dict.fromkeys(inner.guessed_fields()), names),
            meanings=lambda: _renamed(inner.meanings(), names),
            layout=None,
        )

    def read(self, request: Request) -> list[Batch]:
        if request.pad is not False and self._can_pad_beneath():
            return self._padded_beneath(request)
        used = request.used and frozenset(self._names[n] for n in request.used & {*self._names})
        batches = self.inner.read(request.replace(used=used, pad=False))
        return pad_batches([_renamed(batch, self._names) for batch in batches], request.pad)

    def _can_pad_beneath(self) -> bool:
        """Files pad with one copy less, unless a name could be taken for one that padding adds."""
        names = (*self._names, *self._new_names)
        is_exact = list(self.inner.schema) == list(self._new_names)
        has_suffix = any(name.endswith(PADDING_SUFFIXES) for name in names)
        return is_exact and not has_suffix and not self.inner.facts.has_map

    def _padded_beneath(self, request: Request) -> list[Batch]:
        pad = request.pad
        if isinstance(pad, Mapping):
            for name in pad.keys() - self._names.keys():
                raise unknown_field(name, self._names)
            pad = {self._names[name]: rule for name, rule in pad.items()}
        names = {
            old + suffix: new + suffix
            for old, new in self._new_names.items()
            for suffix in ("", *PADDING_SUFFIXES)
        }
        batches = self.inner.read(request.replace(pad=pad))
        return [{names[old]: column for old, column in batch.items()} for batch in batches]

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        return self.inner.lengths(self._names[name], indices)

    def rebuilt(self, change: Change) -> Source:
        if not change.names or list(change.names) == list(self._names):
            return super().rebuilt(change.replace(names=None))
        return with_names(self.inner, {name: self._names[name] for name in change.names}, change)
