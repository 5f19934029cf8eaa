"""Arrow IPC files and streams, ragbag's own and other writers', and Parquet through the cache."""

from ragbag.formats.arrow.backend import ArrowBackend as BACKEND
from ragbag.formats.arrow.foreign import recognises
from ragbag.formats.arrow.sink import ArrowSink as SINK

__all__ = ["BACKEND", "SINK", "recognises"]
