"""Where this process stands in a distributed job."""

from __future__ import annotations

import dataclasses
import os
import sys

from ragbag.arguments import whole_number
from ragbag.cpus import process_group
from ragbag.errors import UsageError

MAX_RANKS = 2**20


@dataclasses.dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    per_machine: int | None
    """None if the launcher does not say."""

    is_from_torch: bool


def given_ranks(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """Check the Loader's arguments."""
    if rank is None and world_size in (None, 1):
        return None if world_size is None else (0, 1)
    if rank is None or world_size is None:
        raise UsageError("give both rank and world_size, or neither to use torch.distributed's.")
    count = whole_number("world_size", world_size, 1, MAX_RANKS)
    return whole_number("rank", rank, 0, count - 1), count


def find_ranks(given: tuple[int, int] | None) -> Ranks:
    group = process_group()
    launched = int(os.environ.get("WORLD_SIZE") or 1)
    if given:
        rank, count = given
    elif group:
        rank, count = group.get_rank(), group.get_world_size()
    elif hosts := _jax_hosts():
        rank, count = hosts
    elif launched > 1:
        raise UsageError(
            f"WORLD_SIZE is {launched}, but torch.distributed is not initialised, so every process "
            "would load the same records. Call init_process_group() first, or give the Loader "
            "rank= and world_size= (0 and 1 to load everything here)."
        )
    else:
        rank, count = 0, 1
    # Machines may differ in size, and given ranks may be a subgroup: then the count says nothing.
    local = int(os.environ.get("LOCAL_WORLD_SIZE") or 0)
    machines = int(os.environ.get("GROUP_WORLD_SIZE") or count // max(local, 1))
    is_even = local * machines == count and launched in (1, count)
    return Ranks(rank, count, local if is_even else None, not given and group is not None)


def _jax_hosts() -> tuple[int, int] | None:
    """This host's number and the count of hosts, if the program has started jax.distributed."""
    module, jax = sys.modules.get("jax.distributed"), sys.modules.get("jax")
    if module and jax and module.is_initialized():
        return jax.process_index(), jax.process_count()
    return None
