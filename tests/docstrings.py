"""Checks of what `help()` shows for a public name."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import ragbag as rb


def check_arguments(value):
    """The docstring explains each argument, and no others."""
    section = re.search(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(value), re.MULTILINE)
    entries = re.findall(r"^    ([\w, ]+): \S", section[1] if section else "", re.MULTILINE)
    explained = {name for entry in entries for name in entry.split(", ")}
    assert explained == set(inspect.signature(value).parameters) - {"self"}


def run_examples(value):
    """The docstring has an example, which prints what it shows."""
    names, report = {"rb": rb, "np": np, "Path": Path}, []
    test = doctest.DocTestParser().get_doctest(value.__doc__, names, value.__name__, None, None)
    assert test.examples, f"{value.__name__} has no example"
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    runner.run(test, out=report.append)
    if re.search("MissingExtraError|ModuleNotFoundError", "".join(report)):
        pytest.skip("needs an extra")
    assert not report, "".join(report)
