"""Files that other projects wrote, against what TensorFlow reads from them."""

import hashlib
import json

import numpy as np
import pytest
from support import assert_same

import ragbag as rb

TF_COMPRESSION = {"none": "", "gzip": "GZIP", "zlib": "ZLIB"}


@pytest.fixture(scope="module")
def files(shared):
    expected = json.loads((shared / "tfrecord/expected.json").read_text())
    return {shared / "tfrecord" / name: facts for name, facts in expected.items()}


def sha256(parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()


def listed(value):
    """A Feature's values, each as bytes."""
    if isinstance(value, np.ndarray | np.generic):
        return [item.tobytes() for item in value.ravel()]
    return [value] if isinstance(value, bytes) else value


def check_features(features, facts):
    assert sha256(value for values in features for value in values) == facts["sha256"]
    assert sum(map(len, features)) == facts["total_values"]
    if len(features) == facts.get("total_steps", facts["records_present"]):
        assert (
            sha256([np.array([len(values) for values in features], "<i8")])
            == facts["lengths_sha256"]
        )


def check_dataset(dataset, facts):
    records = list(dataset)
    assert len(records) == facts["records"]
    assert dataset.schema.keys() == facts["features"].keys() | facts.get("feature_lists", {}).keys()
    for name, feature in facts["features"].items():
        check_features([listed(record[name]) for record in records], feature)
    for name, feature in facts.get("feature_lists", {}).items():
        steps = [step for record in records for step in record[name]]
        assert len(steps) == feature["total_steps"]
        check_features(list(map(listed, steps)), feature)


def test_every_payload(files):
    for path, facts in files.items():
        payloads = rb.open(path, raw=True)[:]["record"]
        assert (len(payloads), sha256(payloads)) == (facts["records"], facts["sha256"]), path


def test_every_feature(files):
    for path, facts in files.items():
        if facts["kind"] != "other":
            check_dataset(rb.open(path), facts)


def test_other_messages_are_never_read_as_examples(files):
    for path, facts in files.items():
        if facts["kind"] == "other" and facts["records"]:
            with pytest.raises(rb.SchemaError, match="raw=True"):
                rb.open(path)


def parse_with_tensorflow(tf, path, compression, facts):
    """With the strictest description that fits the original: fixed where it is, else variable."""
    dtypes = {"bytes": tf.string, "float": tf.float32, "int64": tf.int64}

    def describe(feature):
        dtype, values = dtypes.get(feature["kind"], tf.int64), feature["total_values"]
        is_scalar = values + feature.get("records_no_kind", 0) == facts["records"]
        if is_scalar and facts["kind"] == "example":
            return tf.io.FixedLenFeature((), dtype, default_value="" if dtype == tf.string else -1)
        return tf.io.VarLenFeature(dtype)

    (records,) = tf.data.TFRecordDataset(str(path), compression).batch(10**4)
    context, lists = (
        {n: describe(f) for n, f in facts.get(part, {}).items()}
        for part in ("features", "feature_lists")
    )
    parsed = (
        tf.io.parse_sequence_example(records, context, lists)
        if lists
        else tf.io.parse_example(records, context)
    )
    return [part.numpy().tolist() for part in tf.nest.flatten(parsed, expand_composites=True)]


def test_a_trip_through_arrow_changes_nothing_for_tensorflow(files, tf, tmp_path):
    middle, back = tmp_path / "middle.arrow", tmp_path / "back.tfrecord"
    for path, facts in files.items():
        raw = facts["kind"] == "other"
        original = rb.open(path, raw=raw)
        rb.write(middle, original, overwrite=True)
        rb.write(back, rb.open(middle), overwrite=True)
        assert_same([dict(r) for r in rb.open(back)], [dict(r) for r in original])
        if not raw:
            compression = TF_COMPRESSION[facts["compression"]]
            expected = parse_with_tensorflow(tf, path, compression, facts)
            np.testing.assert_equal(parse_with_tensorflow(tf, back, "", facts), expected)


def test_declaring_real_raw_features(shared):
    fields = {"subreads/encoded": rb.Tensor("float32", "subreads/shape"), "subreads/shape": None}
    batch = rb.open(shared / "tfrecord/deepconsensus_eval.tfrecord.gz", fields)[:]
    assert batch["subreads/encoded"].shape == (65, *batch["subreads/shape"][0])
