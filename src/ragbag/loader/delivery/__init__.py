"""Handing batches over as NumPy, torch or JAX arrays, on any device."""

from __future__ import annotations

from typing import Any

from ragbag.batch.pad import PadArgument
from ragbag.batch.tensors import load_torch
from ragbag.errors import UsageError
from ragbag.integrations.packed_models import guard_language_models
from ragbag.loader.delivery.base import Delivery, Share
from ragbag.loader.delivery.to_cuda import ToCuda
from ragbag.loader.delivery.to_jax import ToJax
from ragbag.loader.delivery.to_torch import ToOtherDevice, ToTorch, ToTorchWhenTaken
from ragbag.loader.sizes import Budget, Pack

__all__ = ["Delivery", "Share", "delivery_for"]


def delivery_for(
    to: str, device: Any, batch_size: int | Budget | Pack, pad: PadArgument, *, has_map: bool
) -> Delivery:
    """The delivery of one epoch. Making it checks the arguments, and starts no device."""
    if to == "jax":
        return ToJax(device, batch_size, pad)
    if to in ("torch", "transformers"):
        torch = load_torch()
        if to == "transformers" and isinstance(batch_size, Pack):
            guard_language_models()
        try:
            device = torch.device("cpu" if device is None else device)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"device={device!r} is not a torch device: {error}") from None
        if device.type == "cuda":
            return ToCuda(device)
        if device.type != "cpu":
            return ToOtherDevice(device)
        return ToTorch() if has_map else ToTorchWhenTaken()
    if to != "numpy":
        raise UsageError(f'to= must be "numpy", "torch", "transformers" or "jax", not {to!r}.')
    if device is not None:
        raise UsageError('device= needs to="torch" or to="jax": NumPy arrays have no device.')
    return Delivery()
