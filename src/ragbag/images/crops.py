"""Which part of each image is wanted, and whether it is mirrored."""

from __future__ import annotations

import itertools

import numpy as np

from ragbag.schema import Image
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Request

STREAM = 0
"""Shared by all image fields, so that a picture and its mask are cropped and flipped alike."""

ATTEMPTS = 10
FLIP, TOP, LEFT = range(3)
AREAS, RATIOS = slice(3, 3 + ATTEMPTS), slice(3 + ATTEMPTS, None)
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


def choose_crops(field: Image, sizes: Int64Array, draws: Array) -> Int64Array:
    """(top, left, height, width) in images of the given (height, width)."""
    if field.crop is None:
        return np.hstack([np.zeros_like(sizes), sizes])
    if field.crop == "center":
        return _centred(sizes, field.size[1] / field.size[0], field.fraction)
    return _random(field, sizes, draws)


def _centred(sizes: Int64Array, ratio: float | Array, fraction: float) -> Int64Array:
    heights = fraction * np.minimum(sizes[:, 0], sizes[:, 1] / ratio)
    extents = np.rint(np.stack([heights, heights * ratio], 1)).astype(np.int64).clip(1, sizes)
    return np.hstack([(sizes - extents) // 2, extents])


def _random(field: Image, sizes: Int64Array, draws: Array) -> Int64Array:
    """Inception's crop: the first of several tries that fits, or else a centred one."""
    areas = sizes.prod(1, keepdims=True) * _between(*field.scale, draws[:, AREAS])
    narrowest, widest = np.log(field.ratio)
    ratios = np.exp(_between(narrowest, widest, draws[:, RATIOS]))
    tries = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], 2)))
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(2)
    extents = tries[np.arange(len(sizes)), fits.argmax(1)]
    corners = draws[:, [TOP, LEFT]] * (sizes - extents + 1)
    crops = np.hstack([corners, extents]).astype(np.int64)
    if (missed := ~fits.any(1)).any():
        ratios = np.clip(sizes[missed, 1] / sizes[missed, 0], *field.ratio)
        crops[missed] = _centred(sizes[missed], ratios, 1.0)
    return crops


def _between(low: float, high: float, draws: Array) -> Array:
    return low + (high - low) * draws
