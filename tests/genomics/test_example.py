import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "personal_genomes.py"


def test_the_example_learns(torch, tmp_path):
    pytest.importorskip("cyvcf2")
    before, after = runpy.run_path(str(EXAMPLE))["main"](tmp_path)
    assert after < before / 3
