"""From starting Python to the first shuffled batch of the `tokens` workload in a TFRecord file.
The rows "first ever" and "after ragbag compile" start with no index, as a new container does."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import jobs, workloads
from benchmarks.harness import BOUND, Row, fresh_process, prepared, scratch, wanted, warm

TITLE = "Starting"

OUR_START = """
import sys, ragbag as rb
next(iter(rb.Loader(rb.open(sys.argv[1]), 256, shuffle=True)))
"""
COMPILE = "from ragbag.cli import main; main(['compile'])"
THEIR_START = """
import sys, tensorflow as tf
records = tf.data.TFRecordDataset(sys.argv[1]).shuffle(10_000).batch(256)
features = {"tokens": tf.io.RaggedFeature(tf.int64)}
next(iter(records.map(lambda batch: tf.io.parse_example(batch, features))))
"""


def run() -> Iterator[Row]:
    warm(path := prepared("training-tokens.tfrecord", workloads.make("tokens").write))
    with scratch() as kernels:

        def start() -> float:
            return fresh_process(OUR_START, path, NUMBA_CACHE_DIR=kernels)[0]

        if wanted(case := "import and first batch"):
            with jobs.empty_cache():
                first, *later = (start() for _ in range(4))
            theirs = min(fresh_process(THEIR_START, path)[0] for _ in range(2))
            yield Row(case, min(later), "tf.data", theirs, "s", 1, smaller_is_better=True)
            yield Row(f"{case}, first ever", first, BOUND, 15, "s", 1, smaller_is_better=True)
        if wanted(case := "first batch after ragbag compile"):
            fresh_process(COMPILE, NUMBA_CACHE_DIR=kernels)
            with jobs.empty_cache():
                yield Row(case, start(), BOUND, 1, "s", target=1, smaller_is_better=True)
