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
from typing import Any, NamedTuple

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

_loaders_seen: collections.Counter[str] = collections.Counter()
_prefixes: dict[int, str] = {}


def _numbered(kind: str) -> str:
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


class Loop(NamedTuple):
    """Where in the program a loop over a loader begins, which is how the ranks pair their loops.

    The loaders' own settings cannot pair them, as those are what may differ. Nor can their order,
    as one rank may peek at an extra loader. But all ranks run the same lines of the same program.
    """

    place: str
    """A key for the lines that led here."""
    loader: str
    """That, and how many different loaders have had a loop there."""
    number: int
    """How many loops this loader has had there."""


class Agreement:
    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self._latest_loops: dict[str, Loop] = {}
        self._compared: list[str] = []
        self._agreed = self._unpaired_name = ""
        self._jumps = 0

    def new_loop(self, ranks: Ranks) -> Loop | None:
        """Call this from the thread and the line that make the loop."""
        if ranks.count == 1:
            return None
        # A progress bar, which one rank alone may have, shows here as a generator.
        lines = [
            (frame.f_code.co_name, line)
            for frame, line in traceback.walk_stack(inspect.currentframe())
            if not frame.f_code.co_flags & inspect.CO_GENERATOR
        ]
        place = str(key_of(lines))
        before = self._latest_loops.get(place) or Loop(place, _numbered(place), 0)
        self._latest_loops[place] = before._replace(number=before.number + 1)
        return self._latest_loops[place]

    def on_jumping(self) -> None:
        """The program has set the position, so an epoch may now run a second time."""
        self._jumps += 1

    def on_starting(
        self, ranks: Ranks, scheduler: Scheduler, start: Cursor, loop: Loop | None
    ) -> None:
        """Compare all that decides the order with the same loop on the other ranks."""
        if not loop or not (notes := _notes_for(ranks)):
            return
        if name := self._agreed_name(notes):
            _compare(notes, f"{name}/{loop.place}/{loop.number}", _settings(scheduler, start))
        elif loop.number == 1:
            self._compared.append(loop.loader)
            _compare(notes, loop.loader, _settings(scheduler, start))
            if notes.add(f"{loop.loader}/count", 1) == ranks.count:
                notes.add(f"{loop.loader}/agreed", 1)
            elif len(self._compared) == 1:
                _wait_for_others(notes, loop.loader)

    def _agreed_name(self, notes: Notes) -> str:
        """What every rank calls this loader, once all have agreed on one of its loops."""
        agreed = (name for name in self._compared if notes.has(f"{name}/agreed"))
        self._agreed = self._agreed or next(agreed, "")
        return self._agreed

    def on_leaving(self, ranks: Ranks, scheduler: Scheduler, run: Run) -> None:
        """A loop has ended, or is left for the next epoch with no `set_epoch`.

        This also catches ranks whose loops are at different lines, and so were never paired.
        """
        may_drift = scheduler.shuffle and ranks.is_from_torch and not run.is_compared
        if not (notes := _notes_for(ranks) if may_drift else None):
            return
        run.is_compared = True
        # Every loader takes a number, or ranks that saw the agreement late would count otherwise.
        if not self._unpaired_name:
            self._unpaired_name = _numbered(str(key_of(scheduler.identity, self._batching)))
        name = self._agreed_name(notes) or self._unpaired_name
        loop = key_of(self._jumps, run.start.epoch, run.start.stages)
        theirs = notes.first_value(f"{name}/{loop}", [run.delivered, run.start.window])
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
        "batching": _described(last.batching),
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


def _described(batching: Batching) -> str:
    usual = Batching._field_defaults | {"ranks": batching.ranks, "drop_last": False}
    parts = batching._asdict().items()
    return ", ".join(f"{name}={value!r}" for name, value in parts if value != usual.get(name))


def _compare(notes: Notes, loop: str, ours: dict[str, Any]) -> None:
    theirs = notes.first_value(loop, ours)
    for name, remedy in REMEDIES.items():
        if name in ours and name in theirs and ours[name] != theirs[name]:
            problem = (
                f"the ranks differ in their {name} ({theirs[name]} on one; {ours[name]} on "
                f"another), so they would repeat or miss records. {remedy}"
            )
            raise UsageError(notes.first_value(f"{loop}/problem", problem))


def _wait_for_others(notes: Notes, loop: str) -> None:
    """So that the rank which came first gets the error too, before it trains on anything."""
    deadline, pause = time.monotonic() + WAIT_SECONDS, FIRST_PAUSE_SECONDS
    while not notes.has(f"{loop}/agreed") and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause *= 1.5
        if notes.has(f"{loop}/problem"):
            raise UsageError(notes.first_value(f"{loop}/problem", None))
