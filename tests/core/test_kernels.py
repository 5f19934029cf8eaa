"""Kernels on every kind of CPU and install."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding, ir
from support import crc32c, run_python

import ragbag as rb
from ragbag.cli.compile import import_all_kernels
from ragbag.kernels import jit, memory
from ragbag.kernels.cpu import Cpu
from ragbag.kernels.crc import checksum, emit_instruction, has_instruction
from ragbag.kernels.fingerprint import Fingerprints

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


@pytest.mark.parametrize("bits", [8, 64])
@pytest.mark.parametrize(
    "cpu",
    [
        Cpu("aarch64-unknown-linux-gnu", "generic", "+neon,+crc"),
        Cpu("arm64-apple-darwin23.4.0", "apple-m1", ""),
        Cpu("arm64-apple-darwin24.0.0", "apple-m3", ""),
        Cpu("arm64-apple-darwin20.1.0", "apple-a12", ""),
        Cpu("x86_64-unknown-linux-gnu", "x86-64-v2", ""),
        Cpu("x86_64-unknown-linux-gnu", "generic", "+sse4.2,+crc32"),
    ],
    ids=lambda cpu: cpu.name,
)
def test_the_crc_instruction_compiles_wherever_it_is_chosen(cpu, bits):
    assert has_instruction(cpu)
    module, word = ir.Module(), ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(word, [word, ir.IntType(bits)]), "step")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit_instruction(builder, cpu.triple, *function.args))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        target = binding.Target.from_triple(cpu.triple)
    except RuntimeError:
        pytest.skip("this build of llvmlite has no such back end")
    machine = target.create_target_machine(cpu.name, cpu.features)
    assert "crc32" in machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.parametrize(
    "cpu",
    [
        Cpu("arm64-apple-darwin23.4.0", "generic", ""),
        Cpu("aarch64-unknown-linux-gnu", "apple-m1", "-crc"),
        Cpu("x86_64-unknown-linux-gnu", "core2", "+ssse3,-crc32"),
        Cpu("powerpc64le-unknown-linux-gnu", "pwr9", "+crc"),
    ],
)
def test_other_cpus_use_tables(cpu):
    assert not has_instruction(cpu)


def test_numpy_is_asked_for_addresses_if_its_arrays_are_laid_out_differently(monkeypatch):
    view = np.arange(10)[3:]
    assert memory.address_of(view) == view.ctypes.data
    monkeypatch.setattr(memory, "_DATA_POINTER", memory._DATA_POINTER + memory.WORD)
    assert memory._choose_address_of()(view) == view.ctypes.data


def test_every_kernel_is_found_and_has_the_same_digest_in_every_process():
    print_digests = """
        from ragbag.cli.compile import import_all_kernels
        from ragbag.kernels import fingerprint, jit
        import_all_kernels()
        print(*(fingerprint.Fingerprints().digest(kernel) for kernel in jit.KERNELS))
    """
    digests = run_python(print_digests).split()
    sources = "".join(path.read_text() for path in Path(rb.__file__).parent.rglob("*.py"))
    assert len(digests) == len(re.findall(r"^@(?:gil_)?kernel$", sources, re.MULTILINE))
    import_all_kernels()
    assert set(digests) <= {Fingerprints().digest(kernel) for kernel in jit.KERNELS}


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


def test_nothing_is_left_to_compile_after_ragbag_compile(tmp_path):
    said = run_python("from ragbag.cli import main; main(['compile'])")
    assert re.match(r"\d+ kernels for the CPU \S+ are in /", said)
    assert use_datasets(tmp_path / "data", "arrow", "tfrecord")


def test_ragbag_compile_fails_if_it_cannot_save():
    command = [sys.executable, "-m", "ragbag", "compile"]
    variables = os.environ | {"NUMBA_CACHE_DIR": os.devnull}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "could not be saved" in done.stderr
