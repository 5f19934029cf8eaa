"""The instruments, not the speed: what a row claims, and what publishing keeps."""

import dataclasses
import importlib
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.harness")


def test_a_ratio_above_one_always_favours_ragbag(harness):
    rate = harness.Row("rate", 30, "peer", 10, target=5)
    time = harness.Row("time", 2, "peer", 8, target=4, smaller_is_better=True)
    absent = harness.Row("absent", 30, "peer", None, target=5)
    assert [row.ratio for row in (rate, time, absent)] == [3, 4, None]
    assert [row.is_missed for row in (rate, time, absent)] == [True, False, False]
    assert harness.geometric_mean("mean", [rate, absent], 1).ratio is None


def test_contenders_take_turns_and_the_best_round_counts(harness):
    turns, seconds = [], iter([4, 1, 2, 5, 8, 10])

    def contender(name):
        return lambda: turns.append(name) or harness.Timed(8, next(seconds))

    rates = harness.race({"a": contender("a"), "absent": None, "b": contender("b")})
    assert turns == ["a", "b"] * 3
    assert rates == {"a": 4, "absent": None, "b": 8}


def test_a_short_last_batch_is_not_overcounted(harness):
    assert harness.drain(range(4), 256, 1000).work == 1000
    assert harness.drain(range(4), 256, 1000, skip=1).work == 744


def test_a_peer_in_another_interpreter(harness, monkeypatch):
    monkeypatch.delenv("PEER_PYTHON", raising=False)
    assert harness.Outside("PEER_PYTHON", "math").contender("hypot") is None
    monkeypatch.setenv("PEER_PYTHON", sys.executable)
    with harness.Outside("PEER_PYTHON", "math") as peer:
        assert peer.call("hypot", 3, 4) == 5
        with pytest.raises(RuntimeError, match=r"math\.sqrt failed"):
            peer.call("sqrt", -1)


def test_publishing_one_suite_keeps_the_others(harness, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    report = importlib.import_module("benchmarks.report")
    page = Path(shutil.copy(report.PAGE, tmp_path))
    for name in ("PAGE", "CHART", "RESULTS"):
        monkeypatch.setattr(report, name, tmp_path / getattr(report, name).name)

    def publish(suite, ours):
        row = harness.Row(f"{suite} case", ours, "peer", 1e3, target=2, headline=True, suite=suite)
        result = {"title": suite, "about": "", "machine": "", "versions": {}, "copy_limit": 1e10}
        report.publish(suite, result | {"rows": [dataclasses.asdict(row)]})

    publish("tfrecord", 5e3)
    publish("arrow", 7e3)
    publish("tfrecord", 1.5e3)
    text = page.read_text()
    assert "| arrow case | 7k records/s | peer | 1k records/s | 7x | 2x |" in text
    assert "| 1.5x | 2x **missed** |" in text and "| 5x |" not in text
    assert "1 are met and 1 missed" in text and "## Method" in text
    assert "arrow case" in report.CHART.read_text()
