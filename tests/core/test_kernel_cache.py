"""Compiled kernels are found by the content of what they compile in, and by nothing else."""

import enum
import os
import shutil
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from support import run_python

from ragbag.kernels.cache import CachedKernel
from ragbag.kernels.fingerprint import Fingerprints

SETTINGS = """
    import numpy as np
    from typing import NamedTuple
    from ragbag.kernels.jit import inline
    from ragbag.kernels.memory import I64, operation, struct

    LIMIT, UNUSED = 1000, 5
    TABLE = np.arange(2000)
    PAIR, pair_at = struct("left", "right")

    class Range(NamedTuple):
        low: int
        high: int

    @operation(1)
    def doubled(builder, value):
        return builder.mul(value, I64(2))

    def _adder(amount):
        @inline
        def add(value):
            return value + amount
        return add

    add = _adder(7)

    @inline
    def unused(value):
        return value - 3
"""
KERNEL = """
    import settings
    from settings import TABLE, Range, add
    from ragbag.kernels.jit import helper, kernel

    @kernel
    def work(value, pair):
        return _later(value) + (settings.pair_at(pair).right if pair else 0)

    @helper
    def _later(value):
        return settings.LIMIT + TABLE[value] + add(settings.doubled(Range(value, 0).low))
"""
RUN = """
    from numba.core import event
    import mine
    with event.install_recorder("numba:compile") as compiled:
        print(mine.work(1, 0), "compiled" if compiled.buffer else "loaded")
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
FIRST, WITH_HIGHER_LIMIT = 1000 + 1 + 2 + 7, 2000 + 1 + 2 + 7


def digest_of(monkeypatch, settings=SETTINGS, kernel=KERNEL):
    for name, source in (("settings", settings), ("mine", kernel)):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec(textwrap.dedent(source), vars(module))
    return Fingerprints().digest(module.work)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1000, 5", "1001, 5"),
        ("1000, 5", "1000.0, 5"),
        ("np.arange(2000)", "np.where(np.arange(2000) == 999, 0, np.arange(2000))"),
        ("np.arange(2000)", "np.arange(2000).view('u8')"),
        ('"left", "right"', '"right", "left"'),
        ("low: int\n        high: int", "high: int\n        low: int"),
        ("I64(2)", "I64(3)"),
        ("builder.mul", "builder.add"),
        ("_adder(7)", "_adder(8)"),
        ("value + amount", "value - amount"),
        ("import inline", "import helper as inline"),
    ],
)
def test_whatever_is_compiled_in_changes_the_digest(monkeypatch, old, new):
    assert digest_of(monkeypatch, SETTINGS.replace(old, new)) != digest_of(monkeypatch)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1000, 5", "1000, 6"),
        ("value - 3", "value - 4"),
        ("    LIMIT,", "    # Why.\n\n    LIMIT,"),
    ],
)
def test_nothing_else_changes_the_digest(monkeypatch, old, new):
    assert old in SETTINGS
    assert digest_of(monkeypatch, SETTINGS.replace(old, new)) == digest_of(monkeypatch)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: enum.IntEnum("Kind", {"A": n}),
        lambda n: enum.IntEnum("Kind", {"A": n, "B": 0}).B,
        lambda n: type("Settings", (), {"LIMIT": n}),
        lambda n: (0, (np.int32(n),)),
        lambda n: {"limit": n},
        lambda n: lambda value=n: value,
    ],
)
def test_constants_of_every_kind_are_told_apart(make):
    one, again, other = (Fingerprints().digest(make(n)) for n in (1, 1, 2))
    assert one == again != other


class Project:
    """A user's two modules, with a cache folder of their own."""

    def __init__(self, folder):
        self.source, self.cache = folder / "source", folder / "kernels"
        self.source.mkdir()
        (self.source / "mine.py").write_text(textwrap.dedent(KERNEL))
        self.set_limit(1000)

    def set_limit(self, limit):
        text = textwrap.dedent(SETTINGS).replace("1000", str(limit))
        (self.source / "settings.py").write_text(text)

    def run(self, before=""):
        path = os.pathsep.join([str(self.source), *sys.path])
        code = textwrap.dedent(before) + textwrap.dedent(RUN)
        variables = {"NUMBA_CACHE_DIR": self.cache, "PYTHONDONTWRITEBYTECODE": 1}
        return run_python(code, PYTHONPATH=path, **variables).strip()

    def damage(self, pattern):
        paths = list(self.cache.rglob(pattern))
        assert paths
        for path in paths:
            path.write_bytes(path.read_bytes()[:-100])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_kernel_is_reused_from_another_path_but_never_after_an_edit(project):
    assert project.run() == f"{FIRST} compiled"
    project.source = shutil.move(project.source, project.source.with_name("moved"))
    os.utime(project.source / "mine.py", (0, 0))
    assert project.run() == f"{FIRST} loaded"

    project.set_limit(2000)
    assert project.run(FULL_DISK) == f"{WITH_HIGHER_LIMIT} compiled"
    assert len(list(project.cache.rglob("*.*"))) == 1
    assert project.run() == f"{WITH_HIGHER_LIMIT} compiled"
    project.damage("*.kernel")
    assert project.run() == f"{WITH_HIGHER_LIMIT} compiled"
    assert project.run() == f"{WITH_HIGHER_LIMIT} loaded"


