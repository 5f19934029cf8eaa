"""A suite's rows as terminal lines, and as the tables and chart of docs/performance.md."""

from __future__ import annotations

import dataclasses
import gc
import importlib
import importlib.metadata
import inspect
import json
import math
import multiprocessing
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import BOUND, CPUS, ROOT, Row, copy_limit

PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "performance.svg"
RESULTS = ROOT / "benchmarks" / "results.json"
"""The published rows, kept so that one suite can be run again alone."""

FIRST_SUITES = ("arrow", "tfrecord", "sequences", "images", "training")
LAST_SUITE = "surface"
LIBRARIES = (
    *("ragbag", "numpy", "numba", "pyarrow", "torch", "tensorflow", "tensorflow-cpu"),
    *("datasets", "jax", "ray"),
)


def measure(name: str) -> dict[str, Any]:
    """Run a suite in this process, printing each row as it comes."""
    # This process was spawned, and would otherwise spawn DataLoader workers where users fork them.
    multiprocessing.set_start_method(None, force=True)
    start, limit = time.perf_counter(), copy_limit()
    suite = importlib.import_module(f"benchmarks.{name}")
    gc.freeze()  # or each collection between rounds would walk all of TensorFlow and torch
    print(f"\n{name}: {suite.TITLE} (memory-copy limit {limit / 1e9:.1f} GB/s)", flush=True)
    rows = []
    for row in suite.run():
        row.suite = name
        rows.append(row)
        case, ours, peer, theirs, ratio, target, share = _cells(row, limit)
        line = f"{case:<52} {ours:>18}  {peer:<22} {theirs:>18} {ratio:>7} {share:>5}  {target}"
        print(line.replace("*", "").rstrip(), flush=True)
    missed = sum(row.is_missed for row in rows)
    print(f"{name}: {len(rows)} rows, {missed} missed, {time.perf_counter() - start:.0f} s")
    return {
        "title": suite.TITLE,
        "about": inspect.getdoc(suite),
        "machine": _machine(),
        "versions": _versions() | getattr(suite, "VERSIONS", {}),
        "copy_limit": limit,
        "rows": [dataclasses.asdict(row) for row in rows],
    }


def publish(name: str, result: dict[str, Any]) -> None:
    """Replace one suite's results, then write the generated parts of the page afresh."""
    results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {name: result}
    order = sorted(results, key=lambda suite: (suite == LAST_SUITE, suite))
    results = {suite: results[suite] for suite in (*FIRST_SUITES, *order) if suite in results}
    RESULTS.write_text(json.dumps(results, indent=1, default=float) + "\n")
    rows = [Row(**row) for each in results.values() for row in each["rows"]]
    page = _fill(PAGE.read_text(), "summary", _summary(rows))
    PAGE.write_text(_fill(page, "suites", "\n\n".join(_section(*item) for item in results.items())))
    _draw([row for row in rows if row.headline and row.ratio])


def _fill(page: str, part: str, text: str) -> str:
    begin, end = f"<!-- begin generated {part} -->", f"<!-- end generated {part} -->"
    return f"{page[: page.index(begin)]}{begin}\n{text}\n{page[page.index(end) :]}"


def _summary(rows: list[Row]) -> str:
    aimed = [row for row in rows if row.target is not None]
    missed = [row for row in aimed if row.is_missed]
    not_run = sum(row.ratio is None for row in aimed)
    text = f"![Speed as a multiple of each peer's]({CHART.name})\n\n"
    text += f"Of {len(aimed)} targets, {len(aimed) - len(missed) - not_run} are met"
    text += f" and {len(missed)} missed" + (f"; {not_run} lacked their peer." if not_run else ".")
    if not missed:
        return text
    cells = [[r.suite, r.case, r.peer, _times(r.ratio), f"{r.target:g}x"] for r in missed]
    return f"{text}\n\n{_table(['Suite', 'Missed case', 'Peer', 'Ratio', 'Target'], cells)}"


def _section(name: str, result: dict[str, Any]) -> str:
    limit = result["copy_limit"]
    versions = ", ".join(f"{library} {version}" for library, version in result["versions"].items())
    header = ["Case", "ragbag", "Peer", "Peer's figure", "Ratio", "Target", "Of copy limit"]
    return "\n\n".join(
        [
            f"## {result['title']}",
            result["about"],
            _table(header, [_cells(Row(**row), limit) for row in result["rows"]]),
            f"`python -m benchmarks {name}` on {result['machine']}, with a memory-copy limit of "
            f"{limit / 1e9:.1f} GB/s. {versions}.",
        ]
    )


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _cells(row: Row, limit: float) -> list[str]:
    theirs = "not run" if row.peer else ""
    if row.theirs is not None:
        theirs = _figure(row.theirs, row.unit)
    target = "" if row.target is None else "within" if row.peer == BOUND else f"{row.target:g}x"
    target += " **missed**" if row.is_missed else ""
    share = f"{row.ours * row.bytes_each / limit:.0%}" if row.bytes_each else ""
    ours = _figure(row.ours, row.unit)
    return [row.case, ours, row.peer, theirs, _times(row.ratio), target, share]


def _figure(value: float, unit: str) -> str:
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{_digits(value / size)}{prefix} {unit}"
    return f"{_digits(value)} {unit}"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None or math.isinf(ratio) else f"{_digits(ratio)}x"


def _machine() -> str:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cpu = model[1] if model else platform.machine()
    return f"{CPUS} CPUs ({cpu}), {memory:.0f} GiB of memory, {platform.system()}"


def _versions() -> dict[str, str]:
    """Of the libraries that the suite loaded."""
    installed = {
        found.name.replace("_", "-"): found for found in importlib.metadata.distributions()
    }
    used = [name for name in LIBRARIES if name in installed and name.split("-")[0] in sys.modules]
    return {"Python": platform.python_version()} | {name: installed[name].version for name in used}


def _draw(rows: list[Row]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text and ids are seeded, so that the file is small and changes only with the rows.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ragbag", "font.size": 9})
    figure = Figure((9, 0.8 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [row.ratio or 1 for row in rows]
    colours = ["#d1495b" if row.is_missed else "#00798c" for row in rows]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [_times(ratio) for ratio in ratios], padding=3)
    axes.set_yticks(range(len(rows)), [f"{r.suite}: {r.case}, beside {r.peer}" for r in rows])
    axes.set(xscale="log", xlabel="ragbag's speed over the peer's (red: a missed target)")
    axes.set_xlim(min([1, *ratios]) / 1.5, max([1, *ratios]) * 2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})
