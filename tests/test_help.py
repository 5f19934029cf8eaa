"""`help()` on each public name explains every argument, and shows an example that runs."""

import doctest
import inspect
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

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
def test_every_argument_is_explained(name):
    value = PUBLIC[name]
    is_made_by_ragbag = name.endswith(("Error", "Report"))
    arguments = set() if is_made_by_ragbag else set(inspect.signature(value).parameters)
    section = re.search(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(value), re.MULTILINE)
    entries = re.findall(r"^    ([\w, ]+): \S", section[1] if section else "", re.MULTILINE)
    assert {each for entry in entries for each in entry.split(", ")} == arguments - {"self"}


def run_examples(name, value):
    names, report = {"rb": rb, "np": np, "Path": Path}, []
    test = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None)
    assert test.examples, f"{name} has no example"
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    runner.run(test, out=report.append)
    if re.search("MissingExtraError|ModuleNotFoundError", "".join(report)):
        pytest.skip("needs an extra")
    assert not report, "".join(report)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name.startswith("rb.genomics"):
        run_examples("rb.genomics", rb.genomics)
    with mock.patch.dict(USERS_FORMATS):
        run_examples(name, PUBLIC[name])
