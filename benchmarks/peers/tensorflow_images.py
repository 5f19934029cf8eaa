"""tf.data on JPEGs, decoding only the crop, as TensorFlow's own ImageNet pipelines do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmarks.photographs import BATCH, CENTRE_FRACTION, SIDE

SHUFFLE_RECORDS = 256
FEATURES = {
    "image": tf.io.FixedLenFeature((), tf.string),
    "label": tf.io.FixedLenFeature((), tf.int64),
}


def _random_box(shape: Any) -> Any:
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros((1, 0, 4)),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return tf.concat([corner[:2], size[:2]], 0)


def _centre_box(shape: Any) -> Any:
    side = tf.cast(CENTRE_FRACTION * tf.cast(tf.reduce_min(shape[:2]), tf.float32), tf.int32)
    return tf.concat([(shape[:2] - side) // 2, [side, side]], 0)


def pipeline(path: Path, crop: str) -> Any:
    def parse(serialized: Any) -> Any:
        record = tf.io.parse_single_example(serialized, FEATURES)
        shape = tf.io.extract_jpeg_shape(record["image"])
        box = _random_box(shape) if crop == "random" else _centre_box(shape)
        pixels = tf.io.decode_and_crop_jpeg(record["image"], box, channels=3)
        pixels = tf.cast(tf.image.resize(pixels, (SIDE, SIDE)), tf.uint8)
        if crop == "random":
            pixels = tf.image.random_flip_left_right(pixels)
        return record | {"image": pixels}

    records = tf.data.TFRecordDataset(str(path)).shuffle(SHUFFLE_RECORDS)
    decoded = records.map(parse, tf.data.AUTOTUNE, deterministic=False)
    return decoded.batch(BATCH).prefetch(tf.data.AUTOTUNE)
