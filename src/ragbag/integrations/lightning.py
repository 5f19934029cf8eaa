"""Keeping Lightning's count of an epoch's steps true, and its resume exact.

A Trainer asks for `len(loader)` once, and ends every epoch after that many steps. It also skips a
loader's saved state if `estimated_stepping_batches` was asked for. It has no public way to correct
either, so a callback does so in its private loops. Every Trainer gets that callback through an
entry point, and it leaves alone those that read no `rb.Loader`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ragbag.errors import UsageError

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
COUNTERS = ("ready", "started", "processed", "completed")


def callback_for_lightning() -> Any:
    return _callback("lightning.pytorch")


def callback_for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    """Each of the two packages accepts only subclasses of its own Callback."""
    bases = _Hooks, importlib.import_module(package).Callback
    return type("RagbagEpochs", bases, {"__reduce__": lambda _: (_callback, (package,))})()


def warn_if_unregistered() -> None:
    for package in PACKAGES:
        if package in sys.modules and not _is_registered(package):
            warnings.warn(
                f"{package} cannot find ragbag's callback, so a Trainer may cut an epoch short or "
                "resume at the wrong place. Install ragbag with pip, which registers it.",
                stacklevel=3,
            )


@functools.cache
def _is_registered(package: str) -> bool:
    return bool(
        importlib.metadata.entry_points(group=f"{package}.callbacks_factory", name="ragbag")
    )


def _is_ours(loader: Any) -> bool:
    return hasattr(loader, "steps_left") and hasattr(loader, "_keep_position")


def _ours_in(loaders: Any) -> list[Any]:
    """The `rb.Loader`s in what a Trainer's attributes give: one loader, or a collection."""
    if isinstance(loaders, dict | list | tuple):
        each = loaders.values() if isinstance(loaders, dict) else loaders
        return [loader for inner in each for loader in _ours_in(inner)]
    return [loaders] if _is_ours(loaders) else []


@contextlib.contextmanager
def _private_parts(*, is_resuming: bool = False) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError) as error:
        problem = f"ragbag does not know the loops of this version of Lightning ({error!r})"
        if is_resuming:
            raise UsageError(
                f"{problem}, so it cannot resume exactly. Upgrade ragbag, or use an older one."
            ) from error
        warnings.warn(f"{problem}, so an epoch longer than the first is cut short.", stacklevel=3)


def _assign(holder: Any, **values: Any) -> None:
    """Set attributes, but fail on a name that has gone, where an assignment would do nothing."""
    for name, value in values.items():
        getattr(holder, name)
        setattr(holder, name, value)


class _Hooks:
    _is_training = False
    """Whether the Trainer is fitting on an `rb.Loader`."""
    _is_resuming = False
    _states_before_step: Sequence[Any] = ()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Go first, so that progress bars and checkpoints see the corrected counts."""
        trainer.callbacks = [self, *(each for each in trainer.callbacks if each is not self)]
        self._is_training, self._is_resuming = False, False

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        self._is_resuming = trainer.state.fn == "fit"
        saved = checkpoint.get("loops", {}).get("fit_loop", {})
        states = saved.get("state_dict", {}).get("combined_loader", ())
        if self._is_resuming and any(map(_is_our_state, states)):
            with _private_parts(is_resuming=True):
                _mend_counts(saved, has_max_steps=trainer.max_steps != -1)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._is_training = bool(_ours_in(trainer.train_dataloader))
        if self._is_training and self._is_resuming:
            with _private_parts(is_resuming=True):
                _resume(trainer)
        self._note_states(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._is_training = bool(_ours_in(trainer.train_dataloader))
        if self._is_training:
            with _private_parts():
                combined = trainer.fit_loop._combined_loader
                _set_training_steps(trainer, _steps_of(combined, trainer.limit_train_batches))
        self._note_states(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        """The module's own `on_train_epoch_start` runs after ours, and may choose another epoch."""
        if not self._is_training or index:
            return
        epochs = [each.epoch for each in _ours_in(trainer.train_dataloader)]
        if epochs != [state["epoch"] for state in self._states_before_step]:
            with _private_parts():
                loop = trainer.fit_loop
                limits = _steps_of(loop._combined_loader, trainer.limit_train_batches, 1)
                _set_training_steps(trainer, limits, 1)
                _assign(loop.epoch_loop.batch_progress, is_last_batch=loop._data_fetcher.done)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._note_states(trainer)

    def _note_states(self, trainer: Any) -> None:
        if self._is_training:
            loaders = _ours_in(trainer.train_dataloader)
            self._states_before_step = [each.state_dict() for each in loaders]

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        """A checkpoint from inside a step, as after an error, must not count that step's batch."""
        if not self._is_training or "loops" not in checkpoint:
            return
        with _private_parts():
            counts = trainer.fit_loop.epoch_loop.batch_progress.current
            if counts.ready > counts.processed:
                saved = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
                ours = [n for n, state in enumerate(saved) if _is_our_state(state)]
                for number, state in zip(ours, self._states_before_step, strict=False):
                    saved[number] = state

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        """Each validation reads another epoch, whose steps may differ from the first one's."""
        if trainer.sanity_checking or not _ours_in(trainer.val_dataloaders):
            return
        with _private_parts():
            loop = trainer._active_loop
            combined, fetcher = loop._combined_loader, loop._data_fetcher
            # The loop and its iterator share this list.
            combined.limits[:] = _steps_of(combined, trainer.limit_val_batches)
            if fetcher.length is not None:
                _assign(fetcher, length=len(combined))


