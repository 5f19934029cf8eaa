"""Catching ranks that would follow different orders, without making any of them wait.

Ranks compare notes in torch.distributed's key-value store. A collective would hang as soon as one
rank used its loader alone.
"""

from __future__ import annotations

import collections

from ragbag.errors import UsageError
from ragbag.loader.cursor import Batching, Cursor
from ragbag.loader.order import key_of
from ragbag.loader.planner import Planner
from ragbag.loader.ranks import Ranks, process_group
from ragbag.loader.run import Run

_loaders_alike: collections.Counter[int] = collections.Counter()


class Agreement:
    def __init__(self, planner: Planner, batching: Batching) -> None:
        self._planner, self._batching = planner, batching
        self._name = ""
        self._jumps = 0

    def on_jumping(self) -> None:
        """The program has set the position, so an epoch may now run a second time."""
        self._jumps += 1

    def on_starting(self, ranks: Ranks, start: Cursor) -> None:
        if not self._applies(ranks) or not start.window:
            return
        theirs = self._first_word(f"window/{start.epoch}", start.window)
        if theirs != start.window:
            raise UsageError(
                f'shuffle="window" would use windows of {start.window:,} bytes here and of '
                f"{theirs:,} on another rank. Give all machines the same cache and memory limits."
            )

    def on_leaving(self, ranks: Ranks, run: Run) -> None:
        """The next epoch is about to start with no `set_epoch` to say which it is."""
        if self._applies(ranks) and not run.is_complete:
            self._compare_ends(run)

    def on_finishing(self, ranks: Ranks, run: Run) -> None:
        if self._applies(ranks):
            self._compare_ends(run)

    def _applies(self, ranks: Ranks) -> bool:
        return ranks.is_from_torch and ranks.count > 1 and bool(self._planner.shuffle)

    def _compare_ends(self, run: Run) -> None:
        if run.is_compared:  # an outer loop goes on after a whole epoch inside it
            return
        run.is_compared = True
        theirs = self._first_word(f"end/{run.start.epoch}/{run.start.legs}", run.delivered)
        if theirs != run.delivered:
            raise UsageError(
                f"this rank took {run.delivered} batches of epoch {run.start.epoch} and another "
                f"took {theirs}, so they are on different epochs and would repeat or miss records. "
                "Call loader.set_epoch(epoch) on every rank before each loop."
            )

    def _first_word(self, topic: str, value: int) -> int:
        """What the first rank to speak on a topic said."""
        if not self._name:
            kind = key_of(self._planner.identity, self._batching)
            _loaders_alike[kind] += 1
            self._name = f"ragbag/{kind}/{_loaders_alike[kind]}"
        store = process_group().distributed_c10d._get_default_store()
        return int(store.compare_set(f"{self._name}/{key_of(self._jumps, topic)}", "", str(value)))
