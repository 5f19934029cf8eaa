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


def test_a_peer_on_threads_reads_each_record_once(harness):
    seen = []

    def read(share):
        seen.extend(share)
        return harness.Timed(len(share), 1)

    assert harness.on_threads(read, range(7), 3).work == 7
    assert sorted(seen) == list(range(7))


@pytest.fixture
def report(harness, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    report = importlib.import_module("benchmarks.report")
    for page in (report.PAGE, report.README):
        shutil.copy(page, tmp_path)
    for name in ("README", "PAGE", "CHART", "ALL_ROWS", "RESULTS"):
        monkeypatch.setattr(report, name, tmp_path / getattr(report, name).name)
    return report


def publish(report, suite, *rows):
    result = {"title": suite, "about": "", "machine": "a box", "versions": {}, "copy_limit": 1e10}
    rows = [dataclasses.asdict(row) | {"suite": suite} for row in rows]
    report.publish(suite, result | {"rows": rows})


def test_publishing_one_suite_keeps_the_others(harness, report):
    for suite, ours in (("tfrecord", 5e3), ("arrow", 7e3), ("tfrecord", 1.5e3)):
        row = harness.Row(f"{suite} case", ours, "peer", 1e3, target=2, headline=True)
        publish(report, suite, row)
    page, readme, rows = (p.read_text() for p in (report.PAGE, report.README, report.ALL_ROWS))
    assert "| arrow case | 7k records/s | peer | 1k records/s | 7x | 2x |" in rows
    assert "| tfrecord | tfrecord case | peer | 1.5x | 2x | **missed** |" in page
    assert "1 of 2 targets are met" in page and "## Method" in page
    assert "| tfrecord case | peer | 1.5x |\n| arrow case | peer | 7x |" in readme
    assert "| 5x |" not in page + readme + rows
    assert "arrow case" in report.CHART.read_text()


def test_the_summary_has_a_line_for_each_load_and_names_its_misses(harness, report):
    ratios = {"small": 3, "medium": 2.5, "large": 0.5}
    rows = [harness.Row(f"{size}, read", x, "peer", 1, target=1) for size, x in ratios.items()]
    bounds = [harness.Row(f"case {n}", 2, harness.BOUND, n, "s", 1, True) for n in (1, 3)]
    publish(report, "arrow", *rows, *bounds)
    page = report.PAGE.read_text()
    assert "| arrow | read (3 cases) | peer | 0.5x to 3x | 1x | **missed** on large |" in page
    assert "| case 1 | bound of 1 s | 0.5x |" in page and "case 3" not in page


def test_what_did_not_run_is_not_published(harness, report):
    rows = [harness.Row("raced", 4, "peer", 1), harness.Row("lonely", 4, "absent peer", None)]
    publish(report, "arrow", *(dataclasses.replace(r, target=2, headline=True) for r in rows))

    def published():
        return "".join(path.read_text() for path in report.PAGE.parent.iterdir())

    assert "| raced |" in published() and "lonely" not in published()
    report.publish("arrow", None)
    assert "raced" not in published() and not report.CHART.exists()
