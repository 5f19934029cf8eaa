"""Copying the arrays that a user's function returns and may still hold.

Batches are read ahead, so a function that fills one buffer in every call would overwrite those
that are waiting. A view of one of its tables would let the batch's holder write into that table.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import is_tensor
from ragbag.dataset.deferred import Deferred

ONE_HOLDER = 2
"""What `sys.getrefcount` gives for an object with one holder, as it counts its own argument."""

_NEVER_COPIED = {Deferred, str, bytes, int, float, *np.sctypeDict.values()}
"""The commonest types that need no further look. A record may have hundreds of fields."""


def copy_reused_arrays(result: dict[str, Any], inputs: Iterable[Any]) -> None:
    """Put copies into `result`. New arrays need none, nor do the `inputs` and views of them."""
    if _NEVER_COPIED.issuperset(map(type, result.values())):
        return
    if names := [name for name in result if _may_be_held(result, name)]:
        given = {id(each) for value in inputs for each in (value, _owner(value))}
        for name in names:
            result[name] = _copied(given, result[name])


def _may_be_held(container: Any, key: Any) -> bool:
    """Whether anything but the container may lead to that value's memory."""
    has_other_holders = sys.getrefcount(container[key]) > ONE_HOLDER
    value = container[key]
    if type(value) in _NEVER_COPIED:
        return False
    if isinstance(value, np.ndarray):
        is_only_view = value.base is None or sys.getrefcount(value.base) == ONE_HOLDER
        return has_other_holders or not (is_only_view and _owner(value).flags.owndata)
    if _is_list_of_arrays(value):
        return has_other_holders or any(_may_be_held(value, n) for n in range(len(value)))
    if type(value) is list:
        return has_other_holders
    return isinstance(value, Ragged | Nested) or is_tensor(value)


def _copied(given: set[int], value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value if id(_owner(value)) in given else value.copy(order="K")
    if id(value) in given:
        return value
    if isinstance(value, Ragged | Nested):
        return value.apply(functools.partial(_copied, given))
    if _is_list_of_arrays(value):
        return [_copied(given, item) for item in value]
    if type(value) is list:
        return value.copy()
    return value.clone() if is_tensor(value) else value


def _owner(value: Any) -> Any:
    """The array of which this value is a view, or else the value itself."""
    if type(value) is Ragged:
        value = value.values
    is_view = isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray)
    return value.base if is_view else value


def _is_list_of_arrays(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, np.ndarray) or is_tensor(first)
