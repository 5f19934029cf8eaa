"""Personal genomes: store a cohort's variants once, and read each person's DNA for any region.

Imports point one way: reading -> building -> store -> inputs -> kernels.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ragbag.genomics.building.build import build
    from ragbag.genomics.reading.open import open
    from ragbag.genomics.reading.records import haplotypes
    from ragbag.genomics.reading.split import split
    from ragbag.genomics.store.report import Report

__all__ = ["Report", "build", "haplotypes", "open", "split"]

# Loaded on first use, so that the command line can mount `command.app` at no cost.
_MODULES = {
    "Report": "store.report",
    "build": "building.build",
    "haplotypes": "reading.records",
    "open": "reading.open",
    "split": "reading.split",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
