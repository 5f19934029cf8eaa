"""`ragbag compile`."""

from __future__ import annotations

import compileall
import importlib
import os
import sys
from pathlib import Path

import ragbag
from ragbag.cli.output import counted, say
from ragbag.errors import Error
from ragbag.kernels import jit
from ragbag.kernels.cpu import target_cpu
from ragbag.progress import Progress


def compile_kernels() -> None:
    """Compile every kernel now, so that a first run starts at once. A step for a Dockerfile."""
    if jit.IS_CHECKED:
        raise Error("NUMBA_DISABLE_JIT is set, so nothing can be compiled. Unset it.")
    import_all_kernels()
    folders = set()
    with Progress("compiling", len(jit.KERNELS), "kernels") as progress:
        for kernel in jit.KERNELS:
            if (folder := jit.precompile(kernel)) is None:
                raise Error(
                    "compiled kernels could not be saved. Set NUMBA_CACHE_DIR to a folder that "
                    "can be written and has room, and keep it set when ragbag is used."
                )
            folders.add(folder)
            progress.advance(1)
    _save_bytecode()
    kernels = counted(len(jit.KERNELS), "kernel")
    say(f"{kernels} for the CPU {target_cpu().name} are in {os.path.commonpath(folders)}.")


def import_all_kernels() -> None:
    """Kernels are defined only in modules that have the word in their path."""
    package = Path(ragbag.__file__).parent
    for path in sorted(package.rglob("[!_]*.py")):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        if "kernels" in module and not module.endswith("numba_private"):  # jit.py tries that one
            importlib.import_module(module)


def _save_bytecode() -> None:
    """Some installers save none, and images often set PYTHONDONTWRITEBYTECODE.

    Parsing NumPy, Numba and pyarrow at each start would then take longer than all the rest.
    """
    compileall.compile_dir(Path(ragbag.__file__).parent, quiet=2)
    for module in list(sys.modules.values()):
        source = getattr(getattr(module, "__spec__", None), "origin", None)
        if isinstance(source, str) and source.endswith(".py"):
            compileall.compile_file(source, quiet=2)
