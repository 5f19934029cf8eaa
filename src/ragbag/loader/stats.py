"""Whether the loader is the bottleneck."""

from __future__ import annotations

import dataclasses

NOTICEABLE_WAITING = 0.1
BUSY_MAP = 0.5
"""A map that runs for this share of the time is the main cause of any waiting."""


@dataclasses.dataclass(frozen=True)
class Stats:
    """This rank's figures for the epoch that is running, or that ran last."""

    records: int = 0
    batches: int = 0
    seconds: float = 0.0
    seconds_waiting: float = 0.0
    """How long the loop stood still because no batch was ready."""
    seconds_in_maps: float = 0.0
    """How long maps ran that take turns, as they do by default."""
    seconds_in_threaded_maps: float = 0.0
    """How long each thread spent, on average, in maps with `threads=True`."""
    workers: int = 0
    """The processes that ran the maps. All their time in maps counts as `seconds_in_maps`."""

    @property
    def records_per_second(self) -> float:
        return self.records / self.seconds if self.seconds else 0.0

    @property
    def waiting(self) -> float:
        """The share of the time spent waiting. Near 0, a faster loader would change nothing."""
        return self.seconds_waiting / self.seconds if self.seconds else 0.0

    @property
    def advice(self) -> str:
        """What to pass if a map is the bottleneck. Otherwise it is empty."""
        if self.waiting < NOTICEABLE_WAITING:
            return ""
        if self.workers:
            is_busy = self.seconds_in_maps >= BUSY_MAP * self.seconds * self.workers
            return "A map is the bottleneck. Use more workers, if CPUs are free." if is_busy else ""
        if self.seconds_in_maps >= BUSY_MAP * self.seconds:
            return (
                "A map is the bottleneck, as maps run one at a time. Pass workers= to the Loader "
                "to run it in processes, or threads=True to ds.map() if it is safe in threads."
            )
        if self.seconds_in_threaded_maps >= BUSY_MAP * self.seconds:
            return (
                "A map is the bottleneck, though it runs in threads. If its time goes on Python "
                "code, pass workers= to the Loader to run it in processes."
            )
        return ""

    def __str__(self) -> str:
        figures = (
            f"{self.records:,} records in {self.seconds:.2f} s: {self.records_per_second:,.0f} "
            f"records/s, {self.waiting:.0%} of the time waiting for the loader"
        )
        return f"{figures}. {self.advice}" if self.advice else figures
