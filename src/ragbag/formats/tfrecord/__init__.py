"""TFRecord files of Examples, SequenceExamples, serialized tensors or anything else."""

from ragbag.formats.tfrecord.backend import TFRecordBackend as BACKEND
from ragbag.formats.tfrecord.compression import holds_a_record, recognises
from ragbag.formats.tfrecord.sink import TFRecordSink as SINK

__all__ = ["BACKEND", "SINK", "holds_a_record", "recognises"]
