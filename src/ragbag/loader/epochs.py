"""Which epoch a loader's next loop runs, and which position its state reports."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable

from ragbag.loader.cursor import Cursor
from ragbag.loader.run import Run

PEEKS_BEFORE_WARNING = 5


class Latest(enum.Enum):
    """What the latest loop was. A peek took one batch at most, as `next(iter(loader))` does."""

    NONE = "none since the loader was made, restored or given an epoch"
    FAILED = "it ended before its first batch"
    PEEK = "a peek, in a job of one rank"
    RANK_PEEK = "a peek, on one of several ranks"
    INNER_PEEK = "a peek at a later epoch, from inside a loop that has gone on since"
    LOOP = "it went further than a peek, or the loop around it did in the same epoch"


SPENDS_ITS_EPOCH = {
    Latest.NONE: False,
    Latest.FAILED: False,
    Latest.PEEK: True,
    Latest.RANK_PEEK: False,  # the other ranks may not have peeked, and all must stay together
    Latest.INNER_PEEK: False,  # logging a sample batch must not change the run
    Latest.LOOP: True,
}
"""If so the next loop starts the next epoch. If not it starts where the latest one did."""


class Epochs:
    def __init__(self, start: Cursor) -> None:
        self._start = start
        """Where the latest loop began or, if there is none, where the next will."""
        self._latest: Run | None = None
        self._outer: Run | None = None
        """The loop that was still open when the latest began."""
        self._outer_delivered = 0
        self._repeats = 0

    def _kind_of_latest(self, count_ranks: Callable[[], int]) -> Latest:
        latest, outer = self._latest, self._outer
        if latest is None:
            return Latest.NONE
        if not latest.is_peek:
            return Latest.LOOP
        if outer and self._has_outer_gone_on():
            return Latest.LOOP if outer.start.epoch == latest.start.epoch else Latest.INNER_PEEK
        if latest.has_failed:
            return Latest.FAILED
        return Latest.PEEK if count_ranks() == 1 else Latest.RANK_PEEK

    def _has_outer_gone_on(self) -> bool:
        outer = self._outer
        return outer is not None and (outer.delivered > self._outer_delivered or outer.is_complete)

    def next_start(self, count_ranks: Callable[[], int]) -> Cursor:
        is_spent = SPENDS_ITS_EPOCH[self._kind_of_latest(count_ranks)]
        return Cursor(self._start.epoch + 1) if is_spent else self._start

    @property
    def current(self) -> Run | None:
        """The latest loop, unless the one around it has taken over again."""
        latest, outer = self._latest, self._outer
        if latest is None or outer is None:
            return latest
        is_back_from_peek = latest.is_peek and not latest.is_running and outer.is_running
        return outer if is_back_from_peek or self._has_outer_gone_on() else latest

    def position(self) -> Cursor:
        """The place after the batches that the current loop has delivered."""
        current, latest = self.current, self._latest
        if current is None or latest is None:
            return self._start
        cursor = current.cursor()
        if cursor.epoch > current.start.epoch and not latest.is_peek:
            return Cursor(latest.start.epoch + 1)  # a loop inside this one may have spent epochs
        return cursor

    def start_of(self, epoch: int) -> Cursor:
        """Where `set_epoch` leads. A restored position stays until more than a peek is taken."""
        is_unspent = self.current is None or self.current.is_peek
        return self._start if is_unspent and epoch == self._start.epoch else Cursor(epoch)

    def begin(self, start: Cursor, run: Run) -> None:
        """Note a new loop, which starts at what `next_start` gave."""
        is_repeat = self._latest is not None and start is self._start
        self._repeats = self._repeats + 1 if is_repeat else 0
        if self._repeats == PEEKS_BEFORE_WARNING:
            warnings.warn(
                "with several ranks or inside a loop, next(iter(loader)) gives the same batch each "
                "time. To move on, keep the iterator, or call loader.set_epoch().",
                stacklevel=3,
            )
        before = self.current
        self._outer = before if before and before.is_running else None
        self._outer_delivered = before.delivered if before else 0
        self._start, self._latest = start, run
