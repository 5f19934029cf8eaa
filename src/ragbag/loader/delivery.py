"""Handing batches over as NumPy, torch or JAX arrays, on any device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch, map_arrays
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import is_tensor, load_torch, to_torch
from ragbag.errors import SchemaError, UsageError, import_extra, place
from ragbag.schema.dtypes import Array


class Delivery:
    """NumPy batches, as they are."""

    def start(self) -> None:
        """Take the settings of the consumer's thread. No device is touched before this."""

    def prepare(self, batches: list[Batch]) -> list[Any]:
        """The part of the work that a reading thread does: one item for each batch."""
        return batches

    def hand_over(self, prepared: list[Any]) -> Iterable[Batch]:
        """The part that the consumer's thread does, as it takes each batch."""
        return prepared


def delivery_for(to: str, device: Any) -> Delivery:
    if to == "jax":
        return _ToJax(device)
    if to == "torch":
        torch = load_torch()
        try:
            device = torch.device("cpu" if device is None else device)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"device={device!r} is not a torch device: {error}") from None
        if device.type == "cuda":
            return _ToCuda(device)
        return _ToTorch() if device.type == "cpu" else _ToOtherDevice(device)
    if to != "numpy":
        raise UsageError(f'to= must be "numpy", "torch" or "jax", not {to!r}.')
    if device is not None:
        raise UsageError('device= needs to="torch" or to="jax": NumPy arrays have no device.')
    return Delivery()


def _map_tensors(batch: Batch, function: Callable[[Any], Any]) -> Batch:
    mapped = batch.copy()
    for name, column in batch.items():
        if isinstance(column, Ragged | Nested):
            mapped[name] = column.apply(function)
        elif is_tensor(column):
            mapped[name] = function(column)
    return mapped


class _ToTorch(Delivery):
    def prepare(self, batches: list[Batch]) -> list[Any]:
        return [map_arrays(batch, to_torch) for batch in batches]


class _ToOtherDevice(_ToTorch):
    """A plain copy by the consumer, as not every backend can be used from several threads."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def hand_over(self, prepared: list[Any]) -> Iterator[Batch]:
        for batch in prepared:
            yield _map_tensors(batch, lambda tensor: tensor.to(self._device))


class _ToCuda(_ToTorch):
    """Copies from pinned memory on a side stream, so that they overlap the consumer's kernels.

    Neither end is reused too early. torch's pinned allocator keeps a block until the copies from
    it have run, and `record_stream` keeps device memory until the consumer's kernels have.
    """

    def __init__(self, device: Any) -> None:
        self._cuda = cuda = load_torch().cuda
        if not cuda.is_available():
            raise UsageError(f"device={str(device)!r}, but torch finds no CUDA device here.")
        self._index = device.index

    def start(self) -> None:
        if self._index is None:  # each thread has its own current device
            self._index = self._cuda.current_device()

    def prepare(self, batches: list[Batch]) -> list[Any]:
        stream = _side_stream(self._cuda, self._index)
        with self._cuda.device(self._index), self._cuda.stream(stream):
            return [self._send(batch, stream) for batch in super().prepare(batches)]

    def _send(self, batch: Batch, stream: Any) -> tuple[Batch, list[Any], Any]:
        sent = []

        def send(tensor: Any) -> Any:
            staged = tensor.pin_memory() if tensor.is_cpu else tensor
            sent.append(staged.to(stream.device, non_blocking=True))
            return sent[-1]

        return _map_tensors(batch, send), sent, stream.record_event()

    def hand_over(self, prepared: list[Any]) -> Iterator[Batch]:
        for batch, tensors, copied in prepared:
            consumer = self._cuda.current_stream(self._index)
            consumer.wait_event(copied)
            for tensor in tensors:
                tensor.record_stream(consumer)
            yield batch


@functools.cache
def _side_stream(cuda: Any, index: int) -> Any:
    """One for all epochs: torch caches device memory for each stream apart."""
    return cuda.Stream(index)


class _ToJax(Delivery):
    """Without its 64-bit mode JAX narrows 64-bit arrays in silence, so that is checked here."""

    def __init__(self, device: Any) -> None:
        self._jax, self._device = _load_jax(), device

    def start(self) -> None:
        if isinstance(self._device, str):
            self._device = self._jax.devices(self._device)[0]
        self._has_64_bits = self._jax.config.jax_enable_x64

    def prepare(self, batches: list[Batch]) -> list[Any]:
        if self._has_64_bits:
            return batches
        return [
            {name: _narrowed(name, column) for name, column in batch.items()} for batch in batches
        ]

    def hand_over(self, prepared: list[Any]) -> Iterator[Batch]:
        put = functools.partial(self._jax.device_put, device=self._device)
        for batch in prepared:
            yield map_arrays(batch, put)


_NARROWER = {np.dtype(np.int64): np.int32, np.dtype(np.uint64): np.uint32}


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
