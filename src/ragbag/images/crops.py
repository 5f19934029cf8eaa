"""Which part of each image is wanted, and whether it is mirrored."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ragbag.schema import Image
from ragbag.schema.dtypes import Array
from ragbag.source import Request

Box: TypeAlias = tuple[int, int, int, int]
"""Top, left, height and width."""

STREAM = 0
"""Shared by all image fields, so that a picture and its mask are cropped and flipped alike."""

ATTEMPTS = 10
FLIP, TOP, LEFT = range(3)
AREAS, RATIOS = 3, 3 + ATTEMPTS
DRAWS = 3 + 2 * ATTEMPTS


def draw_numbers(field: Image, request: Request) -> Array:
    """A row of uniform numbers for each image. Each batch draws its own, wherever it is read."""
    draws = np.empty((request.bounds[-1], DRAWS if field.is_random else 0))
    if field.is_random:
        for batch, (start, stop) in enumerate(itertools.pairwise(request.bounds)):
            request.rng(batch, STREAM).random(out=draws[start:stop])
    return draws


def choose_flips(field: Image, draws: Array) -> list[bool]:
    flips: list[bool] = (draws[:, FLIP] < 0.5).tolist() if field.flip else [False] * len(draws)
    return flips


def choose_crops(field: Image, sizes: Sequence[tuple[int, int]], draws: Array) -> list[Box]:
    """A box in each of the images, whose heights and widths are given.

    This is plain Python because NumPy would give up the GIL at each of some thirty steps, and a
    loader's thread may wait milliseconds to have it again.
    """
    if field.crop is None:
        return [(0, 0, height, width) for height, width in sizes]
    if field.crop == "center":
        ratio = field.size[1] / field.size[0]
        return [_centred(height, width, ratio, field.fraction) for height, width in sizes]
    pairs = zip(sizes, draws.tolist(), strict=True)
    return [_random(field, height, width, numbers) for (height, width), numbers in pairs]


def _centred(rows: int, columns: int, ratio: float, fraction: float) -> Box:
    side = fraction * min(rows, columns / ratio)
    height, width = min(max(round(side), 1), rows), min(max(round(side * ratio), 1), columns)
    return (rows - height) // 2, (columns - width) // 2, height, width


def _random(field: Image, rows: int, columns: int, draws: list[float]) -> Box:
    """Inception's crop: the first of several tries that fits, or else a centred one."""
    (least, most), (narrowest, widest) = field.scale, map(math.log, field.ratio)
    for attempt in range(ATTEMPTS):
        area = rows * columns * (least + (most - least) * draws[AREAS + attempt])
        ratio = math.exp(narrowest + (widest - narrowest) * draws[RATIOS + attempt])
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < height <= rows and 0 < width <= columns:
            top, left = draws[TOP] * (rows - height + 1), draws[LEFT] * (columns - width + 1)
            return int(top), int(left), height, width
    return _centred(rows, columns, min(max(columns / rows, field.ratio[0]), field.ratio[1]), 1.0)
