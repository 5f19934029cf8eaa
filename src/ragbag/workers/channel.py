"""Passing objects between two processes through shared memory."""

from __future__ import annotations

import io
import os
import pickle
import socket
import tempfile
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.tensors import is_tensor, load_torch, to_numpy, to_torch
from ragbag.errors import SchemaError
from ragbag.schema.dtypes import INT64, UINT8

LARGE_ARRAY_BYTES = 2**16
"""A larger array is copied straight to shared memory, and a smaller one is part of the pickle."""


class Channel:
    """One end of a connection on which two processes take turns to send.

    A message lies in a file in memory that both have open, and the socket only announces it, so
    sending never waits. The file has no name, so it is freed however the processes end.
    """

    def __init__(self, socket_descriptor: int, memory_descriptor: int) -> None:
        self._socket = socket.socket(fileno=socket_descriptor)
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._memory = io.FileIO(memory_descriptor, "r+")

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        with _unnamed_file() as memory:
            ours, theirs = (
                cls(end.detach(), os.dup(memory.fileno())) for end in socket.socketpair()
            )
        return ours, theirs

    def fileno(self) -> int:
        """The descriptor that becomes readable when a message arrives or the other end closes."""
        return self._socket.fileno()

    @property
    def descriptors(self) -> tuple[int, int]:
        return self._socket.fileno(), self._memory.fileno()

    def send(self, value: Any) -> None:
        """The memory holds the size of each part, and then the parts: a pickle and its arrays."""
        parts = _serialize(value)
        sizes = np.array([part.nbytes for part in parts], INT64)
        position = 0
        for rest in (sizes.view(UINT8).data, *parts):
            while rest:
                written = os.pwrite(self._memory.fileno(), rest, position)
                rest, position = rest[written:], position + written
        self._socket.sendall(len(parts).to_bytes(INT64.itemsize))

    def receive(self) -> Any:
        """The next message, in memory of its own. Raises EOFError if the other end has closed."""
        announcement = self._socket.recv(INT64.itemsize, socket.MSG_WAITALL)
        if not announcement:
            raise EOFError
        position = int.from_bytes(announcement) * INT64.itemsize
        parts = []
        for size in self._read(0, position).view(INT64).tolist():
            parts.append(self._read(position, size).data)
            position += size
        return pickle.loads(parts[0], buffers=parts[1:])

    def _read(self, position: int, size: int) -> Any:
        data, done = buffers.empty((size,), UINT8), 0
        while done < size:
            done += os.preadv(self._memory.fileno(), [data[done:].data], position + done)
        return data

    def close(self) -> None:
        self._socket.close()
        self._memory.close()


def _unnamed_file() -> Any:
    if hasattr(os, "memfd_create"):  # which a container's small /dev/shm does not limit
        return io.FileIO(os.memfd_create("ragbag"), "r+")
    return tempfile.TemporaryFile()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Send a tensor as an array. torch's own pickle copies it several times."""
        is_plain = is_tensor(value) and type(value) is load_torch().Tensor
        if not is_plain or not value.is_cpu or value.requires_grad:
            return NotImplemented
        try:
            return to_torch, (to_numpy(value),)
        except SchemaError:
            return NotImplemented


def _serialize(value: Any) -> list[memoryview]:
    try:
        return _pickled(_Pickler, value)
    except (pickle.PicklingError, AttributeError):
        # This comes second, as it makes copies of the classes that it cannot import.
        import cloudpickle

        return _pickled(cloudpickle.Pickler, value)


def _pickled(pickler: type[pickle.Pickler], value: Any) -> list[memoryview]:
    arrays: list[memoryview] = []

    def is_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        is_small = buffer.raw().nbytes < LARGE_ARRAY_BYTES
        if not is_small:
            arrays.append(buffer.raw())
        return is_small

    file = io.BytesIO()
    pickler(file, protocol=5, buffer_callback=is_in_pickle).dump(value)
    return [file.getbuffer(), *arrays]
