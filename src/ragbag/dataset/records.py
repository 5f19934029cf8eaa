"""A batch as records for a user's function, and the function's results as columns again."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from ragbag.batch.nested import Nested
from ragbag.batch.record import records_of
from ragbag.dataset.deferred import Deferred, value_of
from ragbag.dataset.lazy_batch import LazyBatch


class Records:
    """The records of a batch, whose values are known again when they come back."""

    def __init__(self, ready: dict[str, Any], rest: dict[str, Deferred], count: int) -> None:
        """`ready` has the columns that are in memory, and `rest` a Deferred for every column."""
        self._columns, self._records = rest | ready, records_of(ready, count)
        self._is_lazy = len(ready) < len(rest)
        self._rows: dict[str, Deferred] = {}
        """For each field, a list of the very objects that the records hold."""
        self._nested_items: dict[str, list[Any]] = {}
        """What was in a Nested's rows. Those are new lists, whose changes it would not show."""
        for name, column in self._columns.items():
            rows = functools.partial(_rows_of, name, column, self._nested_items)
            if name in ready:
                self._rows[name] = Deferred(column=rows([each[name] for each in self._records]))
            else:
                self._rows[name] = Deferred(rows)

    def given(self) -> Iterable[Any]:
        if not self._is_lazy:
            return self._records
        return (LazyBatch(self._rows | each, row) for row, each in enumerate(self._records))

    def values_in(self, row: int) -> Iterator[Any]:
        """Those that have been read of one record."""
        yield from (rows.column[row] for rows in self._rows.values() if rows.is_read)

    def with_whole_columns(self, results: dict[str, list[Any]]) -> dict[str, Any]:
        """A column that came back whole is the input's own, and so keeps its form."""
        intact = {name: rows for name, rows in self._rows.items() if self._is_intact(name)}
        names_by_rows = {id(rows): name for name, rows in intact.items()}
        names_by_first = {id(rows.column[0]): n for n, rows in intact.items() if rows.is_read}
        columns: dict[str, Any] = {}
        for name, found in results.items():
            first = found[0]
            if id(first) in names_by_rows and all(each is first for each in found):
                columns[name] = self._columns[names_by_rows[id(first)]]
                continue
            values = [v.value()[row] if type(v) is Deferred else v for row, v in enumerate(found)]
            old = name if name in self._rows else names_by_first.get(id(values[0]), "")
            is_whole = old in intact and intact[old].is_read and _same(values, intact[old].column)
            columns[name] = self._columns[old] if is_whole else values
        return columns

    def _is_intact(self, name: str) -> bool:
        """Whether a column still has what its rows have."""
        before = self._nested_items.get(name)
        return before is None or _same(before, _items_in(self._rows[name].column))


def _rows_of(
    name: str, column: Any, nested_items: dict[str, list[Any]], rows: list[Any] | None = None
) -> list[Any]:
    column = value_of(column)
    rows = list(column) if rows is None else rows
    if type(column) is Nested:
        nested_items[name] = _items_in(rows)
    return rows


def _items_in(value: Any) -> list[Any]:
    """Everything within nested lists, with each list itself after its own items."""
    items = value if type(value) is list else ()
    return [*(each for item in items for each in _items_in(item)), value]


def _same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))
