"""Batches of JAX arrays: on one device, or under a sharding on one host or several."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch, map_arrays
from ragbag.batch.nested import Nested
from ragbag.batch.pad import PadArgument
from ragbag.batch.ragged import Ragged
from ragbag.errors import SchemaError, UsageError, import_extra, place
from ragbag.loader.delivery.base import Delivery, Share
from ragbag.loader.delivery.sharding import Sharder
from ragbag.loader.sizes import Budget, Pack
from ragbag.schema.dtypes import Array

_NARROWER = {np.dtype(np.int64): np.int32, np.dtype(np.uint64): np.uint32}


class ToJax(Delivery):
    """Without its 64-bit mode JAX narrows 64-bit arrays in silence, so that is checked here."""

    def __init__(self, device: Any, batch_size: int | Budget | Pack, pad: PadArgument) -> None:
        jax = self._jax = _load_jax()
        self._sharder, self._device = None, device
        if isinstance(device, jax.sharding.Sharding) and device.num_devices > 1:
            self._sharder, self._device = Sharder(jax, device, batch_size, pad), None

    def start(self, share: Share) -> None:
        super().start(share)
        jax = self._jax
        if self._sharder:
            self._sharder.start(share)
        elif isinstance(self._device, str):
            self._device = jax.local_devices(backend=self._device)[0]
        is_one = isinstance(self._device, jax.Device)
        if is_one and self._device not in self._device.client.local_devices():
            raise UsageError(
                f"device={self._device} belongs to another host. Take one of jax.local_devices()."
            )
        self._default_device = self._device if is_one else jax.config.jax_default_device
        self._has_64_bits = jax.config.jax_enable_x64

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with super().on_device(), self._jax.default_device(self._default_device):
            yield

    def prepare(self, batches: list[Batch], first: int) -> list[Any]:
        if self._has_64_bits:
            return batches
        return [
            {name: _narrowed(name, column) for name, column in batch.items()} for batch in batches
        ]

    def hand_over(self, prepared: list[Any]) -> Iterator[Batch]:
        put = functools.partial(self._jax.device_put, device=self._device)
        for batch in prepared:
            yield self._sharder.put(batch) if self._sharder else map_arrays(batch, put)


def _narrowed(name: str, column: Any) -> Any:
    def narrow(array: Array) -> Array:
        if array.dtype in _NARROWER:
            narrowed = array.astype(_NARROWER[array.dtype])
            if np.array_equal(narrowed, array):
                return narrowed
        elif array.dtype not in (np.float64, np.complex128):
            return array
        raise SchemaError(
            f"{place(field=name)}: JAX would change these {array.dtype} values to fit 32 bits. "
            'Call jax.config.update("jax_enable_x64", True), or convert them with ds.map().'
        )

    return map_arrays({name: column}, narrow)[name]


@functools.cache
def _load_jax() -> Any:
    """Import JAX, and let Ragged and Nested pass through `jax.jit`."""
    jax = import_extra("jax", "jax")
    jax.tree_util.register_pytree_node(
        Ragged,
        lambda ragged: ((ragged.values, ragged.offsets, ragged._shapes), ragged.record_shape),
        lambda record_shape, parts: Ragged.unchecked(parts[0], parts[1], parts[2], record_shape),
    )
    jax.tree_util.register_pytree_node(
        Nested,
        lambda nested: ((nested.items, nested.offsets), None),
        lambda _, parts: Nested(*parts),
    )
    return jax
