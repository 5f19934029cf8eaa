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

VERSION = 2
"""Changes whenever a seed would give another order. An epoch ends under the version it began with.

Version 1 drew weights at even intervals, gave a mix the same records in every epoch, and took the
lengths under a random map from one draw.
"""

RECORDS, BUDGET, PACK = "records", "budget", "pack"
IDENTITY_KEYS = ("records", "dataset", "shuffle", "seed", "weights")
OPTIONAL_KEYS = ("lengths", "mix", "earlier")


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
    partitions: int = 1
    """Under shuffle="window", the parts of the order that separate machines read."""


class Stage(NamedTuple):
    """Steps taken with one batching. An epoch that resumes with another starts a new stage."""

    batching: Batching
    steps: int
    lengths: str = ""
    """A digest of the lengths by which a budget or packing grouped the records."""


@dataclasses.dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    stages: tuple[Stage, ...] = ()
    window: int = 0
    """The bytes in this epoch's shuffle windows, which another machine might choose otherwise."""
    version: int = VERSION

    def at_step(self, step: int) -> Cursor:
        """The same, with that many steps taken in the last stage."""
        *before, last = self.stages
        return dataclasses.replace(self, stages=(*before, last._replace(steps=step)))


class State(NamedTuple):
    """What `Loader.state_dict` holds."""

    identity: dict[str, Any]
    """What two runs must share for one to continue the other."""
    cursor: Cursor
    mix: tuple[int, ...] = ()
    """If the dataset is a mix, the records that each of its datasets gives in an epoch."""
    earlier: tuple[State, ...] = ()
    """The state at each change of the mix's weights so far."""

    def to_dict(self) -> dict[str, Any]:
        cursor = self.cursor
        stages = [[*stage.batching, stage.steps] for stage in cursor.stages]
        content = {"version": cursor.version, **self.identity, "epoch": cursor.epoch}
        content |= {"legs": stages, "window": cursor.window}
        optional: dict[str, list[Any]] = {
            "lengths": [stage.lengths for stage in cursor.stages],
            "mix": list(self.mix),
            "earlier": [state.to_dict() for state in self.earlier],
        }
        content |= {name: values for name, values in optional.items() if any(values)}
        return content | {"checksum": _checksum(content)}

    @classmethod
    def from_dict(cls, saved: Any) -> State:
        """Refuse one that is damaged."""
        try:
            return _parsed(saved)
        except (TypeError, ValueError, LookupError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            if not isinstance(saved, Mapping):
                problem = f"it is a {type(saved).__name__}, not a dict"
            raise UsageError(f"this is not what Loader.state_dict() gave: {problem}.") from None

    def check_identity(self, identity: dict[str, Any]) -> None:
        """Refuse a state that comes from a run with another order."""
        for name, value in identity.items():
            if self.identity[name] != value:
                raise UsageError(
                    f"the state was saved with {name}={self.identity[name]!r}, but this loader has "
                    f"{name}={value!r}, so its order is another. Use the same data and settings, "
                    f"or start an epoch afresh with loader.set_epoch({self.cursor.epoch})."
                )


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _parsed(saved: Any) -> State:
    content = {name: saved[name] for name in ("version", *IDENTITY_KEYS, "epoch", "legs", "window")}
    content |= {name: saved[name] for name in OPTIONAL_KEYS if name in saved}
    if saved["checksum"] != _checksum(content) or content["version"] not in (1, VERSION):
        raise ValueError("it was changed, or a later version of ragbag wrote it")
    epoch, window = (whole_number(name, content[name], 0) for name in ("epoch", "window"))
    digests = content.get("lengths") or [""] * len(content["legs"])
    stages = tuple(_stage(*pair) for pair in zip(content["legs"], digests, strict=True))
    has_begun = any(stage.steps for stage in stages)
    return State(
        {name: content[name] for name in IDENTITY_KEYS},
        Cursor(epoch, stages, window, content["version"]) if has_begun else Cursor(epoch),
        tuple(whole_number("mix", count, 0) for count in content.get("mix", ())),
        tuple(map(_parsed, content.get("earlier", ()))),
    )


def _stage(entry: list[Any], digest: Any) -> Stage:
    batching = Batching(*entry[:-1])
    for name, lowest, highest in (
        ("size", 1, MAX_SIZE),
        ("tokens", int(batching.kind != RECORDS), MAX_SIZE),
        ("multiple", 1, LARGEST_NUMBER),
        ("padded_to", 0, LARGEST_NUMBER),
        ("ranks", 1, MAX_RANKS),
        ("partitions", 1, MAX_RANKS),
    ):
        whole_number(name, getattr(batching, name), lowest, highest)
    is_known = batching.kind in (RECORDS, BUDGET, PACK) and isinstance(batching.field, str)
    if not is_known or type(batching.drop_last) is not bool or batching.ranks % batching.partitions:
        raise ValueError(f"no loader makes batches as {batching}")
    return Stage(batching, whole_number("steps", entry[-1], 0), str(digest))
