"""The limits that Linux's control groups set, as containers, Slurm and systemd use them.

A group's limit also binds every group below it, so the lowest on the way to the root counts.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNTS = Path("/sys/fs/cgroup")
UNLIMITED = ("max", "-1")


def cpu_limit() -> float | None:
    """How many CPUs' worth of time this process's group may use. None if there is no limit."""
    limits = []
    for group in _groups("cpu"):
        # Version 2 has the quota and its period in one file, and version 1 in two.
        words = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if words and words[0] not in UNLIMITED:
            limits.append(int(words[0]) / int(words[1]))
    return min(limits, default=None)


def memory_limit() -> int | None:
    """The bytes that this process's group may use. None if there is no limit."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    words = [word for group in _groups("memory") for word in _words(group, *names)]
    return min((int(word) for word in words if word not in UNLIMITED), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, as far as they can be seen."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root = MOUNTS / controller if controllers else MOUNTS  # version 2 names no controllers
        parts = Path(path).parts[1:]
        # A container may have only the end of the path, with its own group mounted as the root.
        while parts and not os.path.isdir(root.joinpath(*parts)):  # noqa: PTH112 (it never raises)
            parts = parts[1:]
        for depth in range(len(parts) + 1):
            yield root.joinpath(*parts[:depth])


def _words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(group / name).split()]


def _text(path: Path) -> str:
    """Nothing for a file that is absent or forbidden: such a limit cannot be known."""
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
