"""Making JAX's global arrays from the batch that this host has read.

On one host, whatever the sharding cannot divide is copied to all of its devices. On several, each
host must bring arrays of one shape, and anything else is refused before the first batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch, map_arrays
from ragbag.batch.nested import Nested
from ragbag.batch.pad import PadArgument, is_chosen, rule_for
from ragbag.batch.ragged import Ragged
from ragbag.errors import SchemaError, UsageError, place
from ragbag.loader.delivery.base import Share
from ragbag.loader.sizes import Budget, Pack

ONE_SHAPE = "Give it one with pad=rb.Pad(length=...), or with rb.Pack"


class Sharder:
    def __init__(
        self, jax: Any, sharding: Any, batch_size: int | Budget | Pack, pad: PadArgument
    ) -> None:
        if not isinstance(sharding, jax.NamedSharding):
            raise UsageError(f"device= takes a jax.NamedSharding, not {type(sharding).__name__}.")
        self._jax, self._sharding, self._pad = jax, sharding, pad
        self._is_one_host = sharding.is_fully_addressable
        self._pack = batch_size if isinstance(batch_size, Pack) else None
        self._shapes: dict[str, tuple[int, ...]] = {}

        # The parts of the first axis that each host holds. Hosts that hold the same are one rank.
        parts: dict[int, set[int]] = {}
        for device, (rows,) in (
            self._of_rank(1).devices_indices_map((sharding.num_devices,)).items()
        ):
            parts.setdefault(device.process_index, set()).add(rows.start or 0)
        ranks = sorted({tuple(sorted(held)) for held in parts.values()})
        own = tuple(sorted(parts[jax.process_index()]))
        self._rank, self._ranks, self._parts = ranks.index(own), len(ranks), len(own)

        size = batch_size.rows if isinstance(batch_size, Pack) else batch_size
        if isinstance(size, Budget):
            if self._parts * self._ranks > 1:
                raise UsageError(
                    "a sharding needs batches of one size, and those of rb.Budget differ. Use "
                    "rb.Pack, or a number of records with pad=."
                )
        elif size % self._parts:
            raise UsageError(
                f"the sharding splits this host's batch into {self._parts}, so batch_size (or the "
                f"rows of rb.Pack) must be a multiple of {self._parts}, not {size}."
            )

    def _of_rank(self, rank: int) -> Any:
        """The sharding for arrays of this many axes. With 0, every device gets the whole array."""
        spec = self._jax.sharding.PartitionSpec(*self._sharding.spec[:rank])
        return self._jax.NamedSharding(
            self._sharding.mesh, spec, memory_kind=self._sharding.memory_kind
        )

    def start(self, share: Share) -> None:
        if self._is_one_host:
            return
        if share.ranks != self._ranks or (share.rank != self._rank and self._is_shared()):
            raise UsageError(
                f"this sharding splits a batch among {self._ranks} group(s) of hosts, and each "
                "group must load its own records. On this host, pass "
                f"rank={self._rank}, world_size={self._ranks}."
            )
        if self._ranks > 1 and not share.ends_full():
            raise UsageError(
                "the epoch ends in short batches, which hosts cannot join into one array. Pass "
                "drop_last=True or, to get every record, a platform name or local sharding as "
                "device=."
            )

    def _is_shared(self) -> bool:
        """Whether some hosts hold the same records as others."""
        return self._ranks < len({device.process_index for device in self._sharding.device_set})

    def put(self, batch: Batch) -> Batch:
        placed: Batch = {}
        put: Callable[[Any], Any]
        for name, column in batch.items():
            if isinstance(column, self._jax.Array):  # made by a map
                column = np.asarray(column)
            has_rows = self._pack is None or name in _packed_names(self._pack)
            if has_rows and isinstance(column, np.ndarray):
                self._check_shape(name, batch)
                put = functools.partial(self._split, name)
            elif self._ranks == 1:
                put = self._whole
            elif has_rows and isinstance(column, Ragged | Nested):
                raise SchemaError(
                    f"{place(field=name)}: it has no one shape, so hosts cannot join it into one "
                    f"array. {ONE_SHAPE}, or leave it out with fields=."
                )
            else:  # each host has packed its own number of records, so their fields stay with it
                here = self._sharding.mesh.local_devices[0]
                put = functools.partial(self._jax.device_put, device=here)
            placed |= map_arrays({name: column}, put)
        return placed

    def _check_shape(self, name: str, batch: Batch) -> None:
        """JAX takes it on trust that the other hosts' arrays have the shape of this host's."""
        is_padded = is_chosen(name, self._pad) and {f"{name}_length", f"{name}_shape"} & {*batch}
        varies = is_padded and not self._pack and rule_for(name, self._pad).length is None
        shape = batch[name].shape
        if self._ranks > 1 and (varies or self._shapes.setdefault(name, shape) != shape):
            raise SchemaError(
                f"{place(field=name)}: its shape differs between batches, so hosts cannot join it "
                f"into one array. {ONE_SHAPE}."
            )

    def _split(self, name: str, array: Any) -> Any:
        if len(array) % self._parts:  # a short last batch
            return self._whole(array)
        try:
            return self._jax.make_array_from_process_local_data(
                self._of_rank(array.ndim), array, (self._ranks * len(array), *array.shape[1:])
            )
        except ValueError as error:
            raise SchemaError(
                f"{place(field=name)}: the sharding does not divide its shape {array.shape}. Pad "
                "it with rb.Pad(multiple=...), or shard the first axis alone."
            ) from error

    def _whole(self, array: Any) -> Any:
        return self._jax.make_array_from_process_local_data(self._of_rank(0), array, array.shape)


def _packed_names(pack: Pack) -> set[str]:
    return {*pack.fields, f"{pack.fields[0]}_segment", f"{pack.fields[0]}_position"}
