import json
import shlex

import numpy as np
import pytest

import ragbag as rb
from ragbag.cli import lengths


def line_starting(text, start):
    (line,) = (line.strip() for line in text.splitlines() if line.strip().startswith(start))
    return line


def test_json_has_records_schema_size_and_percentiles(ragbag, sample):
    report = json.loads(ragbag("info", sample, "--json").out)
    assert report["records"] == 100
    assert report["bytes"] == sample.stat().st_size
    assert report["files"][0]["format"] == sample.suffix[1:]
    assert report["schema"] == {
        "id": "int64",
        "tokens": "int32[?]",
        "patch": "float16[?,?]",
        "name": "text",
    }
    figures = {"min": 1, "p50": 50, "p90": 90, "p99": 99, "max": 100, "mean": 50.5}
    assert report["lengths"]["tokens"] == [{"of": "axis 0", "records": 100, **figures}]
    assert [axis["max"] for axis in report["lengths"]["patch"]] == [2, 5]
    assert report["lengths"]["name"][0]["max"] == len("n°99".encode())
    assert report["hints"] == {}


def test_many_fields_are_measured_in_one_pass_with_the_same_result(ragbag, sample, monkeypatch):
    one_by_one = json.loads(ragbag("info", sample, "--json").out)["lengths"]
    monkeypatch.setattr(lengths, "MOST_PASSES", 1)
    assert json.loads(ragbag("info", sample, "--json").out)["lengths"] == one_by_one


def test_text_has_the_same_facts(ragbag, sample):
    out = ragbag("info", sample).out
    assert line_starting(out, "records").split() == ["records", "100"]
    assert line_starting(out, "tokens").split()[1:] == [
        "int32[?]",
        "axis",
        "0",
        "1",
        "50",
        "90",
        "99",
        "100",
    ]
    assert "sample of" not in out


def test_says_when_lengths_are_from_a_sample(ragbag, sample, monkeypatch):
    monkeypatch.setattr(lengths, "MAX_SAMPLE", 30)
    assert "sample of at least 30 records" in ragbag("info", sample).out


def test_both_lines_to_paste_work(ragbag, foreign):
    out = ragbag("info", foreign).out
    assert "float16[10]" in out and "float32[5]" in out and "float64" not in out
    fields = eval(line_starting(out, "fields=").removeprefix("fields="), {"rb": rb})
    assert fields == {"x": rb.Tensor("float32", (5,)), "label": None, "a:b/c": rb.Text()}
    assert rb.open(foreign, fields)[0]["a:b/c"] == "hi"
    options = shlex.split(line_starting(out, "--field"))
    report = json.loads(ragbag("info", foreign, "--json", *options).out)
    assert report["schema"] == {"x": "float32[5]", "label": "int64", "a:b/c": "text"}
    assert report["hints"] == {}


def test_the_line_to_paste_keeps_what_was_declared(ragbag, foreign):
    out = ragbag("info", foreign, "-f", "x:float16[10]").out
    assert "'x': rb.Tensor('float16', (10,))" in line_starting(out, "fields=")


def test_other_messages_are_shown_raw_with_the_reason(ragbag, shared):
    result = ragbag("info", shared / "tfrecord" / "nucleus_variants.tfrecord")
    assert result.code == 0
    assert "raw records" in result.out and "not a tf.train.Example" in result.out


def test_every_shared_file_is_described(ragbag, shared):
    expected = json.loads((shared / "tfrecord" / "expected.json").read_text())
    assert len(expected) > 20
    for name, facts in expected.items():
        path = shared / "tfrecord" / name
        report = json.loads(ragbag("info", path, "--json").out)
        assert report["records"] == facts["records"], name
        assert report["schema"] or not facts["records"], name
        for command in (["info"], ["head", "-n1"], ["head", "-n1", "--json"], ["verify"]):
            assert ragbag(*command, path).code == 0, (command, name)


@pytest.mark.parametrize("suffix", ["arrow", "tfrecord"])
def test_no_records(ragbag, tmp_path, suffix):
    rb.write(path := tmp_path / f"none.{suffix}", [], {"x": rb.Tensor("int8", (None,))})
    assert line_starting(ragbag("info", path).out, "records").split() == ["records", "0"]
    assert "has 0 records" in ragbag("head", path).err
    assert ragbag("verify", path).code == 0
    assert "nothing to time" in ragbag("bench", path).err


def test_metadata_is_shown(ragbag, tmp_path):
    rb.write(path := tmp_path / "m.arrow", {"x": np.arange(3)}, metadata={"source": "lab"})
    assert '{"source": "lab"}' in ragbag("info", path).out