def test_a_constant_that_was_changed_for_a_while_does_not_reach_later_kernels(project):
    compile_with_another_limit = """
        import mine, settings
        from ragbag.kernels.jit import kernel
        settings.LIMIT = 2000
        kernel(lambda value: mine._later(value))(1)
        settings.LIMIT = 1000
    """
    assert project.run(compile_with_another_limit) == f"{FIRST} compiled"


def test_an_entry_is_checked_to_the_bit_and_against_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    entry, other = CachedKernel(digest_of, "a" * 64), CachedKernel(digest_of, "b" * 64)
    entry.save(b"code")
    (path,) = tmp_path.rglob("*.kernel")
    stored = path.read_bytes()
    assert entry.load() == b"code"
    Path(str(path).replace("a" * 32, "b" * 32)).write_bytes(stored)
    assert other.load() is None
    for place in range(len(stored)):
        for damaged in (
            stored[:place],
            stored[:place] + bytes([stored[place] ^ 1]) + stored[place + 1 :],
        ):
            path.write_bytes(damaged)
            assert entry.load() is None


def test_a_user_with_no_home_loads_what_lies_beside_the_source(tmp_path, monkeypatch):
    exec(compile("def work(): pass", tmp_path / "mine.py", "exec"), names := {"__name__": "mine"})
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    CachedKernel(names["work"], "a" * 64).save(b"code")
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    entry = CachedKernel(names["work"], "a" * 64)
    assert (entry.load(), entry.folder) == (b"code", tmp_path / "__pycache__")


def test_the_public_api_takes_over_when_a_private_name_is_gone(project):
    moved = """
        import warnings
        from numba.core import codegen
        del codegen.JITCodeLibrary
        warnings.showwarning = lambda message, *_: print("warned" * ("Numba" in str(message)))
    """
    assert project.run(moved) == f"warned\n{FIRST} compiled"
    assert project.run(moved) == f"warned\n{FIRST} loaded"
    project.set_limit(2000)
    assert (
        project.run(FULL_DISK + textwrap.dedent(moved)) == f"warned\n{WITH_HIGHER_LIMIT} compiled"
    )
    project.damage("*.nbi")
    assert project.run(moved) == f"warned\n{WITH_HIGHER_LIMIT} compiled"


def test_the_public_api_takes_over_when_a_private_function_changes(project):
    changed = """
        import warnings
        from numba.core import compiler
        original = compiler.compile_extra
        def compile_extra(*given, **named):
            if len(given) > 7:
                raise TypeError("library is now passed by name")
            return original(*given, **named)
        compiler.compile_extra = compile_extra
        warnings.showwarning = lambda message, *_: print("warned" * ("Numba" in str(message)))
    """
    assert project.run(changed) == f"warned\n{FIRST} compiled"
    assert project.run(changed) == f"{FIRST} loaded"
