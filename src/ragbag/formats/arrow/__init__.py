"""Arrow IPC files and streams, ragbag's own and other writers', and Parquet through the cache."""

from ragbag.formats.arrow.foreign import recognises
from ragbag.formats.arrow.sink import ArrowSink as SINK
from ragbag.formats.arrow.source import ArrowSource as SOURCE

__all__ = ["SINK", "SOURCE", "recognises"]
