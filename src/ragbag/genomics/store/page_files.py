"""A store's file as kernels see it: byte strings, each checked the first time that it is needed."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

import ragbag
from ragbag.errors import CorruptFileError, Error, NotFoundError, place
from ragbag.kernels.memory import view_at
from ragbag.schema import Bytes
from ragbag.schema.dtypes import Array, Int64Array

VERSION = 2
FIELD = "data"


class Pages:
    """Kernels read `spans`. Where an address is still 0, they set `wanted` and are run again."""

    def __init__(self, count: int) -> None:
        self.spans = np.zeros((count, 2), np.int64)
        self.wanted = np.zeros(count, np.uint8)

    def _spans_of(self, numbers: Int64Array) -> Int64Array:
        raise NotImplementedError

    def load(self, numbers: Int64Array) -> None:
        self.wanted[numbers] = 0
        found = self._spans_of(numbers)
        # Other threads take an address to mean that the size is there too.
        self.spans[numbers, 1] = found[:, 1]
        self.spans[numbers, 0] = found[:, 0]

    def load_wanted(self) -> Int64Array:
        numbers = np.flatnonzero(self.wanted.copy())
        self.load(numbers)
        return numbers

    def view(self, number: int) -> Array:
        """A page's bytes, valid while this object lives."""
        if not self.spans[number, 0]:
            self.load(np.array([number]))
        address, size = self.spans[number].tolist()
        return view_at(address, size)


class PageFile(Pages):
    """An Arrow file of one Bytes field, whose last record is a JSON description of the others."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        if not path.is_file():
            raise NotFoundError(f"{place(path)} is missing. Make a store with rb.genomics.build.")
        self.records = ragbag.open(path)
        self.fits: Callable[[Int64Array, Int64Array], Array] = lambda numbers, sizes: sizes > 0
        """Whether pages have sizes that kernels can rely on."""
        with self.checking():
            require(self.records.schema == {FIELD: Bytes()}, "it has other fields")
            self.description: dict[str, Any] = json.loads(self.records[-1][FIELD])
            require(self.description["kind"] == kind, f"it does not hold {kind}")
            if (version := self.description["version"]) not in range(1, VERSION + 1):
                raise Error(
                    f"{place(path)}: this store has version {version!r}, and this ragbag reads "
                    f"versions up to {VERSION}. Upgrade ragbag, or build the store again."
                )
        super().__init__(len(self.records) - 1)

    def _spans_of(self, numbers: Int64Array) -> Int64Array:
        (files,) = self.records.source.facts.files
        spans: Int64Array = files.spans(FIELD, numbers)
        with self.checking():
            require(self.fits(numbers, spans[:, 1]).all(), "a record has the wrong size")
        return spans

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Report whatever goes wrong in making sense of the file as damage to it."""
        try:
            yield
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            raise CorruptFileError(
                f"{place(self.path)}: this part of a genome store is damaged ({error}). "
                "Copy the store again, or build it again."
            ) from error


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


class PageWriter:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._writer = ragbag.Writer(path, fields={FIELD: Bytes()})

    def add(self, page: bytes) -> None:
        self._writer.append({FIELD: page})

    def describe(self, kind: str, **description: Any) -> None:
        """Add the last record."""
        description = {"kind": kind, "version": VERSION, **description}
        self.add(json.dumps(description, separators=(",", ":")).encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._writer.__exit__(*error)
