"""How much memory this process may use."""

from __future__ import annotations

import os

from ragbag.cgroups import memory_limit


def usable_memory() -> int:
    """The machine's memory or, if lower, the limit of its container or Slurm job."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, memory_limit() or physical)
