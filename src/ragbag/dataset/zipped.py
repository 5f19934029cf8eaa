"""Several sources of one length, side by side."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ragbag.batch.columns import Batch
from ragbag.dataset.deferred import FieldReader
from ragbag.errors import SchemaError, UsageError, place
from ragbag.schema import Schema
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.merge import unknown_field
from ragbag.source import Change, Facts, Placement, Request, Route, Source


class Zipped(Source):
    def __init__(self, sides: Sequence[Source], read: Sequence[int] | None = None) -> None:
        """Only the sides whose numbers are in `read` give fields. All have a say in the order."""
        self._sides, self._read = list(sides), list(range(len(sides)) if read is None else read)
        self._readers = list(map(FieldReader, sides))
        self._count = len(sides[0])
        self._side_of: dict[str, int] = {}
        for number in self._read:
            if len(sides[number]) != self._count:
                raise UsageError(
                    f"rb.zip needs datasets of one length, but dataset {number} has "
                    f"{len(sides[number])} records and the first has {self._count}."
                )
            for name in sides[number].schema:
                if self._side_of.setdefault(name, number) != number:
                    raise SchemaError(
                        f"{place(field=name)}: datasets {self._side_of[name]} and {number} both "
                        "have it. Give one another name with ds.rename(), or leave one out."
                    )

    @property
    def schema(self) -> Schema:
        return {n: f for number in self._read for n, f in self._sides[number].schema.items()}

    @property
    def facts(self) -> Facts:
        facts = [self._sides[number].facts for number in self._read]
        return Facts(
            self._fingerprint,
            self._placement,
            self._metadata,
            lambda: {name for each in facts for name in each.guessed_fields()},
            lambda: {name: meaning for each in facts for name, meaning in each.meanings().items()},
            skipped=[message for each in facts for message in each.skipped],
            is_random=any(each.is_random for each in facts),
            has_map=any(each.has_map for each in facts),
            streams=max(each.streams for each in facts),
            spans_records=any(each.spans_records for each in facts),
            origins=sum(each.origins for each in facts),
            can_slice=all(each.can_slice for each in facts),
            files=[source for each in facts for source in each.files],
        )

    def _fingerprint(self) -> str:
        parts = "|".join(side.facts.fingerprint() for side in self._sides)
        return hashlib.sha256(parts.encode()).hexdigest()

    def _placement(self) -> Placement | None:
        """That of the side which has the most to fetch or decode."""
        found = filter(None, (side.facts.placement() for side in self._sides))
        return max(found, key=lambda each: (each.room is not None, each.sizes.sum()), default=None)

    def _metadata(self) -> dict[str, Any]:
        """The first side to have a key gives its value, but for the classes of each field."""
        found = [self._sides[number].facts.metadata() for number in reversed(self._read)]
        metadata = {key: value for each in found for key, value in each.items()}
        classes = [each["class_names"] for each in found if type(each.get("class_names")) is dict]
        if classes:
            metadata["class_names"] = {name: v for each in classes for name, v in each.items()}
        return metadata

    def __len__(self) -> int:
        return self._count

    def read(self, request: Request) -> list[Batch]:
        batches: list[Batch] = [{} for _ in request.bounds[1:]]
        for number in self._read:
            for batch, part in zip(batches, self._read_side(number, request), strict=True):
                for name in batch.keys() & part.keys():
                    raise SchemaError(
                        f"{place(field=name)}: padding adds it, but it is already a field. "
                        "Give that field another name with ds.rename()."
                    )
                batch |= part
        return batches

    def _read_side(self, number: int, request: Request) -> list[Batch]:
        pad = request.pad
        if isinstance(pad, Mapping):
            for name in pad.keys() - self._side_of.keys():
                raise unknown_field(name, self._side_of)
            pad = {name: rule for name, rule in pad.items() if self._side_of[name] == number}
        own = request.replace(pad=pad, branch=(*request.branch, number))
        if request.used is not None:
            return self._readers[number].read(own, request.used)
        return self._sides[number].read(own)

    def route(self, indices: Int64Array) -> Iterator[Route]:
        for number in self._read:
            yield from self._sides[number].route(indices)

    def expect(self, indices: Int64Array) -> None:
        for number in self._read:
            self._readers[number].latest.expect(indices)

    def lengths(self, name: str, indices: Int64Array) -> Int64Array:
        return self._sides[self._side_of[name]].lengths(name, indices)

    def rebuilt(self, change: Change) -> Source:
        change, sides, read = change.keeping_records(), self._sides.copy(), []
        for number, side in enumerate(self._sides):
            names = [name for name in change.names or () if self._side_of[name] == number]
            sides[number] = side.rebuilt(change.replace(names=names or None))
            if names or (not change.names and number in self._read):
                read.append(number)
        is_same = read == self._read and all(map(operator.is_, sides, self._sides))
        return self if is_same else Zipped(sides, read)
