"""Shuffled epochs of JPEGs, decoded, cropped and resized to 224 x 224 uint8, in batches of 64.
Random crops are Inception's, with a flip. The pictures are cut from scikit-image's photographs, at
ImageNet's sizes (mostly 500 x 375, a few much larger) and quality 96. Every library reads the same
JPEG bytes. ragbag opens its file anew for each epoch: a TFRecord beside tf.data, a `.beton` beside
FFCV, and Arrow beside SPDL, which has the bytes in memory. ragbag antialiases, and tf.data and SPDL
do not. tf.data decodes only the crop. FFCV is timed after its first epoch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import ragbag as rb
from benchmarks import jobs, photographs
from benchmarks.harness import (
    CPUS,
    FFCV,
    MEDIA,
    Contender,
    Outside,
    Row,
    drain,
    prepared,
    race,
    scaled,
    wanted,
    warm,
)
from benchmarks.peers import tensorflow_images
from benchmarks.photographs import BATCH, CENTRE_FRACTION, SIDE

TITLE = "JPEG"

SPDL = "SPDL, simplejpeg and OpenCV"
RECORDS, DISTINCT = 4096, 256
FIELDS = {
    "random": rb.Image(SIDE, crop="random", flip=True),
    "centre": rb.Image(SIDE, crop="center", fraction=CENTRE_FRACTION),
}


def run() -> Iterator[Row]:
    count = scaled(RECORDS)
    folder = prepared("photographs", lambda path: photographs.save(path, min(count, DISTINCT)))
    records = prepared("photographs.tfrecord", lambda path: _write(folder, path, count))
    arrow = prepared("photographs.arrow", lambda path: _write(folder, path, count))
    with (
        Outside(FFCV, "benchmarks.peers.ffcv_images") as ffcv,
        Outside(MEDIA, "benchmarks.peers.spdl_images") as spdl,
    ):
        beton = records
        if ffcv:
            beton = prepared("photographs.beton", lambda to: ffcv.call("write", folder, to, count))
        warm(records, arrow, beton)
        for crop, field in FIELDS.items():
            if not wanted(case := f"JPEG to {SIDE} x {SIDE}, {crop} crop"):
                continue
            pipeline = tensorflow_images.pipeline(records, crop)
            contenders = {
                "TFRecord": _epochs(records, field),
                "tf.data": functools.partial(drain, pipeline, BATCH, count),
                "beton": _epochs(beton, field),
                "FFCV": ffcv.contender("epoch", beton, crop, CPUS),
            }
            if is_main := crop == "random":
                contenders["Arrow"] = _epochs(arrow, field)
                contenders[SPDL] = spdl.contender("epoch", folder, count, CPUS)
            rates = race(contenders, rounds=3 if is_main else 1)
            if is_main:
                yield Row(case, rates["Arrow"], SPDL, rates[SPDL], target=2, headline=True)
            for ours, peer, target in (("TFRecord", "tf.data", 1.5), ("beton", "FFCV", 1)):
                yield Row(case, rates[ours], peer, rates[peer], target=target if is_main else None)


def _write(folder: Path, path: Path, count: int) -> None:
    jpegs = [jpeg for jpeg, _ in photographs.load(folder)]
    rb.write(path, ({"image": jpegs[n % len(jpegs)], "label": n} for n in range(count)))


def _epochs(path: Path, field: rb.Image) -> Contender:
    return jobs.new_epoch(path, {"fields": {"image": field, "label": None}}, BATCH)
