"""`Loader`: its arguments, its epochs and its state."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ragbag.batch.columns import Batch
from ragbag.batch.pad import PadArgument
from ragbag.cpus import usable_cpus
from ragbag.dataset.dataset import Dataset
from ragbag.loader.cursor import RECORDS, Batching, Cursor, Leg
from ragbag.loader.delivery import delivery_for
from ragbag.loader.planner import Planner
from ragbag.loader.ranks import Ranks, find_ranks, given_ranks
from ragbag.loader.reader import Reader
from ragbag.loader.run import Run
from ragbag.loader.sizes import MAX_SIZE, Budget, Pack, whole_number

MAX_DEFAULT_THREADS = 16


class Loader:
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
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, 1, MAX_SIZE)
        self._batching = Batching(RECORDS, self.batch_size, bool(drop_last))
        self._planner = Planner(dataset.source, shuffle, whole_number("seed", seed, 0), weights)
        self._pad, self._to, self._device = pad, to, device
        self._given_ranks = given_ranks(rank, world_size)
        self._threads = threads
        self._cursor = Cursor()
        self._run: Run | None = None

    def __len__(self) -> int:
        return self._planner.plan(self._with_leg(Cursor(), find_ranks(self._given_ranks))).steps

    def __iter__(self) -> Iterator[Batch]:
        ranks = find_ranks(self._given_ranks)
        if self._run is not None:
            self._cursor = Cursor(self._run.start.epoch + 1)
        start = self._with_leg(self._cursor, ranks)
        planner = self._planner
        reader = Reader(
            planner.source,
            planner.plan(start),
            ranks.rank,
            planner.seed,
            start.epoch,
            self._pad,
            delivery_for(self._to, self._device),
        )
        self._run = Run(start, reader)
        yield from self._run.batches(self._threads or min(usable_cpus(), MAX_DEFAULT_THREADS))

    def _with_leg(self, cursor: Cursor, ranks: Ranks) -> Cursor:
        batching = self._batching._replace(ranks=ranks.count)
        if cursor.legs and cursor.legs[-1].batching == batching:
            return cursor
        return dataclasses.replace(cursor, legs=(*cursor.legs, Leg(batching, 0)))

    def set_epoch(self, epoch: int) -> None:
        if self._run or epoch != self._cursor.epoch:
            self._cursor, self._run = Cursor(epoch), None

    def state_dict(self) -> dict[str, Any]:
        cursor = self._cursor if self._run is None else self._run.cursor()
        return cursor.to_state(self._planner.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor, self._run = Cursor.from_state(state, self._planner.identity), None
