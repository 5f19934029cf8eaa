import dataclasses

import numpy as np
import pytest

import ragbag as rb
from ragbag.cli import main


@dataclasses.dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def ragbag(capsys):
    """Runs the command in this process. Anything that would be a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(params=["arrow", "tfrecord"])
def sample(request, tmp_path):
    """100 records. Record i has i + 1 tokens."""
    path = tmp_path / f"sample.{request.param}"
    records = (
        {
            "id": np.int64(i),
            "tokens": np.arange(i + 1, dtype=np.int32),
            "patch": np.full((1 + i % 2, 1 + i % 5), i, np.float16),
            "name": f"n°{i}",
        }
        for i in range(100)
    )
    rb.write(path, records)
    return path


@pytest.fixture
def foreign(tmp_path):
    """A TFRecord that does not describe itself. `x` is ten float16 values as raw bytes."""
    path = tmp_path / "foreign.tfrecord"
    records = [{"x": np.full(10, i / 4, np.float16), "label": i, "a:b/c": "hi"} for i in range(20)]
    rb.write(path, records, describe=False)
    return path
