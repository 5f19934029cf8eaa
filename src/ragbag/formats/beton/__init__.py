"""FFCV's .beton files, read where they lie and without FFCV."""

from ragbag.formats.beton.format import FORMAT
from ragbag.formats.beton.format import BetonBackend as BACKEND

__all__ = ["BACKEND", "FORMAT"]
