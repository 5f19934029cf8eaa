"""Pass float16 values through TFRecord files, from TensorFlow and to it, with no bit changed."""

import tempfile

import numpy as np
import tensorflow as tf

import ragbag as rb

values = np.arange(2**16, dtype=np.uint16).view(np.float16)  # every bit pattern

with tempfile.TemporaryDirectory() as folder:
    with tf.io.TFRecordWriter(f"{folder}/theirs.tfrecord") as writer:
        example = tf.train.Example()
        example.features.feature["x"].bytes_list.value.append(values.tobytes())
        writer.write(example.SerializeToString())
    dataset = rb.open(f"{folder}/theirs.tfrecord", fields={"x": rb.Tensor("float16", (None,))})
    print("TensorFlow to ragbag:", dataset[0]["x"].tobytes() == values.tobytes())

    rb.write(f"{folder}/ours.tfrecord", [{"x": values}])
    (record,) = tf.data.TFRecordDataset(f"{folder}/ours.tfrecord")
    raw = tf.io.parse_single_example(record, {"x": tf.io.FixedLenFeature((), tf.string)})["x"]
    decoded = tf.io.decode_raw(raw, tf.float16).numpy()
    print("ragbag to TensorFlow:", decoded.tobytes() == values.tobytes())
