"""Folders of pictures or sounds, labelled by their subfolders or by a table beside them."""

from ragbag.formats.media_folder.backend import FolderBackend as BACKEND

__all__ = ["BACKEND", "recognises"]


def recognises(head: bytes) -> bool:
    """Such files are known only by their suffixes."""
    return False
