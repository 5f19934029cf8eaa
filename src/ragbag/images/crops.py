"""Which part of each image is wanted, and whether it is mirrored."""

from __future__ import annotations

import itertools

import numpy as np

from ragbag.images.kernels.boxes import DRAWS, FLIP, centre_boxes, random_boxes
from ragbag.kernels.memory import address_of
from ragbag.schema import Image
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.source import Request

STREAM = 0
"""Shared by all image fields, so that a picture and its mask are cropped and flipped alike."""


def draw_numbers(field: Image, request: Request) -> Array:
    """A row of uniform numbers for each image. Each batch draws its own, wherever it is read."""
    draws = np.empty((request.bounds[-1], DRAWS if field.is_random else 0))
    if field.is_random:
        for batch, (start, stop) in enumerate(itertools.pairwise(request.bounds)):
            request.rng(batch, STREAM).random(out=draws[start:stop])
    return draws


def choose_flips(field: Image, draws: Array) -> Array:
    return draws[:, FLIP] < 0.5 if field.flip else np.zeros(len(draws), bool)


def choose_crops(field: Image, sizes: Int64Array, draws: Array) -> Int64Array:
    """(top, left, height, width) in images of the given (height, width)."""
    boxes = np.empty((len(sizes), 4), np.int64)
    tables = address_of(boxes), address_of(sizes), len(sizes)
    if field.crop is None:
        boxes[:, :2], boxes[:, 2:] = 0, sizes
    elif field.crop == "center":
        centre_boxes(*tables, field.size[1] / field.size[0], field.fraction)
    else:
        random_boxes(*tables, address_of(draws), *field.scale, *field.ratio)
    return boxes
