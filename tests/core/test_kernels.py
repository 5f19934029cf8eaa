"""Checksums on every kind of CPU, and the cache of compiled kernels."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding, ir
from support import crc32c, run_python

import ragbag as rb
from ragbag.kernels.crc import checksum, emit_instruction

SIZES = [*range(20), 383, 384, 385, 767, 768, 1000, 4096, 10_001]
PORTABLE = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
PRINT_CHECKSUMS = f"""
    import numpy as np
    from ragbag.kernels import crc
    data = np.random.default_rng(0).bytes(20_000)
    print([crc.checksum(data[size % 7 :][:size]) for size in {SIZES}])
    print("loaded", bool(crc._checksum.stats.cache_hits))
"""
# Writes a dataset, reads it and those that earlier runs wrote, and counts the kernels it compiled.
USE_DATASETS = """
    import os, sys
    from pathlib import Path
    import numpy as np
    from numba.core import event
    import ragbag as rb

    folder, suffixes = Path(sys.argv[1]), sys.argv[2:]
    rng = np.random.default_rng(0)
    records = [{"id": n, "x": rng.integers(-999, 999, 40 * n, "int16")} for n in range(60)]
    with event.install_recorder("numba:compile") as compiled:
        for suffix in suffixes:
            rb.write(folder / f"{os.getpid()}.{suffix}", records)
        for path in folder.iterdir():
            os.environ["RAGBAG_CACHE"] = f"{folder}-cache-{os.getpid()}"  # so each run indexes
            seen = []
            for batch in rb.Loader(rb.open(path), 16, shuffle=True, pad=True):
                for n, x, length in zip(batch["id"], batch["x"], batch["x_length"]):
                    assert x.dtype == np.int16 and not x[length:].any()
                    assert np.array_equal(x[:length], records[n]["x"])
                    seen.append(n)
            assert sorted(seen) == list(range(60))
    print(rb.__file__)
    print(len(compiled.buffer))
"""


def use_datasets(folder, *suffixes, **environment):
    """Whether that took no compiling."""
    folder.mkdir(exist_ok=True)
    package, compiled = run_python(USE_DATASETS, folder, *suffixes, **environment).splitlines()
    assert package.startswith(str(environment.get("PYTHONPATH", "")))
    return compiled == "0"


def test_crc_against_the_definition():
    data = np.random.default_rng(0).bytes(20_000)
    assert checksum(b"123456789") == 0xE3069283
    for size in SIZES:
        assert checksum(data[:size]) == crc32c(data[:size])
        assert checksum(data[size:], checksum(data[:size])) == checksum(data)


def test_the_portable_crc_agrees_and_shares_a_cache_with_other_cpus(tmp_path):
    runs = [
        run_python(PRINT_CHECKSUMS, NUMBA_CACHE_DIR=tmp_path, **cpu).splitlines()
        for cpu in ({}, PORTABLE, {}, PORTABLE)
    ]
    assert len({sums for sums, _ in runs}) == 1
    assert [loaded for _, loaded in runs] == ["loaded False"] * 2 + ["loaded True"] * 2


def test_different_cpus_share_a_cache_and_write_and_read_the_same_files(tmp_path):
    data, kernels = tmp_path / "data", tmp_path / "kernels"
    loaded = [
        use_datasets(data, "arrow", "tfrecord", NUMBA_CACHE_DIR=kernels, **cpu)
        for cpu in ({}, PORTABLE, {}, PORTABLE)
    ]
    assert loaded == [False, False, True, True]
    for suffix in ("arrow", "tfrecord"):
        files = [path.read_bytes() for path in data.glob(f"*.{suffix}")]
        assert files == files[:1] * 4


@pytest.mark.parametrize(("bits", "instruction"), [(64, "crc32cx"), (8, "crc32cb")])
def test_the_arm_instructions_compile(bits, instruction):
    triple, module, word = "aarch64-unknown-linux-gnu", ir.Module(), ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(word, [word, ir.IntType(bits)]), "step")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit_instruction(builder, triple, *function.args))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(features="+crc")
    except RuntimeError:
        pytest.skip("this build of llvmlite has no AArch64 back end")
    assert instruction in machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A copy of the package with no compiled kernels, to put on PYTHONPATH."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    source, ignore = Path(rb.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, tmp_path / "site" / "ragbag", ignore=ignore)
    return tmp_path / "site"


@pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME")
@pytest.mark.parametrize("has_home", [True, False])
def test_an_install_that_cannot_be_written_to(installed, tmp_path, has_home):
    # A file in the folder's place stops root too, which permissions would not.
    for package in list(installed.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    before = set(installed.rglob("*"))
    home = tmp_path / "home" if has_home else Path(os.devnull)
    loaded = [
        use_datasets(tmp_path / "data", "arrow", PYTHONPATH=installed, XDG_CACHE_HOME=home)
        for _ in range(2)
    ]
    assert loaded == [False, has_home]
    assert set(installed.rglob("*")) == before
