"""Whether the loader is the bottleneck."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Stats:
    """This rank's figures for the epoch that is running, or that ran last."""

    records: int = 0
    batches: int = 0
    seconds: float = 0.0
    seconds_waiting: float = 0.0
    """How long the loop stood still because no batch was ready."""

    @property
    def records_per_second(self) -> float:
        return self.records / self.seconds if self.seconds else 0.0

    @property
    def waiting(self) -> float:
        """The share of the time spent waiting. Near 0, a faster loader would change nothing."""
        return self.seconds_waiting / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        return (
            f"{self.records:,} records in {self.seconds:.2f} s: {self.records_per_second:,.0f} "
            f"records/s, {self.waiting:.0%} of the time waiting for the loader"
        )
