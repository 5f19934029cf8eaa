"""`Loader`: its arguments, its epochs and its state."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ragbag.arguments import whole_number
from ragbag.batch.columns import Batch
from ragbag.batch.pad import Pad, PadArgument, rule_for
from ragbag.cpus import usable_cpus
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError
from ragbag.loader import lightning
from ragbag.loader.agreement import Agreement
from ragbag.loader.cursor import BUDGET, PACK, RECORDS, Batching, Cursor, Leg
from ragbag.loader.delivery import delivery_for
from ragbag.loader.planner import Planner
from ragbag.loader.ranks import Ranks, find_ranks, given_ranks
from ragbag.loader.reader import Reader
from ragbag.loader.run import Outer, Run
from ragbag.loader.sizes import MAX_SIZE, Budget, Pack
from ragbag.loader.stats import Stats

MAX_DEFAULT_THREADS = 16
PEEKS_BEFORE_WARNING = 5


class Loader:
    """Batches of a dataset, read ahead by threads. Each `for` over it is the next epoch.

    Args:
        dataset: from `rb.open`, or a view of one.
        batch_size: records for each rank at each step, or an `rb.Budget` or `rb.Pack`.
        shuffle: True for all records at once, or "window" for data beyond memory or the cache.
        seed: with the epoch, decides the order and every random map. The same on all ranks.
        drop_last: leave out the last step of an epoch if it is not full.
        pad: True, an `rb.Pad` or one for each field, to get dense arrays with their lengths.
        to, device: the library and the device of the arrays.
        rank, world_size: by default, those of `torch.distributed`.
        weights: one for each record; an epoch then draws `len(dataset)` records in proportion.
        threads: by default, one for each CPU that this rank may use.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | Budget | Pack,
        *,
        shuffle: bool | Literal["window"] = False,
        seed: int = 0,
        drop_last: bool = False,
        pad: PadArgument = False,
        to: Literal["numpy", "torch", "jax"] = "numpy",
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Any = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(
                f"a Loader reads a ragbag dataset, not a {type(dataset).__name__}. Get one from "
                "rb.open(path), after rb.write(path, records) if the data is not in a file yet."
            )
        if shuffle not in (False, True, "window"):
            raise UsageError(f'shuffle must be False, True or "window", not {shuffle!r}.')
        order = "window" if shuffle == "window" else bool(shuffle)
        if weights is not None and order is not True:
            raise UsageError("weights= draws from all records at random, so it needs shuffle=True.")
        if not isinstance(pad, bool | Pad | Mapping):
            raise UsageError(f"pad must be a bool, an rb.Pad or a dict of them, not {pad!r}.")
        if not isinstance(batch_size, Budget | Pack):
            batch_size = whole_number("batch_size", batch_size, 1, MAX_SIZE)
        delivery_for(to, device)  # to refuse a wrong one now

        self._planner = Planner(dataset.source, order, whole_number("seed", seed, 0), weights)
        self._batch_size, self._to, self._device = batch_size, to, device
        self._pad = dict(pad) if isinstance(pad, Mapping) else pad
        self._batching = _batching_for(batch_size, pad, drop_last=bool(drop_last))
        self._given_ranks = given_ranks(rank, world_size)
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._agreement = Agreement(self._planner, self._batching)

        self._cursor = Cursor()
        """Where the latest run began or, if there is none, where the next will."""
        self._run: Run | None = None
        self._outer: Outer | None = None
        self._stats = Stats()
        self._peeks = 0

    @property
    def dataset(self) -> Dataset:
        return Dataset(self._planner.source)

    @property
    def batch_size(self) -> int | Budget | Pack:
        return self._batch_size

    batch_sampler = None  # Lightning looks for one wherever it finds a sampler

    @property
    def sampler(self) -> Loader:
        """Itself. Lightning, and loops written for torch, call `loader.sampler.set_epoch(n)`."""
        return self

    @property
    def epoch(self) -> int:
        """The epoch that is running or, between loops, that the next `for` will run."""
        if (run := self._run_in_use()) is None or run.is_running:
            return (self._cursor if run is None else run.start).epoch
        return self._next_start(find_ranks(self._given_ranks)).epoch

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        start = self._with_leg(Cursor(self.epoch), find_ranks(self._given_ranks))
        return self._planner.plan(start)[0].steps

    def __iter__(self) -> Iterator[Batch]:
        return self._epoch(find_ranks(self._given_ranks))

    def _epoch(self, ranks: Ranks) -> Iterator[Batch]:
        """A generator, so nothing here happens until the first batch is asked for."""
        cursor = self._next_start(ranks)
        self._count_peek(is_repeat=self._run is not None and cursor is self._cursor)
        before = self._run_in_use()
        outer = Outer(before, before.delivered) if before and before.is_running else None
        if before and not outer and cursor.epoch != before.start.epoch:
            self._agreement.on_leaving(ranks, before)
        start, planner = self._with_leg(cursor, ranks), self._planner
        self._agreement.on_starting(ranks, start)
        reader = Reader(
            planner.source,
            *planner.plan(start),
            ranks.rank,
            planner.seed,
            start.epoch,
            self._batch_size,
            self._pad,
            delivery_for(self._to, self._device),
            planner.heaviest_record(),
        )
        self._cursor, self._run, self._outer = cursor, (run := Run(start, reader)), outer
        yield from run.batches(self._threads or min(usable_cpus(), MAX_DEFAULT_THREADS))
        if outer and outer.run.start.epoch != start.epoch:  # only now is this more than a peek
            self._agreement.on_leaving(ranks, outer.run)
        self._agreement.on_finishing(ranks, run)

    def _run_in_use(self) -> Run | None:
        """The latest run, unless it was begun inside a loop that has taken over again."""
        outer, run = self._outer, self._run
        return outer.run if outer and run and outer.is_back_after(run) else run

    def _next_start(self, ranks: Ranks) -> Cursor:
        run, outer, following = self._run, self._outer, Cursor(self._cursor.epoch + 1)
        if run is None:
            return self._cursor
        if not run.is_peek:
            return following
        if outer and outer.has_gone_on:  # a peek from inside a loop spends nothing itself
            return following if outer.run.start.epoch == run.start.epoch else self._cursor
        # One rank alone may peek at a batch, so among several ranks that cannot spend an epoch.
        return self._cursor if ranks.count > 1 or run.has_failed else following

    def _count_peek(self, *, is_repeat: bool) -> None:
        self._peeks = self._peeks + 1 if is_repeat else 0
        if self._peeks == PEEKS_BEFORE_WARNING:
            warnings.warn(
                "with several ranks or inside a loop, next(iter(loader)) gives the same batch each "
                "time. To move on, keep the iterator, or call loader.set_epoch().",
                stacklevel=3,
            )

    def _with_leg(self, cursor: Cursor, ranks: Ranks) -> Cursor:
        """The cursor, ending in a leg that has this loader's batching and ranks."""
        lanes = ranks.count // (ranks.per_machine or 1) if self._planner.shuffle == "window" else 1
        batching = self._batching._replace(ranks=ranks.count, lanes=lanes)
        if cursor.legs and cursor.legs[-1].batching == batching:
            return cursor
        legs = [leg for leg in cursor.legs if leg.steps]
        window = cursor.window if legs else self._planner.window_for(batching, ranks)
        return Cursor(cursor.epoch, (*legs, Leg(batching, 0)), window)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. If a state was just restored within it, its position is kept."""
        epoch = whole_number("epoch", epoch, 0)
        is_unspent = (run := self._run_in_use()) is None or run.is_peek
        is_kept = is_unspent and epoch == self._cursor.epoch
        self._move_to(self._cursor if is_kept else Cursor(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches delivered so far, as plain JSON. All ranks' are alike."""
        return self._position().to_state(self._planner.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` continue from a state, with any ranks and any batch size."""
        self._move_to(Cursor.from_state(state, self._planner.identity))
        if (loop := lightning.restoring_loop()) is not None:
            start = self._with_leg(self._cursor, find_ranks(self._given_ranks))
            left = self._planner.plan(start)[0].steps - start.legs[-1].steps
            lightning.correct_count(loop, len(self), left if len(start.legs) > 1 else None)

    def stats(self) -> Stats:
        """The rate of the current or latest epoch, and the share of it spent waiting."""
        return run.stats() if (run := self._run_in_use()) else self._stats

    def _position(self) -> Cursor:
        if (run := self._run_in_use()) is None:
            return self._cursor
        cursor = run.cursor()
        latest = self._run or run
        if latest is run or latest.is_peek or cursor.epoch == run.start.epoch:
            return cursor
        return self._next_start(find_ranks(self._given_ranks))  # an inner loop has spent an epoch

    def _move_to(self, cursor: Cursor) -> None:
        self._stats = self.stats()
        self._agreement.on_jumping()
        self._cursor, self._run, self._outer, self._peeks = cursor, None, None, 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on after the batches delivered so far, as if by `load_state_dict`."""
        return self.__dict__ | {"_cursor": self._position(), "_run": None, "_outer": None}

    def __repr__(self) -> str:
        return f"<ragbag.Loader: batch_size={self._batch_size}, shuffle={self._planner.shuffle!r}>"


def _batching_for(size: int | Budget | Pack, pad: PadArgument, *, drop_last: bool) -> Batching:
    if isinstance(size, Pack):
        return Batching(PACK, size.rows, drop_last, size.fields[0], size.length)
    if not isinstance(size, Budget):
        return Batching(RECORDS, size, drop_last)
    rule = rule_for(size.field, pad)
    padded_to = int(rule.round_up(rule.length or 0))
    return Batching(BUDGET, 1, drop_last, size.field, size.tokens, int(rule.multiple), padded_to)
