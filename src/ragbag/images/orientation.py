"""Turning pixels upright by their EXIF orientation, a number from 1 to 8."""

from __future__ import annotations

from ragbag.schema.dtypes import Array

UPRIGHT = 1
ORIENTATIONS = 1, 2, 3, 4, 5, 6, 7, 8

# The stored pixels are first transposed, and then their rows and columns are reversed.
TRANSPOSES, REVERSES_ROWS, REVERSES_COLUMNS = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in TRANSPOSES else size


def upright_pixels(pixels: Array, orientation: int) -> Array:
    turned = pixels.swapaxes(0, 1) if orientation in TRANSPOSES else pixels
    down, across = (-1 if orientation in each else 1 for each in (REVERSES_ROWS, REVERSES_COLUMNS))
    return turned[::down, ::across].copy()
