"""Keeping a Lightning Trainer's own count of an epoch's steps true after a resume.

A Trainer ends an epoch when that count reaches `len(loader)`. A count made with other batches or
ranks would bring it there early, and the rest of the epoch would be lost in silence.
"""

from __future__ import annotations

import inspect
import traceback
from typing import Any

_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_COUNTERS = ("ready", "started", "processed", "completed")


def restoring_loop() -> Any:
    """The fit loop that is loading a state. It offers a loader no hook, so look among callers."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") in _FIT_LOOPS:
            is_restoring = frame.f_code.co_name == "_load_combined_loader_states"
            return frame.f_locals["self"] if is_restoring else None
    return None


def correct_count(loop: Any, whole: int, left: int | None) -> None:
    """An epoch now has `whole` steps. `left` is given if it began with other batches or ranks."""
    progress, limit = loop.epoch_loop.batch_progress, max(loop._combined_loader.limits)
    if progress.is_last_batch:
        steps = limit
    elif left is not None and limit == whole:  # under limit_train_batches, its count is the point
        steps = whole - left
    else:
        return
    # The counters may differ by one, which tells Lightning where in a step it was saved.
    counts = progress.current
    change = steps - counts.processed
    for name in _COUNTERS:
        setattr(counts, name, getattr(counts, name) + change)
