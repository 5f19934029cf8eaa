"""`help()` on each public name explains every argument, and shows an example that runs.

The names of `rb.ray` are checked in ray_data/test_ray.py, which has a cluster to run them on.
"""

import inspect
from unittest import mock

import pytest
from docstrings import check_arguments, run_examples

import ragbag as rb
from ragbag.reader.format import USERS_FORMATS
from ragbag.schema import Field

NOT_IN_THE_MANUAL = {
    "Dataset.batches",
    "Pad.round_up",
    "Ragged.box",
    "Ragged.measure",
    "Ragged.rows",
    "Ragged.unchecked",
    "Report.add",
}
"""Methods that only ragbag's own modules call. So are all those of the fields."""


def public_names():
    for prefix, module in (("rb", rb), ("rb.genomics", rb.genomics)):
        for name in module.__all__:
            yield f"{prefix}.{name}", (value := getattr(module, name))
            if inspect.isclass(value) and not issubclass(value, Field | Exception):
                for member, method in inspect.getmembers(value, inspect.isroutine):
                    if member[0] != "_" and f"{name}.{member}" not in NOT_IN_THE_MANUAL:
                        yield f"{prefix}.{name}.{member}", method


PUBLIC = dict(public_names())


@pytest.mark.parametrize("name", PUBLIC)
def test_help(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not name.endswith(("Error", "Report")):  # only ragbag makes these
        check_arguments(PUBLIC[name])
    if name.startswith("rb.genomics"):
        run_examples(rb.genomics)
    with mock.patch.dict(USERS_FORMATS):
        run_examples(PUBLIC[name])


def test_help_of_the_trainer(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    check_arguments(rb.transformers.Trainer)
    run_examples(rb.transformers.Trainer)
