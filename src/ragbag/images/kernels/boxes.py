"""Choosing the box that is cropped from each picture.

These are kernels because NumPy would give up the GIL at each of some thirty steps, and plain Python
would hold it for too long. A table of sizes has a height and a width for each picture, and a table
of boxes has a top, a left, a height and a width.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from ragbag.kernels.jit import gil_kernel, inline
from ragbag.kernels.memory import WORD, set_word, word_at

Box: TypeAlias = tuple[int, int, int, int]

# What each of a picture's uniform random numbers is for.
ATTEMPTS = 10
FLIP, TOP, LEFT = range(3)
AREAS, RATIOS = 3, 3 + ATTEMPTS
DRAWS = 3 + 2 * ATTEMPTS


@gil_kernel
def centre_boxes(boxes: int, sizes: int, count: int, ratio: float, fraction: float) -> None:
    for number in range(count):
        rows, columns = word_at(sizes, 2 * number), word_at(sizes, 2 * number + 1)
        _set_box(boxes, number, _centred(rows, columns, ratio, fraction))


@gil_kernel
def random_boxes(
    boxes: int,
    sizes: int,
    count: int,
    draws: int,
    least_area: float,
    most_area: float,
    narrowest: float,
    widest: float,
) -> None:
    """Inception's crop: the first of several tries that fits, or else a centred one."""
    least_log, most_log = math.log(narrowest), math.log(widest)
    for number in range(count):
        rows, columns = word_at(sizes, 2 * number), word_at(sizes, 2 * number + 1)
        own = draws + number * DRAWS * WORD
        box = _centred(rows, columns, min(max(columns / rows, narrowest), widest), 1.0)
        for attempt in range(ATTEMPTS):
            area = rows * columns * _between(least_area, most_area, own, AREAS + attempt)
            ratio = math.exp(_between(least_log, most_log, own, RATIOS + attempt))
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                top = _between(0.0, rows - height + 1.0, own, TOP)
                left = _between(0.0, columns - width + 1.0, own, LEFT)
                box = int(top), int(left), height, width
                break
        _set_box(boxes, number, box)


@inline
def _between(least: float, most: float, draws: int, index: int) -> float:
    return least + (most - least) * float(np.int64(word_at(draws, index)).view(np.float64))


@inline
def _centred(rows: int, columns: int, ratio: float, fraction: float) -> Box:
    side = fraction * min(rows, columns / ratio)
    height, width = min(max(round(side), 1), rows), min(max(round(side * ratio), 1), columns)
    return (rows - height) // 2, (columns - width) // 2, height, width


@inline
def _set_box(boxes: int, number: int, box: Box) -> None:
    for member in range(4):
        set_word(boxes, 4 * number + member, box[member])
