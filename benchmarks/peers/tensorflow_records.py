"""TFRecord the TensorFlow way: its writer, and a tuned tf.data pipeline."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.harness import CPUS, Contender, drain
from benchmarks.workloads import BATCH, Varying, Workload

SHUFFLE_RECORDS = 10_000
PREFETCH_BATCHES = 4
SMALL_RECORD_BYTES = 1024

LIST_KINDS = {np.dtype(np.float32): "float_list", np.dtype(np.int64): "int64_list"}


def kinds_of(workload: Workload, raw: Collection[str] = ()) -> dict[str, str]:
    """How each column is stored: a native list, "text", or "raw" bytes, which `raw` forces."""
    kinds = {
        name: "text" if isinstance(column, list) else LIST_KINDS.get(column.dtype, "raw")
        for name, column in workload.columns.items()
    }
    return kinds | dict.fromkeys(raw, "raw")


def example_of(record: dict[str, Any], kinds: dict[str, str]) -> Any:
    """Filled in place, which is much faster than nesting constructors."""
    example = tf.train.Example()
    features = example.features.feature
    for name, value in record.items():
        kind = kinds[name]
        if kind == "raw":
            features[name].bytes_list.value.append(value.tobytes())
        elif kind == "text":
            features[name].bytes_list.value.append(value.encode())
        elif value.ndim:
            getattr(features[name], kind).value.extend(value.ravel().tolist())
        else:
            getattr(features[name], kind).value.append(value.item())
    return example


def write_messages(path: Path, messages: Iterable[Any], compression: str = "") -> int:
    count = 0
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for message in messages:
            writer.write(message.SerializeToString())
            count += 1
    return count


def write(path: Path, records: Iterable[Any], kinds: dict[str, str], compression: str = "") -> int:
    return write_messages(path, (example_of(record, kinds) for record in records), compression)


def parser(workload: Workload, kinds: dict[str, str], *, padded: bool) -> Callable[[Any], Any]:
    """A function from a batch of serialized Examples to tensors."""
    description = {}
    for name, column in workload.columns.items():
        if kinds[name] in ("raw", "text"):
            description[name] = tf.io.FixedLenFeature((), tf.string)
        elif isinstance(column, Varying):
            description[name] = tf.io.RaggedFeature(tf.as_dtype(column.dtype))
        else:
            description[name] = tf.io.FixedLenFeature(column.shape[1:], tf.as_dtype(column.dtype))

    def parse(serialized: Any) -> Any:
        batch = tf.io.parse_example(serialized, description)
        for name, column in workload.columns.items():
            if kinds[name] == "raw":
                batch[name] = _decode(batch[name], column, padded=padded)
            elif padded and isinstance(column, Varying):
                batch[name] = batch[name].to_tensor()
        return batch

    return parse


def _decode(strings: Any, column: Any, *, padded: bool) -> Any:
    """Raw values, a whole batch to each operation."""
    dtype = tf.as_dtype(column.dtype)
    readable = tf.int64 if dtype == tf.uint64 else dtype  # decode_raw has no uint64

    def decode(data: Any, **options: Any) -> Any:
        return tf.bitcast(tf.io.decode_raw(data, readable, **options), dtype)

    if not isinstance(column, Varying):
        return tf.reshape(decode(strings), (-1, *column.shape[1:]))
    sizes = tf.strings.length(strings)
    if not padded:
        values = decode(tf.strings.reduce_join(strings))
        return tf.RaggedTensor.from_row_lengths(values, sizes // dtype.size, validate=False)
    if column.fixed:  # each row of a record is padded by itself
        (rows,) = column.fixed
        sizes //= rows
        pieces = [tf.strings.substr(strings, row * sizes, sizes) for row in range(rows)]
        strings = tf.stack(pieces, axis=1)
    return decode(strings, fixed_length=tf.reduce_max(sizes))


def pipeline(
    paths: Sequence[Path],
    parse: Callable[[Any], Any],
    record_bytes: float,
    *,
    shuffle: bool,
    batch_size: int = BATCH,
    compression: str = "",
    parallel_reads: int | None = None,
) -> Any:
    """Batch and then parse, with threads and buffers fixed: AUTOTUNE is slower."""
    records = tf.data.TFRecordDataset(
        list(map(str, paths)),
        compression,
        buffer_size=8 * 2**20 if record_bytes < SMALL_RECORD_BYTES else 256 * 2**10,
        num_parallel_reads=parallel_reads,
    )
    if shuffle:
        records = records.shuffle(SHUFFLE_RECORDS)
    options = tf.data.Options()
    options.autotune.enabled = False
    batches = records.batch(batch_size).map(parse, CPUS, deterministic=not shuffle)
    return batches.prefetch(PREFETCH_BATCHES).with_options(options)


def epoch(batches: Any, count: int) -> Contender:
    """A whole epoch: in a part of one, the shuffle buffer would count for or against tf.data."""
    return lambda: drain(batches, BATCH, count)
