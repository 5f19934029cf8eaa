"""TFRecord files of Examples, SequenceExamples, serialized tensors or anything else."""

from ragbag.formats.tfrecord.compression import recognises
from ragbag.formats.tfrecord.sink import TFRecordSink as SINK
from ragbag.formats.tfrecord.source import TFRecordSource as SOURCE

__all__ = ["SINK", "SOURCE", "recognises"]
