"""The dict that a user's function gets while some of its fields are still unread."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ragbag.batch.record import Record
from ragbag.dataset.deferred import Deferred

TREE_MODULES = {"jax.tree_util", "torch.utils._pytree"}

_registered: set[str] = set()


class LazyBatch(Record):
    """A batch or record whose Deferred values are read when they are asked for."""

    __slots__ = ("row",)

    def __init__(self, values: Any = (), row: int | None = None) -> None:
        """The records of a batch share each Deferred, of which a record has only its `row`."""
        dict.__init__(self, values)
        self.row = row

    def _value(self, held: Any) -> Any:
        if type(held) is not Deferred:
            return held
        return held.value() if self.row is None else held.value()[self.row]

    def __getitem__(self, name: str) -> Any:
        return self._value(dict.__getitem__(self, name))

    def __iter__(self) -> Iterator[str]:
        """With its own `__iter__`, a dict's values go through `__getitem__` in `{**batch}` too."""
        return super().__iter__()

    def _plain(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def get(self, name: str, default: Any = None) -> Any:
        return self._value(super().get(name, default))

    def pop(self, name: str, *default: Any) -> Any:
        return self._value(super().pop(name, *default))

    def popitem(self) -> tuple[str, Any]:
        name, column = super().popitem()
        return name, self._value(column)

    def setdefault(self, name: str, default: Any = None) -> Any:
        return self._value(super().setdefault(name, default))

    def values(self) -> Any:
        return self._plain().values()

    def items(self) -> Any:
        return self._plain().items()

    def copy(self) -> LazyBatch:
        return LazyBatch(dict.items(self), self.row)

    def __or__(self, other: Any) -> Any:
        return LazyBatch(unread(self, self.row) | unread(other, self.row), self.row)

    def __ror__(self, other: Any) -> Any:
        return LazyBatch(unread(other, self.row) | unread(self, self.row), self.row)

    def __eq__(self, other: object) -> bool:
        return self._plain() == other

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._plain(),)


def register_as_tree() -> None:
    """The `tree_map` of JAX and of torch would otherwise pass over a LazyBatch as one leaf."""
    for name in TREE_MODULES - _registered:
        if register := getattr(sys.modules.get(name), "register_pytree_node", None):
            with contextlib.suppress(ValueError):  # another thread was first
                register(LazyBatch, _flatten, _unflatten)
            _registered.add(name)


def _flatten(batch: LazyBatch) -> tuple[list[Any], tuple[str, ...]]:
    return list(batch.values()), tuple(batch)


def _unflatten(first: Any, second: Any) -> dict[str, Any]:
    """JAX passes the names first, and torch the values."""
    is_jax = type(first) is tuple and all(type(name) is str for name in first)
    return dict(zip(*((first, second) if is_jax else (second, first)), strict=True))


def unread(batch: Mapping[str, Any], row: int | None = None) -> dict[str, Any]:
    """A plain dict in which what is Deferred stays so, if it is for that row."""
    return dict(dict.items(batch) if type(batch) is LazyBatch and batch.row == row else batch)
