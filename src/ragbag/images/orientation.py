"""Turning pixels upright by their EXIF orientation, a number from 1 to 8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ragbag.schema.dtypes import Array

Box: TypeAlias = Sequence[int]
"""Top, left, height and width."""

UPRIGHT = 1

# The stored pixels are first transposed, and then their rows and columns are reversed.
TRANSPOSES, REVERSES_ROWS, REVERSES_COLUMNS = {5, 6, 7, 8}, {3, 4, 7, 8}, {2, 3, 6, 7}


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """The same call turns an upright size into the stored one."""
    return (size[1], size[0]) if orientation in TRANSPOSES else size


def upright_pixels(pixels: Array, orientation: int) -> Array:
    turned = pixels.swapaxes(0, 1) if orientation in TRANSPOSES else pixels
    down, across = (-1 if orientation in each else 1 for each in (REVERSES_ROWS, REVERSES_COLUMNS))
    return turned[::down, ::across].copy()


def stored_box(box: Box, stored_size: tuple[int, int], orientation: int) -> Box:
    size = upright_size(stored_size, orientation)
    return _transposed(_reversed(box, size, orientation), orientation)


def _transposed(box: Box, orientation: int) -> Box:
    top, left, height, width = box
    return (left, top, width, height) if orientation in TRANSPOSES else box


def _reversed(box: Box, size: tuple[int, int], orientation: int) -> Box:
    top, left, height, width = box
    if orientation in REVERSES_ROWS:
        top = size[0] - top - height
    if orientation in REVERSES_COLUMNS:
        left = size[1] - left - width
    return top, left, height, width
