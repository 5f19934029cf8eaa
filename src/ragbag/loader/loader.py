"""`Loader`: its arguments, its epochs and its state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ragbag.arguments import whole_number
from ragbag.batch.columns import Batch
from ragbag.batch.pad import Pad, PadArgument, rule_for
from ragbag.cpus import usable_cpus
from ragbag.dataset.dataset import Dataset
from ragbag.dataset.mapped import with_lists_as_arrays
from ragbag.errors import UsageError
from ragbag.integrations.lightning import warn_if_unregistered
from ragbag.loader.agreement import Agreement, Loop
from ragbag.loader.contention import Contention
from ragbag.loader.cursor import BUDGET, PACK, RECORDS, Batching, Cursor, State
from ragbag.loader.delivery import delivery_for
from ragbag.loader.epochs import Epochs
from ragbag.loader.ranks import Ranks, find_ranks, given_ranks
from ragbag.loader.reader import Reader
from ragbag.loader.restore import restore
from ragbag.loader.run import Run
from ragbag.loader.scheduler import Scheduler
from ragbag.loader.sizes import MAX_SIZE, Budget, Pack
from ragbag.loader.stats import Stats
from ragbag.loader.weights import Weights
from ragbag.loader.window_shuffle import overflows
from ragbag.loader.workers import SourceInWorkers
from ragbag.source import Placement
from ragbag.workers import MAX_WORKERS

MAX_DEFAULT_THREADS = 16


class Loader:
    """Batches of a dataset, read ahead by threads. Each `for` over it is the next epoch.

    Args:
        dataset: from `rb.open`, or a view of one.
        batch_size: records for each rank at each step, or an `rb.Budget` or `rb.Pack`.
        shuffle: True shuffles all the records. "window" shuffles within a few large blocks at a
            time, for data that is remote or larger than memory.
        seed: with the epoch, decides the order and every random map. Give all ranks the same.
        drop_last: leave out the last step of an epoch if it is not full.
        pad: True, an `rb.Pad`, or a dict of them by field name. Fields whose length varies then
            come as dense arrays, with their lengths in `NAME_length`, and not as `rb.Ragged`.
        to: "numpy", "torch", "jax" or "transformers". The last gives torch tensors with the masks
            and labels that `model(**batch)` needs.
        device: the torch or JAX device, or the JAX sharding, that batches are put on.
        rank, world_size: this process's number, and how many processes share each epoch. By
            default they come from `torch.distributed` or `jax.distributed`.
        weights: a number for each record. An epoch then draws `len(dataset)` records, each in
            proportion to its weight.
        threads: the most that read at once. By default, one for each CPU that this rank may use.
        workers: processes that read the batches and run the maps, for maps that spend their time in
            Python. They change only the speed, and take the place of `threads`.

    Examples:
        >>> _ = rb.write("a.arrow", {"n": np.arange(5)})
        >>> [batch["n"].tolist() for batch in rb.Loader(rb.open("a.arrow"), 2)]
        [[0, 1], [2, 3], [4]]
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
        to: Literal["numpy", "torch", "transformers", "jax"] = "numpy",
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Any = None,
        threads: int | None = None,
        workers: int = 0,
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
        delivery_for(to, device, batch_size, pad, has_map=False)  # to refuse a wrong one now
        if order is True:
            _refuse_thrashing(dataset.source.facts.placement())

        draws = None if weights is None else Weights(weights, dataset.source)
        seed, workers = (
            whole_number("seed", seed, 0),
            whole_number("workers", workers, 0, MAX_WORKERS),
        )
        source = with_lists_as_arrays(dataset.source, _array_fields(batch_size, pad))
        self._scheduler = Scheduler(source, order, seed, draws, workers=workers)
        self._batch_size, self._to, self._device = batch_size, to, device
        self._pad = dict(pad) if isinstance(pad, Mapping) else pad
        self._batching = _batching_for(batch_size, pad, drop_last=bool(drop_last))
        self._given_ranks = given_ranks(rank, world_size)
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._agreement = Agreement(self._batching)
        self._epochs = Epochs(Cursor())
        self._stats, self._contention = Stats(), Contention()
        self._ignores_next_epoch = False

    @property
    def dataset(self) -> Dataset:
        """The dataset that was given."""
        return Dataset(self._scheduler.source)

    @property
    def batch_size(self) -> int | Budget | Pack:
        """The number, `rb.Budget` or `rb.Pack` that was given."""
        return self._batch_size

    batch_sampler = None  # Lightning looks for one wherever it finds a sampler

    @property
    def sampler(self) -> Loader:
        """Itself. Lightning, and loops written for torch, call `loader.sampler.set_epoch(n)`."""
        warn_if_unregistered()
        return self

    @property
    def epoch(self) -> int:
        """The epoch that is running or, between loops, that the next `for` will run."""
        if (run := self._epochs.current) and run.is_running:
            return run.start.epoch
        return self._next_start().epoch

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        return self._steps_after(Cursor(self._scheduler.whole_epoch_from(self.epoch)))

    def steps_left(self) -> int:
        """How many batches the running loop has left or, between loops, the next will have.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": np.arange(6)})
            >>> loader = rb.Loader(rb.open("a.arrow"), 2)
            >>> [loader.steps_left() for batch in loader]
            [2, 1, 0]
        """
        if (run := self._epochs.current) and run.is_running:
            return run.steps_left
        return self._steps_after(self._next_start())

    def _steps_after(self, cursor: Cursor) -> int:
        start = self._scheduler.with_stage(cursor, self._batching, find_ranks(self._given_ranks))
        return max(0, self._scheduler.epoch(start).schedule.steps - start.stages[-1].steps)

    def _next_start(self) -> Cursor:
        # The ranks are looked up only if they matter, as the process group may not exist yet.
        return self._epochs.next_start(lambda: find_ranks(self._given_ranks).count)

    def __iter__(self) -> Iterator[Batch]:
        ranks = find_ranks(self._given_ranks)
        return self._loop(ranks, self._agreement.new_loop(ranks))

    def _loop(self, ranks: Ranks, loop: Loop | None) -> Iterator[Batch]:
        """A generator, so nothing here happens until the first batch is asked for."""
        scheduler, agreement, epochs = self._scheduler, self._agreement, self._epochs
        cursor, before = self._next_start(), epochs.current
        start = scheduler.with_stage(cursor, self._batching, ranks)
        is_nested = before is not None and before.is_running
        moves_on = before is not None and before.start.epoch != start.epoch
        if before and moves_on and not is_nested:
            agreement.on_leaving(ranks, scheduler, before)
        agreement.on_starting(ranks, scheduler, start, loop)
        epoch = scheduler.epoch(start)
        in_workers = SourceInWorkers(epoch.source, epoch.fetch_ahead, scheduler.workers)
        has_map = epoch.source.facts.has_map
        reader = Reader(
            in_workers if scheduler.workers else epoch.source,
            epoch,
            ranks.rank,
            scheduler.seed,
            self._batch_size,
            self._batching,
            self._pad,
            delivery_for(self._to, self._device, self._batch_size, self._pad, has_map=has_map),
            scheduler.heaviest_record(),
            is_for_model=self._to == "transformers",
        )
        epochs.begin(cursor, run := Run(start, reader, scheduler.workers))
        threads = in_workers.threads or self._threads or min(usable_cpus(), MAX_DEFAULT_THREADS)
        with in_workers:
            yield from run.batches(threads, self._contention)
        if before and moves_on and is_nested:  # only now is this more than a peek
            agreement.on_leaving(ranks, scheduler, before)
        agreement.on_leaving(ranks, scheduler, run)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. If a state was just restored within it, its position is kept.

        Args:
            epoch: its number, counted from 0. Without this call, each `for` runs the next one.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": np.arange(6)})
            >>> loader = rb.Loader(rb.open("a.arrow"), 2, shuffle=True)
            >>> loader.set_epoch(7)
            >>> [loader.epoch for batch in loader]
            [7, 7, 7]
        """
        start = self._epochs.start_of(whole_number("epoch", epoch, 0))
        if not self._ignores_next_epoch:
            self._move_to(start)
        self._ignores_next_epoch = False

    def _keep_position(self) -> None:
        """Ignore the next `set_epoch`, with which a trainer would undo a state that it restored."""
        self._ignores_next_epoch = True

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches delivered so far, as plain JSON. Equal on all ranks.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": np.arange(6)})
            >>> loader = rb.Loader(rb.open("a.arrow"), 2)
            >>> for batch in loader:
            ...     state = loader.state_dict()  # save it with the model's own state
            >>> type(state)
            <class 'dict'>
        """
        return self._scheduler.state_at(self._epochs.position()).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` continue from a saved position.

        Args:
            state: what `state_dict` gave. The ranks, the batch size and the weights of a mix may
                have changed since.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": np.arange(6)})
            >>> first, resumed = (rb.Loader(rb.open("a.arrow"), 2) for _ in range(2))
            >>> batch = next(iter(first))
            >>> resumed.load_state_dict(first.state_dict())
            >>> [batch["n"].tolist() for batch in resumed]
            [[2, 3], [4, 5]]
        """
        self._scheduler, cursor = restore(self._scheduler, State.from_dict(state))
        self._move_to(cursor)

    def stats(self) -> Stats:
        """The speed of the current or latest epoch, and the share of it spent waiting for data.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": np.arange(6)})
            >>> loader = rb.Loader(rb.open("a.arrow"), 2)
            >>> batches = list(loader)
            >>> loader.stats().records
            6
        """
        return run.stats() if (run := self._epochs.current) else self._stats

    def _move_to(self, cursor: Cursor) -> None:
        self._stats = self.stats()
        self._agreement.on_jumping()
        self._epochs = Epochs(cursor)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on after the batches delivered so far, as if by `load_state_dict`."""
        return self.__dict__ | {"_epochs": Epochs(self._epochs.position())}

    def __repr__(self) -> str:
        shuffle = self._scheduler.shuffle
        return f"<ragbag.Loader: batch_size={self._batch_size}, shuffle={shuffle!r}>"


def delivery_and_ranks(loader: Loader) -> tuple[str, Ranks]:
    """A loader's `to=` and its place in the job, for a trainer to check against its own."""
    return loader._to, find_ranks(loader._given_ranks)


def _batching_for(size: int | Budget | Pack, pad: PadArgument, *, drop_last: bool) -> Batching:
    if isinstance(size, Pack):
        return Batching(PACK, size.rows, drop_last, size.fields[0], size.length)
    if not isinstance(size, Budget):
        return Batching(RECORDS, size, drop_last)
    rule = rule_for(size.field, pad)
    padded_to = int(rule.round_up(rule.length or 0))
    return Batching(BUDGET, 1, drop_last, size.field, size.tokens, int(rule.multiple), padded_to)


def _array_fields(size: int | Budget | Pack, pad: PadArgument) -> list[str]:
    """The fields that are named as ones to measure, pack or pad."""
    named = [name for name, rule in pad.items() if rule] if isinstance(pad, Mapping) else []
    if isinstance(size, Budget):
        return [*named, size.field]
    return [*named, *size.fields] if isinstance(size, Pack) else named


def _refuse_thrashing(placement: Placement | None) -> None:
    if placement and overflows(placement):
        raise UsageError(
            f"shuffle=True reads from all files at once, which needs a cache of "
            f"{placement.sizes.sum():,} bytes, but its limit is {placement.room:,}. Raise "
            'RAGBAG_CACHE_LIMIT, or pass shuffle="window", which reads a few files at a time.'
        )
