"""Batch sizes that count tokens rather than records."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ragbag.arguments import whole_number
from ragbag.batch.pad import check_fill
from ragbag.errors import UsageError

MAX_SIZE = 2**31 - 1
"""Records, rows or tokens in one batch."""


@dataclasses.dataclass(frozen=True)
class Budget:
    """A batch size that counts tokens. Each batch holds records of about the same length.

    Args:
        field: the name of the field whose varying axis is counted.
        tokens: the limit on a padded batch, which is its number of records times its longest one.

    Examples:
        >>> _ = rb.write("a.arrow", [{"x": np.ones(n)} for n in (2, 8, 2, 2)])
        >>> loader = rb.Loader(rb.open("a.arrow"), rb.Budget("x", 8), pad=True)
        >>> sorted(batch["x"].shape for batch in loader)
        [(1, 8), (3, 2)]
    """

    field: str
    tokens: int

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise UsageError(f"rb.Budget takes the name of one field first, not {self.field!r}.")
        object.__setattr__(self, "tokens", whole_number("a Budget", self.tokens, 1, MAX_SIZE))


@dataclasses.dataclass(frozen=True, init=False)
class Pack:
    """A batch size that packs whole records end to end into rows of one length.

    Args:
        fields: one name, or several whose lengths agree in every record, such as tokens and labels.
        length: the size of each row. A longer record is an error.
        rows: the rows in each batch.
        fill: the number that pads each row, or a dict of them by field. Unnamed fields get 0.

    Examples:
        >>> _ = rb.write("a.arrow", [{"x": [1, 1, 1]}, {"x": [2, 2]}])
        >>> (batch,) = rb.Loader(rb.open("a.arrow"), rb.Pack("x", 6))
        >>> batch["x"]
        array([[1, 1, 1, 2, 2, 0]])
    """

    fields: tuple[str, ...]
    length: int
    rows: int
    fills: tuple[Any, ...]

    def __init__(
        self, fields: str | Sequence[str], length: int, rows: int = 1, *, fill: Any = 0
    ) -> None:
        is_several = isinstance(fields, Iterable) and not isinstance(fields, str)
        names = tuple(fields) if is_several else (fields,)
        if not names or not all(isinstance(name, str) for name in names):
            raise UsageError(
                f"rb.Pack takes the names of the fields to pack first, not {fields!r}."
            )
        fills = dict(fill) if isinstance(fill, Mapping) else dict.fromkeys(names, fill)
        for name, each in fills.items():
            check_fill(each)
            if name not in names:
                raise UsageError(f"rb.Pack has a fill for {name!r}, but packs only {list(names)}.")
        object.__setattr__(self, "fields", names)
        object.__setattr__(self, "length", whole_number("length", length, 1, MAX_SIZE))
        object.__setattr__(self, "rows", whole_number("rows", rows, 1, MAX_SIZE))
        object.__setattr__(self, "fills", tuple(fills.get(name, 0) for name in names))
