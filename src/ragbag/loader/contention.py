"""Reading with one thread while several would only take turns at the GIL.

Passing the GIL and new objects between cores makes Python code two or three times as slow, and no
setting tells how much of a read is Python. So when several threads are all busy and together use
about one CPU, one thread is tried alone. Whichever way gives more batches a second is kept.
"""

from __future__ import annotations

import dataclasses

SAMPLE_SECONDS, SAMPLE_TASKS = 0.005, 4
SEVERAL_AT_ONCE = 1.5
"""The mean number of running tasks when the consumer keeps several threads busy."""

MOSTLY_BUSY = 0.5
"""If a lone reader is less busy, the consumer has work that reading should overlap with."""

ABOUT_ONE_CPU = 0.7, 1.5
"""With less the threads wait for something else, such as a disk, and with more they do overlap."""

SAMPLES_BEFORE_FIRST_TRIAL = 2
FIRST_HOLD, HOLD_GROWTH, LONGEST_HOLD = 12, 4, 192
"""The samples until the slower way is tried again. They grow while the same way wins."""


@dataclasses.dataclass
class _Sample:
    """Some tasks in a row, all read in the same way."""

    began: float
    tasks: int = 0
    steps: int = 0
    task_seconds: float = 0.0
    cpu_seconds: float = 0.0


class Contention:
    """Says from finished tasks whether to read alone. It lasts for all of a loader's epochs."""

    def __init__(self) -> None:
        self.reads_alone = False
        self._sample: _Sample | None = None
        self._rate_to_beat: float | None = None
        """Set during a trial: the steps a second of the way that was in use."""
        self._hold, self._samples_left = FIRST_HOLD, SAMPLES_BEFORE_FIRST_TRIAL

    def drop_sample(self) -> None:
        """What came so far is not like what follows, as at the start of a loop."""
        self._sample = None

    def note(self, steps: int, began: float, seconds: float, cpu_seconds: float) -> None:
        """Take into account the next task that was read in the present way."""
        sample = self._sample = self._sample or _Sample(began)
        sample.tasks += 1
        sample.steps += steps
        sample.task_seconds += seconds
        sample.cpu_seconds += cpu_seconds
        elapsed = began + seconds - sample.began
        if sample.tasks >= SAMPLE_TASKS and elapsed >= SAMPLE_SECONDS:
            self.drop_sample()
            self._judge(sample, elapsed)

    def _judge(self, sample: _Sample, elapsed: float) -> None:
        rate = sample.steps / elapsed
        at_once, cpus = sample.task_seconds / elapsed, sample.cpu_seconds / elapsed
        if self.reads_alone and at_once < MOSTLY_BUSY:
            self.reads_alone, self._rate_to_beat, self._samples_left = False, None, self._hold
        elif self._rate_to_beat is not None:
            self._end_trial(has_won=rate > self._rate_to_beat)
        else:
            self._samples_left -= 1
            contends = at_once > SEVERAL_AT_ONCE and ABOUT_ONE_CPU[0] < cpus < ABOUT_ONE_CPU[1]
            if self._samples_left <= 0 and (self.reads_alone or contends):
                self.reads_alone, self._rate_to_beat = not self.reads_alone, rate

    def _end_trial(self, *, has_won: bool) -> None:
        if not has_won:
            self.reads_alone = not self.reads_alone
        self._hold = FIRST_HOLD if has_won else min(HOLD_GROWTH * self._hold, LONGEST_HOLD)
        self._samples_left, self._rate_to_beat = self._hold, None
