"""Shuffled epochs over files that TensorFlow wrote, beside the faster of tf.data's ragged and
padded pipelines. A SequenceExample has a label and about 55 steps, each of 8 floats and a token.
ragbag opens the files anew for each epoch. The gzip files hold a quarter of a workload. ragbag's
first epoch starts with an empty cache, so it includes decompressing and indexing; tf.data
decompresses in every epoch, and reads several files in parallel or in turn, whichever is faster."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import ragbag as rb
from benchmarks import jobs, workloads
from benchmarks.harness import CPUS, Row, prepared, race, scaled, wanted, warm
from benchmarks.peers import tensorflow_records as peer
from benchmarks.workloads import BATCH, Varying, Workload

TITLE = "SequenceExample and gzip"

SEQUENCES, FRAME_SIZE, WRITTEN_SEQUENCES = 50_000, 8, 3_000
SEQUENCE_FIELDS = {
    "label": rb.Tensor("int64"),
    "frames": rb.Tensor("float32", (None, FRAME_SIZE), steps=True),
    "tokens": rb.Tensor("int64", (None,), steps=True),
}
GZIP_CASES = (("protein", 8), ("tabular", 8), ("tokens", 8), ("tokens", 1))


def run() -> Iterator[Row]:
    if wanted("SequenceExample, shuffled, padded"):
        yield from _reading_sequences()
    if wanted(case := "SequenceExample, append"):
        records = _sequences(scaled(WRITTEN_SEQUENCES))
        theirs = jobs.writing(lambda path: peer.write_messages(path, map(_message, records)))
        ours = jobs.appending(records, SEQUENCE_FIELDS, ".tfrecord")
        rates = race({"ours": ours, "theirs": theirs})
        yield Row(case, rates["ours"], "TensorFlow", rates["theirs"], target=1)
    for name, files in GZIP_CASES:
        if wanted(case := f"gzip, {name} in {files} file{'s' * (files > 1)}"):
            workload = workloads.make(name, scalars=True)
            yield from _reading_gzip(case, workload.part(0, len(workload) // 4), files)


def _sequences(count: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    lengths = workloads.lognormal_lengths(rng, count, 1, 512, median=40)
    tokens = Varying(rng.integers(workloads.VOCABULARY, size=lengths.sum()), lengths)
    frames = np.split(rng.random((lengths.sum(), FRAME_SIZE), "f4"), tokens.offsets[1:-1])
    columns = {"label": rng.integers(10, size=count), "frames": frames, "tokens": tokens}
    return list(Workload("sequences", columns).records())


def _message(record: dict[str, Any]) -> Any:
    message = tf.train.SequenceExample()
    message.context.feature["label"].int64_list.value.append(record["label"].item())
    frames, tokens = (message.feature_lists.feature_list[n].feature for n in ("frames", "tokens"))
    for frame, token in zip(record["frames"].tolist(), record["tokens"].tolist(), strict=True):
        frames.add().float_list.value.extend(frame)
        tokens.add().int64_list.value.append(token)
    return message


def _parse_sequences(serialized: Any, *, padded: bool) -> Any:
    if padded:
        frames = tf.io.FixedLenSequenceFeature((FRAME_SIZE,), tf.float32)
        tokens = tf.io.FixedLenSequenceFeature((), tf.int64)
    else:
        frames, tokens = tf.io.RaggedFeature(tf.float32), tf.io.RaggedFeature(tf.int64)
    context, steps, _ = tf.io.parse_sequence_example(
        serialized,
        {"label": tf.io.FixedLenFeature((), tf.int64)},
        {"frames": frames, "tokens": tokens},
    )
    return context | steps


def _reading_sequences() -> Iterator[Row]:
    count = scaled(SEQUENCES)
    path = prepared(
        "tfrecord/sequences.tfrecord",
        lambda path: peer.write_messages(path, map(_message, _sequences(count))),
    )
    warm(path)
    ds, size = rb.open(path, fields=SEQUENCE_FIELDS), path.stat().st_size / count
    contenders = {}
    for pad in (False, True):
        parse = functools.partial(_parse_sequences, padded=pad)
        in_order, shuffled = (peer.pipeline([path], parse, size, shuffle=s) for s in (False, True))
        jobs.check_same(rb.Loader(ds, BATCH, pad=pad), in_order, SEQUENCE_FIELDS)
        contenders[f"ours {pad}"] = jobs.new_epoch(path, {"fields": SEQUENCE_FIELDS}, pad=pad)
        contenders[f"theirs {pad}"] = peer.epoch(shuffled, count)
    rates = race(contenders)
    case, best = "SequenceExample, shuffled", max(rates["theirs False"], rates["theirs True"])
    yield Row(case, rates["ours False"], "tf.data", best, target=5)
    yield Row(f"{case}, padded", rates["ours True"], "tf.data", rates["theirs True"], target=5)


def _reading_gzip(case: str, workload: Workload, files: int) -> Iterator[Row]:
    kinds, count = peer.kinds_of(workload), len(workload)

    def write(folder: Path) -> None:
        folder.mkdir()
        for number, part in enumerate(workload.parts(-(-count // files))):
            peer.write(folder / f"{number}.tfrecord.gz", part.records(), kinds, "GZIP")

    folder = prepared(f"tfrecord/{workload.name}-gzip-{files}", write)
    warm(folder)
    pipeline = functools.partial(
        peer.pipeline,
        sorted(folder.iterdir()),
        record_bytes=workload.record_bytes,
        compression="GZIP",
    )
    ds = rb.open(folder, fields=workload.fields)
    jobs.check_epoch(ds, workload)
    theirs = {}
    for pad in {False, workload.is_ragged}:
        parse = peer.parser(workload, kinds, padded=pad)
        in_order = pipeline(parse, shuffle=False)
        jobs.check_same(rb.Loader(ds, BATCH, pad=pad), in_order, workload.columns)
        for reads in {None, CPUS if files > 1 else None}:
            batches = pipeline(parse, shuffle=True, parallel_reads=reads)
            theirs[pad, reads] = peer.epoch(batches, count)
    first = jobs.first_epoch(folder, fields=workload.fields)
    later = jobs.new_epoch(folder, {"fields": workload.fields})
    rates = race({"first": first, "later": later} | theirs)
    best = max(rates[name] for name in theirs)
    yield Row(f"{case}, first epoch", rates["first"], "tf.data", best, target=1.5)
    yield Row(f"{case}, later epochs", rates["later"], "tf.data", best, target=5)
