"""Folders that TensorFlow Datasets prepared: TFRecord shards, and JSON that describes them."""

from ragbag.formats.tfds.backend import TFDSBackend as BACKEND
from ragbag.formats.tfds.folder import tfds_files

__all__ = ["BACKEND", "recognises", "tfds_files"]


def recognises(head: bytes) -> bool:
    """Only its folder tells a TFDS shard from any other TFRecord."""
    return False
