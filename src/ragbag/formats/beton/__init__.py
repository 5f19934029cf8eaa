"""FFCV's .beton files, read where they lie and without FFCV."""

from ragbag.formats.beton.layout import recognises
from ragbag.formats.beton.source import BetonSource as SOURCE

__all__ = ["SOURCE", "recognises"]
