"""WebDataset: tar files in which neighbours with one key are a record."""

from ragbag.formats.webdataset.backend import TarBackend as BACKEND
from ragbag.formats.webdataset.format import WebDataset

FORMAT = WebDataset()

__all__ = ["BACKEND", "FORMAT"]