def _is_our_state(state: Any) -> bool:
    return isinstance(state, dict) and "legs" in state and "checksum" in state


def _mend_counts(saved: dict[str, Any], *, has_max_steps: bool) -> None:
    """Make a checkpoint's counts say plainly whether it lies within an epoch or between two."""
    epochs, batches = saved["epoch_progress"], saved["epoch_loop.batch_progress"]
    steps = batches["current"]
    if steps["ready"] > steps["processed"]:  # it was saved inside a step, which is done again
        batches["is_last_batch"] = False
    was_closed = epochs["current"]["started"] == epochs["current"]["processed"]
    is_at_step_end = steps["completed"] < steps["processed"]
    if was_closed and steps["ready"] and not batches["is_last_batch"]:
        # A run that was stopped early, as by max_time, counted its epoch as finished.
        for counts in epochs["current"], epochs["total"]:
            counts["processed"] = counts["completed"] = counts["started"] - 1
    elif batches["is_last_batch"] and (is_at_step_end or (was_closed and has_max_steps)):
        # Lightning would begin the next epoch without its hook, or end it after one batch.
        for counts in epochs["current"], epochs["total"]:
            counts["processed"] = counts["completed"] = counts["started"]
        batches["total"]["completed"] = batches["total"]["processed"]
        batches.update(current=dict.fromkeys(COUNTERS, 0), is_last_batch=False)
        if not has_max_steps:  # the loggers' step, which it adds itself when it sees a restart
            saved["epoch_loop.state_dict"]["_batches_that_stepped"] += 1


def _resume(trainer: Any) -> None:
    """Lightning has restored its own counts, and has yet to choose each loader's epoch."""
    loop = trainer.fit_loop
    combined, progress = loop._combined_loader, loop.epoch_loop.batch_progress
    if loop._combined_loader_states_to_load:
        combined._load_state_dicts(loop._combined_loader_states_to_load)
        _assign(loop, _combined_loader_states_to_load=[])
    if not loop.restarted_mid_epoch:  # so `on_train_epoch_start` comes next
        return
    epoch, counts = loop.epoch_progress.current.processed, progress.current
    if loop._data_fetcher.length is None and not progress.is_last_batch:
        raise UsageError(
            "Lightning reads one batch ahead when a loader has no length, so this checkpoint from "
            "the middle of an epoch would skip a batch of the rb.Loader. Resume from the end of an "
            "epoch, or give the other loaders a length."
        )
    limits = _steps_of(combined, trainer.limit_train_batches, counts.processed)
    for number, loader in enumerate(combined.flattened):
        if _is_ours(loader):
            loader._keep_position()  # beside a longer loader, it may be in a later epoch
            # A loader alone that is within a later epoch was put there by the user's set_epoch.
            is_within_own = len(limits) == 1 and loader.state_dict()["legs"]
            if (loader.epoch > epoch and not is_within_own) or progress.is_last_batch:
                limits[number] = counts.processed
                if combined._mode == "max_size":
                    combined._iterator.iterators[number] = iter(())
    _set_training_steps(trainer, limits, counts.processed)


def _set_training_steps(trainer: Any, limits: list[float], done: int = 0) -> None:
    """Tell Lightning each loader's steps in this epoch, of which `done` have been taken."""
    loop = trainer.fit_loop
    combined = loop._combined_loader
    combined.limits[:] = limits
    if loop._data_fetcher.length is None:  # Lightning then reads until the loaders end
        return
    steps = max(done, min(limits) if combined._mode == "min_size" else max(limits))
    _assign(loop, max_batches=steps)
    _assign(loop._data_fetcher, length=steps, done=steps == done)
    interval = trainer.val_check_interval
    if isinstance(interval, float) and trainer.val_check_batch is not None:
        _assign(trainer, val_check_batch=max(1, int(steps * interval)))


def _steps_of(combined: Any, limit: float, done: int = 0) -> list[float]:
    """Each loader's steps in this epoch. `limit` is the Trainer's: a count, or a fraction."""
    limits = list(combined.limits)
    for number, loader in enumerate(combined.flattened):
        if _is_ours(loader):
            limits[number] = done + loader.steps_left()
            if isinstance(limit, int) or limit < 1:
                most = limit if isinstance(limit, int) else max(1, int(len(loader) * limit))
                limits[number] = min(limits[number], most)
    return limits
