"""Folders that TensorFlow Datasets prepared: TFRecord shards, and JSON that describes them."""

from ragbag.formats.tfds.folder import tfds_files
from ragbag.formats.tfds.source import TFDSSource as SOURCE
from ragbag.storage.files import File

__all__ = ["SOURCE", "recognises", "tfds_files"]


def recognises(head: bytes, file: File) -> bool:
    """Only its folder tells a TFDS shard from any other TFRecord."""
    return False
