"""One encoder for each field checks its values and collects them into a flat column.

A flat column is an array, a Ragged, a Blobs or a Nested of those.
"""

from ragbag.writing.encoders.base import Encoder
from ragbag.writing.encoders.lists import make_encoder

__all__ = ["Encoder", "make_encoder"]
