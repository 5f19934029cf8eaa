import runpy
from pathlib import Path

import pytest

pytest.importorskip("pysam")


def run(name, folder):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"](folder)


def test_personal_genomes_learns(torch, tmp_path):
    before, after = run("personal_genomes.py", tmp_path)
    assert after < before / 3


def test_binned_tracks_learns(torch, tmp_path):
    pytest.importorskip("pybigtools")
    assert run("binned_tracks.py", tmp_path) > 0.7


def test_score_variants(torch, tmp_path):
    assert [change for _, change in run("score_variants.py", tmp_path)] == [0, 0, -1, 1, -1]
