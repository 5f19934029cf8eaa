"""Batches on a GPU, copied from pinned memory on a side stream while the step before them runs.

Only the consumer's thread calls CUDA. A call from a reading thread, even to allocate pinned memory,
would break a CUDA graph that the consumer is capturing. So the consumer allocates pinned blocks,
the reading threads fill them, and what is read ahead waits there and not on the GPU.

Neither end of a copy is reused too early. torch's pinned allocator keeps a block until the copies
from it have run, and `record_stream` keeps device memory until the consumer's kernels have.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.tensors import load_torch, to_numpy, why_not_numpy
from ragbag.errors import UsageError
from ragbag.loader.delivery.base import Share
from ragbag.loader.delivery.to_torch import ToTorch, map_tensors

LARGEST_UNPINNED = 64 * 2**10
"""CUDA copies this much from ordinary memory without making the caller wait."""

BYTES_BETWEEN_MARKS = 8 * 2**20
MARKS_AHEAD = 2
"""The consumer marks its stream every so many bytes, and waits when more marks are unreached."""

_spare_blocks: dict[int, list[Any]] = {}
"""Pinned memory by size, kept between epochs. It grows only while a reading thread finds none."""


@dataclasses.dataclass
class _Transfer:
    """One batch on its way to the GPU."""

    step: int
    batch: Batch = dataclasses.field(default_factory=dict)
    blocks: list[int] = dataclasses.field(default_factory=list)
    """The size of each pinned block that the batch took, or would have taken."""
    made: Any = None
    """An event after the kernels of a map that gave tensors on the GPU."""
    copied: Any = None
    """An event after the copies, once they are queued."""
    sent: list[Any] = dataclasses.field(default_factory=list)


class ToCuda(ToTorch):
    def __init__(self, device: Any) -> None:
        self._torch = load_torch()
        self._cuda, self._index = self._torch.cuda, device.index
        # is_available() would start the driver, which a process forked later could then not use.
        count = self._cuda.device_count()
        if (self._index or 0) >= count:
            raise UsageError(f"device={str(device)!r}, but torch finds {count} CUDA devices here.")
        self._ready: weakref.WeakValueDictionary[int, _Transfer] = weakref.WeakValueDictionary()
        self._marks: collections.deque[Any] = collections.deque()
        self._unmarked_bytes = 0

    def start(self, share: Share) -> None:
        self._gpu = self._cuda.current_device() if self._index is None else self._index
        self._side = _side_stream(self._cuda, self._gpu)

    def prepare(self, batches: list[Batch], first: int) -> list[Any]:
        transfers = []
        for step, batch in enumerate(super().prepare(batches, first), first):
            transfers.append(transfer := _Transfer(step))
            transfer.batch = map_tensors(batch, functools.partial(self._pinned, transfer))
            self._ready[step] = transfer
        return transfers

    def _pinned(self, transfer: _Transfer, tensor: Any) -> Any:
        """A copy in a spare pinned block. Without one, CUDA will stage the tensor itself."""
        if tensor.is_cuda:
            transfer.made = self._cuda.current_stream(tensor.device).record_event()
        is_array = tensor.is_cpu and not tensor.requires_grad and not why_not_numpy(tensor)
        if not is_array or tensor.nbytes <= LARGEST_UNPINNED:
            return tensor
        transfer.blocks.append(size := 1 << (tensor.nbytes - 1).bit_length())
        try:
            block = _spare_blocks[size].pop()
        except (KeyError, IndexError):
            return tensor
        strides = self._torch.empty_like(tensor, device="meta").stride()  # such as channels last
        pinned = block.view(tensor.dtype).as_strided(tensor.shape, strides)
        # torch's own copy would use a thread for each core, from every reading thread, unless
        # set_num_threads(1) were called, and that also changes threads that the user starts.
        np.copyto(to_numpy(pinned), to_numpy(tensor))
        return pinned

    def hand_over(self, prepared: list[Any]) -> Iterator[Batch]:
        for transfer in prepared:
            consumer = self._cuda.current_stream(self._gpu)
            self._keep_pace(consumer)
            self._send(transfer)
            if following := self._ready.get(transfer.step + 1):
                self._send(following)
            consumer.wait_event(transfer.copied)
            while transfer.sent:
                self._unmarked_bytes += transfer.sent[-1].numel() * transfer.sent[-1].itemsize
                transfer.sent.pop().record_stream(consumer)
            batch, transfer.batch = transfer.batch, {}
            yield batch

    def _send(self, transfer: _Transfer) -> None:
        """Queue a batch's copies, and replace its pinned blocks for the batches to come."""

        def send(tensor: Any) -> Any:
            transfer.sent.append(tensor.to(self._side.device, non_blocking=True))
            return transfer.sent[-1]

        if transfer.copied is not None:
            return
        with self._cuda.device(self._gpu), self._cuda.stream(self._side):
            if transfer.made is not None:
                self._side.wait_event(transfer.made)
            transfer.batch = map_tensors(transfer.batch, send)
            transfer.copied = self._side.record_event()
            for size in transfer.blocks:
                block = self._torch.empty(
                    size, dtype=self._torch.uint8, device="cpu", pin_memory=True
                )
                _spare_blocks.setdefault(size, []).append(block)

    def _keep_pace(self, consumer: Any) -> None:
        """Wait if the GPU is far behind: every batch that it has yet to use holds its memory."""
        if self._unmarked_bytes >= BYTES_BETWEEN_MARKS:
            self._unmarked_bytes = 0
            self._marks.append(consumer.record_event())
            if len(self._marks) > MARKS_AHEAD:
                self._marks.popleft().synchronize()


@functools.cache
def _side_stream(cuda: Any, index: int) -> Any:
    """One for all epochs: torch caches device memory for each stream apart."""
    return cuda.Stream(index)
