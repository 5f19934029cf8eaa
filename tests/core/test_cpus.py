"""CPUs and memory under control groups, Slurm and launchers, from what each of them sets."""

import os
import sys
import types

import pytest

from ragbag import cgroups, cpus
from ragbag.memory import usable_memory

MIB = 2**20
STEP = "system.slice/slurmstepd.scope/job_7/step_0"
V1_UNLIMITED = "9223372036854771712"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine of 64 CPUs, with no launcher unless variables are given."""

    def set_up(membership="", files=None, affinity=64, **variables):
        (tmp_path / "cgroup").write_text(membership)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "cgroup")
        monkeypatch.setattr(cgroups, "MOUNTS", tmp_path)
        monkeypatch.setattr(cpus, "_cpu_quota", cgroups.cpu_limit)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
        monkeypatch.setattr(os, "environ", {name: str(v) for name, v in variables.items()})
        monkeypatch.delitem(sys.modules, "torch.cuda", raising=False)

    return set_up


def version_1(group, quota, memory):
    return {
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 100000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


def version_2(group, quota, memory):
    return {f"{group}/cpu.max": f"{quota} 100000", f"{group}/memory.max": memory}


LIMITED = {
    "a container": ("0::/", version_2(".", 250000, 64 * MIB)),
    "a limit on the job, above the task": (
        f"0::/{STEP}/user/task_0",
        version_2(STEP, 300000, 64 * MIB) | version_2(f"{STEP}/user/task_0", "max", "max"),
    ),
    "a lower limit inside": (
        "0::/outer/inner",
        version_2("outer", 800000, 128 * MIB) | version_2("outer/inner", 300000, 64 * MIB),
    ),
    "systemd's MemoryHigh": (
        "0::/a",
        version_2("a", 300000, "max") | {"a/memory.high": 64 * MIB},
    ),
    "version 1 under Slurm": (
        "5:memory:/slurm/job_7/step_0\n4:cpuset:/other\n3:cpu,cpuacct:/slurm/job_7/step_0\n0::/",
        version_1("slurm/job_7", 300000, 64 * MIB)
        | version_1("slurm/job_7/step_0", -1, V1_UNLIMITED)
        | version_1("other", 100000, MIB),
    ),
    "version 1 in a container, which sees the host's path": (
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        version_1(".", 300000, 64 * MIB),
    ),
    "a group inside such a container": (
        "5:memory:/docker/abc/job\n3:cpu:/docker/abc/job",
        version_1(".", -1, V1_UNLIMITED) | version_1("job", 300000, 64 * MIB),
    ),
}


@pytest.mark.parametrize("case", LIMITED)
def test_the_lowest_limit_on_the_way_to_the_root_counts(machine, case):
    machine(*LIMITED[case])
    assert (cpus.usable_cpus(), usable_memory()) == (3, 64 * MIB)


def test_without_control_groups_the_whole_machine_is_usable(machine, tmp_path):
    machine()
    (tmp_path / "cgroup").unlink()
    assert cpus.usable_cpus() == 64
    assert usable_memory() == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


SRUN = {"SLURM_CPUS_ON_NODE": 32, "SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": 1}


@pytest.mark.parametrize(
    ("variables", "affinity", "expected"),
    [
        ({"LOCAL_WORLD_SIZE": 8}, 64, 8),
        ({"LOCAL_WORLD_SIZE": ""}, 64, 64),
        ({"LOCAL_WORLD_SIZE": 8}, 2, 1),
        (SRUN, 64, 8),  # a cluster that binds nothing
        (SRUN, 32, 8),  # the tasks share the step's CPUs
        (SRUN, 8, 8),  # each task has its own
        (SRUN | {"LOCAL_WORLD_SIZE": 4}, 8, 8),
        (SRUN | {"SLURM_NODEID": 2}, 32, 16),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": 4}, 32, 8),  # torchrun
        ({"SLURM_CPUS_ON_NODE": 32, "SLURM_TASKS_PER_NODE": 4}, 64, 32),  # a batch script
        ({"WORLD_SIZE": 4, "LOCAL_RANK": 0, "NODE_RANK": 0}, 64, 16),  # Lightning
        ({"WORLD_SIZE": 4}, 64, 64),  # a container for each rank
    ],
)
def test_ranks_on_one_machine_share_its_cpus(machine, variables, affinity, expected):
    machine(affinity=affinity, **variables)
    assert cpus.usable_cpus() == expected


@pytest.mark.parametrize(("node", "gpus"), [(0, 4), (2, 0)])
def test_lightning_on_several_machines_shares_each_among_its_own_ranks(
    machine, monkeypatch, node, gpus
):
    machine(WORLD_SIZE=12, LOCAL_RANK=1, NODE_RANK=node)
    group = types.SimpleNamespace(get_rank=lambda: 4 * node + 1, get_world_size=lambda: 12)
    monkeypatch.setattr(cpus, "process_group", lambda: group)
    monkeypatch.setitem(sys.modules, "torch.cuda", types.SimpleNamespace(device_count=lambda: gpus))
    assert cpus.usable_cpus() == 16
