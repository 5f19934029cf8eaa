"""Taking small batches together, as each batch costs some Python for each of its columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def in_groups(
    batches: Iterable[Any], size_of: Callable[[Any], int], least: int
) -> Iterator[list[Any]]:
    """Lists of consecutive batches. The sizes in each list but the last add up to `least`."""
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += size_of(batch)
        if size >= least:
            yield group
            group, size = [], 0
    if group:
        yield group
