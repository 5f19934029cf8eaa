"""FFCV on JPEGs. This runs in FFCV's own interpreter, through `harness.Outside`."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import numpy as np
from ffcv.fields import IntField, RGBImageField, rgb_image
from ffcv.fields.decoders import (
    CenterCropRGBImageDecoder,
    IntDecoder,
    RandomResizedCropRGBImageDecoder,
)
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip
from ffcv.writer import DatasetWriter

from benchmarks import photographs
from benchmarks.harness import Timed, drain
from benchmarks.photographs import BATCH, CENTRE_FRACTION, SIDE


class _Encoded(np.ndarray):
    """Stands in for a JPEG's pixels: FFCV stores only what its own encoder returns."""

    jpeg: Any


def write(folder: str, path: str, count: int) -> None:
    """The very same JPEGs as the other contenders read."""
    images = []
    for jpeg, size in photographs.load(folder):
        images.append(np.broadcast_to(np.uint8(0), (*size, 3)).view(_Encoded))
        images[-1].jpeg = np.frombuffer(jpeg, np.uint8)
    records = [(images[number % len(images)], number) for number in range(count)]
    fields = {"image": RGBImageField("jpg"), "label": IntField()}
    with mock.patch.object(rgb_image, "encode_jpeg", lambda image, quality: image.jpeg):
        DatasetWriter(path, fields, num_workers=1).from_indexed_dataset(records)


@functools.lru_cache(1)
def _loader(path: str, crop: str, workers: int) -> Any:
    if crop == "random":
        steps = [RandomResizedCropRGBImageDecoder((SIDE, SIDE)), RandomHorizontalFlip()]
    else:
        steps = [CenterCropRGBImageDecoder((SIDE, SIDE), CENTRE_FRACTION)]
    pipelines = {"image": steps, "label": [IntDecoder()]}
    order = OrderOption.RANDOM
    loader = Loader(path, BATCH, workers, order=order, pipelines=pipelines, drop_last=False)
    for _ in loader:  # the first epoch compiles the pipeline
        pass
    return loader


def epoch(path: str, crop: str, workers: int) -> Timed:
    loader = _loader(path, crop, workers)
    return drain(loader, BATCH, len(loader.indices))
