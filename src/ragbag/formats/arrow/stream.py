"""Lets pyarrow write through a function, such as a pending file's `write`."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)


def as_stream(write: Callable[[Any], object]) -> Any:
    return pa.PythonFile(SimpleNamespace(write=write, close=lambda: None, closed=False), "w")
