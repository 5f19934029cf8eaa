"""Lets pyarrow write into a pending file."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from ragbag.storage.publish import PendingFile

OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)


def as_stream(file: PendingFile) -> Any:
    return pa.PythonFile(SimpleNamespace(write=file.write, close=lambda: None, closed=False), "w")
