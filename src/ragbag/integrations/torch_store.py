"""The key-value store through which torch.distributed's ranks found each other."""

from __future__ import annotations

import warnings
from typing import Any


def default_store(distributed: Any) -> Any:
    """The store of the default process group, or None if this version of torch hides it."""
    try:
        if hasattr(distributed.group.WORLD, "get_group_store"):
            return distributed.group.WORLD.get_group_store()
        return distributed.distributed_c10d._get_default_store()
    except (AttributeError, TypeError) as error:
        warnings.warn(
            f"ragbag cannot reach torch.distributed's store in this version of torch ({error}), so "
            "it cannot check that the ranks agree. Give all of them the same data, seed and epoch.",
            stacklevel=2,
        )
        return None
