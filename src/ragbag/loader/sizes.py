"""Batch sizes that count tokens rather than records."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ragbag.dataset.arguments import whole_number
from ragbag.errors import UsageError

MAX_SIZE = 2**31 - 1
"""Records, rows or tokens in one batch."""


@dataclasses.dataclass(frozen=True)
class Budget:
    """Batches of records of like length, such that records x longest `field` <= `tokens`."""

    field: str
    tokens: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", whole_number("a Budget", self.tokens, 1, MAX_SIZE))


@dataclasses.dataclass(frozen=True, init=False)
class Pack:
    """Batches of `rows` rows of `length`, each filled with whole records and then with `fill`.

    `fields` is one name, or several whose lengths agree in every record, such as tokens and labels.
    """

    fields: tuple[str, ...]
    length: int
    rows: int
    fill: Any

    def __init__(
        self, fields: str | Sequence[str], length: int, rows: int = 1, *, fill: Any = 0
    ) -> None:
        names = (fields,) if isinstance(fields, str) else tuple(fields)
        if not names:
            raise UsageError("rb.Pack needs the name of a field to pack.")
        object.__setattr__(self, "fields", names)
        object.__setattr__(self, "length", whole_number("length", length, 1, MAX_SIZE))
        object.__setattr__(self, "rows", whole_number("rows", rows, 1, MAX_SIZE))
        object.__setattr__(self, "fill", fill)
