"""How many threads this process should run."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
from typing import Any

from ragbag import cgroups

_cpu_quota = functools.cache(cgroups.cpu_limit)


def usable_cpus() -> int:
    """This process's share of the CPUs that its job may use on this machine."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    tasks = _slurm_tasks_here()
    allotted = _number("SLURM_CPUS_ON_NODE") or _number("SLURM_CPUS_PER_TASK") * tasks or own
    # Slurm may have bound each task to CPUs of its own, which must not be shared out again.
    shared = allotted if tasks > 1 else min(own, allotted)
    shared = min(shared, math.ceil(_cpu_quota() or shared))
    ranks = _number("LOCAL_WORLD_SIZE") or (tasks if tasks > 1 else _estimate_ranks_here())
    return max(1, min(own, shared // ranks))


def process_group() -> Any:
    """torch.distributed, if the program has started it."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _slurm_tasks_here() -> int:
    """srun lists each node's tasks: "4(x2),3" stands for 4, 4 and 3."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in listed for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID")
    return max(1, tasks[node]) if node < len(tasks) else 1


def _estimate_ranks_here() -> int:
    """For Lightning's launchers and torch's `spawn`, which tell only the size of the whole job."""
    group = process_group()
    if not group and "LOCAL_RANK" not in os.environ:
        return 1
    local_rank, node = _number("LOCAL_RANK"), _number("NODE_RANK")
    if group and node:
        return max(local_rank + 1, (int(group.get_rank()) - local_rank) // node)
    world = int(group.get_world_size()) if group else _number("WORLD_SIZE")
    cuda = sys.modules.get("torch.cuda")
    gpus = int(cuda.device_count()) if cuda else 0
    return max(local_rank + 1, min(world, gpus or world))


def _number(variable: str) -> int:
    """The value of an environment variable, or 0 if it holds no count."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
