"""Catching ranks that would follow different orders.

Ranks compare notes in torch.distributed's key-value store. A collective would hang as soon as one
rank used its loader alone.
"""

from __future__ import annotations

import collections
import inspect
import json
import time
import traceback
from typing import Any

from ragbag.cpus import process_group
from ragbag.errors import UsageError
from ragbag.integrations.torch_store import default_store
from ragbag.loader.cursor import Batching, Cursor
from ragbag.loader.order import key_of
from ragbag.loader.ranks import Ranks
from ragbag.loader.run import Run
from ragbag.loader.scheduler import Scheduler
from ragbag.source import is_counted

WAIT_SECONDS, FIRST_PAUSE_SECONDS = 2.0, 0.002
"""How long a loader's first loop waits for the other ranks. One that comes later still compares."""

REMEDIES = {
    "data": "Open the same data on all ranks, and split it with the same seed: the loader gives "
    "each rank its share. If each rank has data of its own, pass rank=0, world_size=1.",
    "shuffle": "Pass the same shuffle= on all ranks.",
    "seed": "Pass the same seed= on all ranks. Random maps draw differently on each in any case.",
    "weights": "Pass the same weights= on all ranks.",
    "batching": "Pass the same batch_size and drop_last on all ranks, and under a budget the same "
    "padding.",
    "epoch": "Call loader.set_epoch(epoch) on every rank, or load the same state on all.",
    "position": "Load the same state on all ranks.",
    "lengths": "Use the same maps on all ranks, and let random ones draw only from their rng.",
    "window": "Give all machines the same cache and memory limits.",
}

_loaders_seen: collections.Counter[int] = collections.Counter()
_prefixes: dict[int, str] = {}


def _numbered(kind: int) -> str:
    """A name that the next loader of this kind has on every rank."""
    _loaders_seen[kind] += 1
    return f"{kind}/{_loaders_seen[kind]}"


class Notes:
    """The store, under a prefix that no earlier attempt of a restarted job has used."""

    def __init__(self, store: Any, ranks: Ranks) -> None:
        if ranks.count not in _prefixes:
            attempt = store.add(f"ragbag/{ranks.count}/attempts/{ranks.rank}", 1)
            _prefixes[ranks.count] = f"ragbag/{ranks.count}/{attempt}"
        self._store, self._prefix = store, _prefixes[ranks.count]

    def first_value(self, key: str, value: Any) -> Any:
        """What the first rank to get here gave for the key."""
        return json.loads(self._store.compare_set(f"{self._prefix}/{key}", "", json.dumps(value)))

    def has(self, key: str) -> bool:
        return bool(self._store.check([f"{self._prefix}/{key}"]))

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(f"{self._prefix}/{key}", amount))


def _notes_for(ranks: Ranks) -> Notes | None:
    """None unless the ranks are those of torch.distributed, and several."""
    group = process_group() if ranks.count > 1 else None
    if group is None or (group.get_rank(), group.get_world_size()) != (ranks.rank, ranks.count):
        return None
    store = default_store(group)
    return None if store is None else Notes(store, ranks)


class Agreement:
    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self._places: set[int] = set()
        self._compared: list[str] = []
        self._name = ""
        self._jumps = 0

    def loop_name(self, ranks: Ranks) -> str | None:
        """A name for the loop that is being made, if this loader has had none at its place yet.

        The loaders' own settings cannot pair them across ranks, as those are what may differ. Nor
        can their order, as one rank may peek at an extra loader. But ranks run the same program,
        so their loops begin at the same lines of it.
        """
        if ranks.count == 1:
            return None
        frames = traceback.walk_stack(inspect.currentframe())
        # A progress bar, which one rank alone may have, shows here as a generator.
        lines = [
            (frame.f_code.co_name, line)
            for frame, line in frames
            if not frame.f_code.co_flags & inspect.CO_GENERATOR
        ]
        place = key_of(lines)
        if place in self._places:
            return None
        self._places.add(place)
        return _numbered(place)

    def on_jumping(self) -> None:
        """The program has set the position, so an epoch may now run a second time."""
        self._jumps += 1

    def on_starting(
        self, ranks: Ranks, scheduler: Scheduler, start: Cursor, loop: str | None
    ) -> None:
        """Compare all that decides the order, until one loop has been compared with every rank."""
        notes = _notes_for(ranks) if loop else None
        if not notes or not loop or any(notes.has(f"{name}/agreed") for name in self._compared):
            return
        self._compared.append(loop)
        ours = _settings(scheduler, start)
        theirs = notes.first_value(loop, ours)
        for name, remedy in REMEDIES.items():
            if name in ours and name in theirs and ours[name] != theirs[name]:
                problem = (
                    f"the ranks differ in their {name} ({theirs[name]} on one, {ours[name]} on "
                    f"another), so they would repeat or miss records. {remedy}"
                )
                raise UsageError(notes.first_value(f"{loop}/problem", problem))
        if notes.add(f"{loop}/count", 1) == ranks.count:
            notes.add(f"{loop}/agreed", 1)
        elif len(self._compared) == 1:
            _wait_for_others(notes, loop)

    def on_leaving(self, ranks: Ranks, scheduler: Scheduler, run: Run) -> None:
        """A loop has ended, or is left for the next epoch with no `set_epoch`."""
        may_drift = scheduler.shuffle and ranks.is_from_torch and not run.is_compared
        if not (notes := _notes_for(ranks) if may_drift else None):
            return
        run.is_compared = True
        self._name = self._name or _numbered(key_of(scheduler.identity, self._batching))
        loop = key_of(self._jumps, run.start.epoch, run.start.stages)
        theirs = notes.first_value(f"{self._name}/{loop}", [run.delivered, run.start.window])
        if theirs[1] != run.start.window:
            raise UsageError(f"the ranks used windows of different sizes. {REMEDIES['window']}")
        if theirs[0] != run.delivered:
            raise UsageError(
                f"this rank took {run.delivered} batches of epoch {run.start.epoch} and another "
                f"took {theirs[0]}, so they are on different epochs and would repeat or miss "
                "records. Call loader.set_epoch(epoch) on every rank before each loop."
            )


def _settings(scheduler: Scheduler, start: Cursor) -> dict[str, Any]:
    """What the ranks must share, by the names of REMEDIES."""
    last, shuffle = start.stages[-1], scheduler.shuffle
    has_moved = shuffle or scheduler.source_for(start) is not scheduler.source
    settings = {
        "shuffle": shuffle,
        "seed": scheduler.seed if shuffle else None,
        "batching": str(last.batching),
        "epoch": start.epoch if has_moved else 0,
        "position": f"step {sum(stage.steps for stage in start.stages)}",
        "lengths": last.lengths,
        "window": start.window,
    }
    if is_counted(scheduler.source):  # a stored order must not wait for its files to be indexed
        state = scheduler.state_at(start)
        settings["data"] = "{records} records, known as {dataset}".format(**state.identity)
        settings["weights"] = state.identity["weights"]
        if state.earlier:
            settings["position"] = f"{settings['position']} after {key_of(state.earlier):x}"
    return settings


def _wait_for_others(notes: Notes, loop: str) -> None:
    """So that the rank which came first gets the error too, before it trains on anything."""
    deadline, pause = time.monotonic() + WAIT_SECONDS, FIRST_PAUSE_SECONDS
    while not notes.has(f"{loop}/agreed") and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause *= 1.5
        if notes.has(f"{loop}/problem"):
            raise UsageError(notes.first_value(f"{loop}/problem", None))
