"""Which positions of an order each rank takes at each step."""

from __future__ import annotations

import numpy as np

from ragbag.batch.ragged import offsets_of
from ragbag.errors import UsageError
from ragbag.schema.dtypes import Int64Array

MAX_SHORT_STEPS = 2


def fewest_for_equal_steps(count: int, size: int, ranks: int) -> int:
    """The smallest number from `count` up that gives every rank something at every step."""
    return max(count, -(-count // (size * ranks)) * ranks)


class Assignment:
    """`count` positions, given `size` at a time to each rank, in equal numbers of steps.

    The last step is shared out evenly. If it has too little for every rank, so are the last two.
    The positions may be cut into several `partitions`, such as one for each machine. Each is then
    read by its own group of neighbouring ranks.
    """

    def __init__(
        self, count: int, size: int, ranks: int, partitions: int, *, drop_last: bool
    ) -> None:
        self._size, self._partition_ranks = size, ranks // partitions
        self._full_steps, rest = divmod(count, size * ranks)
        short_steps = 0 if drop_last or not rest else 1
        if short_steps and rest < ranks:
            if fewest_for_equal_steps(count, size, ranks) > count:
                raise UsageError(
                    f"{count} records in batches of up to {size} cannot give {ranks} ranks equal "
                    "steps without repeating or dropping some. Pass drop_last=True, use a larger "
                    "batch_size or fewer ranks, or load all of them on one rank with rank=0, "
                    "world_size=1."
                )
            self._full_steps, rest = self._full_steps - 1, rest + size * ranks
            short_steps = MAX_SHORT_STEPS
        self.steps = self._full_steps + short_steps

        each, extra = divmod(rest, max(1, short_steps * ranks))
        sizes = each + (np.arange(short_steps * ranks) < extra)
        self._short_sizes = sizes.reshape(short_steps, partitions, self._partition_ranks)
        self.partition_bounds = offsets_of(self._taken(self.steps))
        self.partition_bounds[-1] = count

    def _taken(self, steps: int) -> Int64Array:
        """How many positions each partition has used after `steps`."""
        full = min(steps, self._full_steps)
        taken: Int64Array = self._short_sizes[: steps - full].sum((0, 2))
        return taken + full * self._size * self._partition_ranks

    def spans(self, rank: int, first: int, stop: int) -> tuple[list[int], list[int]]:
        """The first position and the size of a rank's batch, for each of these steps."""
        partition, local_rank = divmod(rank, self._partition_ranks)
        origin, stride = int(self.partition_bounds[partition]), self._size * self._partition_ranks
        full_stop, start = min(stop, self._full_steps), origin + local_rank * self._size
        starts = list(range(start + first * stride, start + full_stop * stride, stride))
        sizes = [self._size] * len(starts)
        for step in range(max(first, self._full_steps), min(stop, self.steps)):
            step_sizes = self._short_sizes[step - self._full_steps, partition]
            starts.append(
                origin + int(self._taken(step)[partition] + step_sizes[:local_rank].sum())
            )
            sizes.append(int(step_sizes[local_rank]))
        return starts, sizes

    def left_after(self, steps: int) -> tuple[Int64Array, Int64Array]:
        """The start and stop of what each partition has not yet used."""
        return self.partition_bounds[:-1] + self._taken(steps), self.partition_bounds[1:]
