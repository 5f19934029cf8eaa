"""SPDL's threads with simplejpeg and OpenCV, which are twice as fast as its own decoder.

This runs in SPDL's interpreter, through `harness.Outside`.
"""

from __future__ import annotations

import random
import time
from typing import Any

import cv2
import numpy as np
import simplejpeg
from spdl.pipeline import PipelineBuilder

from benchmarks import photographs
from benchmarks.harness import Timed, drain
from benchmarks.photographs import BATCH, SIDE


def _crop_into(target: Any, jpeg: bytes) -> None:
    """The picture is decoded at the smallest scale that leaves its crop at least the final size."""
    height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
    left, top, right, bottom = photographs.random_box(width, height)
    factor = next((n for n in (8, 4, 2) if min(right - left, bottom - top) >= n * SIDE), 1)
    least = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
    pixels = simplejpeg.decode_jpeg(jpeg, fastdct=True, fastupsample=True, **least)
    crop = pixels[top // factor : bottom // factor, left // factor : right // factor]
    cv2.resize(crop, (SIDE, SIDE), target, interpolation=cv2.INTER_LINEAR)
    if random.random() < 0.5:
        cv2.flip(target, 1, target)


def epoch(folder: str, count: int, threads: int) -> Timed:
    """From bytes that are already in memory, a whole batch to each call."""
    cv2.setNumThreads(1)
    jpegs = [jpeg for jpeg, _ in photographs.load(folder)]

    def decode(numbers: Any) -> Any:
        batch = np.empty((len(numbers), SIDE, SIDE, 3), np.uint8)
        for target, number in zip(batch, numbers, strict=True):
            _crop_into(target, jpegs[number % len(jpegs)])
        return batch, numbers

    order = np.split(np.random.default_rng().permutation(count), range(BATCH, count, BATCH))
    steps = PipelineBuilder().add_source(order).pipe(decode, concurrency=threads).add_sink(3)
    pipeline = steps.build(num_threads=threads)
    start = time.perf_counter()
    with pipeline.auto_stop():
        return Timed(drain(pipeline, BATCH, count).work, time.perf_counter() - start)
