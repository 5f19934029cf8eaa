"""How far a run has got, and that as a checkpoint holds it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ragbag.arguments import LARGEST_NUMBER, whole_number
from ragbag.errors import UsageError
from ragbag.loader.ranks import MAX_RANKS
from ragbag.loader.sizes import MAX_SIZE

VERSION = 1
"""Changes whenever a seed would give another order."""

RECORDS, BUDGET, PACK = "records", "budget", "pack"


class Batching(NamedTuple):
    """All that decides how an order is cut into the batches of each rank."""

    kind: str
    size: int
    """Records in a batch, or rows in a packed one; 1 under a budget."""
    drop_last: bool
    field: str = ""
    tokens: int = 0
    """The budget, or the length of a row."""
    multiple: int = 1
    padded_to: int = 0
    """What padding makes of a record's length, under a budget."""
    ranks: int = 1
    lanes: int = 1


class Leg(NamedTuple):
    """Steps taken with one batching. A run that resumes with another starts a new leg."""

    batching: Batching
    steps: int


@dataclasses.dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    legs: tuple[Leg, ...] = ()
    window: int = 0
    """The bytes in this epoch's shuffle windows, which another machine might choose otherwise."""

    def to_state(self, identity: dict[str, Any]) -> dict[str, Any]:
        legs = [[*leg.batching, leg.steps] for leg in self.legs]
        state = {"version": VERSION, **identity, "epoch": self.epoch}
        state |= {"legs": legs, "window": self.window}
        return state | {"checksum": _checksum(state)}

    @classmethod
    def from_state(cls, state: Any, identity: dict[str, Any]) -> Cursor:
        """Refuse a state that is damaged, or that comes from a run with another order."""
        try:
            content = {name: state[name] for name in cls().to_state(identity)}
            if content.pop("checksum") != _checksum(content) or content["version"] != VERSION:
                raise ValueError("it was changed, or another version of ragbag wrote it")
            epoch, window = (whole_number(name, content[name], 0) for name in ("epoch", "window"))
            cursor = cls(epoch, tuple(_leg(*entry) for entry in content["legs"]), window)
        except (TypeError, ValueError, LookupError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            if not isinstance(state, Mapping):
                problem = f"it is a {type(state).__name__}, not a dict"
            raise UsageError(f"this is not what Loader.state_dict() gave: {problem}.") from None
        for name, value in identity.items():
            if content[name] != value:
                raise UsageError(
                    f"the state was saved with {name}={content[name]!r}, but this loader has "
                    f"{name}={value!r}, so its order is another. Use the same data and settings, "
                    f"or start an epoch afresh with loader.set_epoch({epoch})."
                )
        return cursor


def _checksum(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()[:16]


def _leg(*entry: Any) -> Leg:
    batching = Batching(*entry[:-1])
    for name, lowest, highest in (
        ("size", 1, MAX_SIZE),
        ("tokens", int(batching.kind != RECORDS), MAX_SIZE),
        ("multiple", 1, LARGEST_NUMBER),
        ("padded_to", 0, LARGEST_NUMBER),
        ("ranks", 1, MAX_RANKS),
        ("lanes", 1, MAX_RANKS),
    ):
        whole_number(name, getattr(batching, name), lowest, highest)
    is_known = batching.kind in (RECORDS, BUDGET, PACK) and isinstance(batching.field, str)
    if not is_known or batching.ranks % batching.lanes:
        raise ValueError(f"no loader makes batches as {batching}")
    return Leg(batching, whole_number("steps", entry[-1], 0))
