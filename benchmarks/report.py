"""A suite's rows as terminal lines, and as the published tables and chart."""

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
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.harness import BOUND, CPUS, ROOT, Row, copy_limit

README = ROOT / "README.md"
PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "performance.svg"
ALL_ROWS = ROOT / "benchmarks" / "results.md"
RESULTS = ROOT / "benchmarks" / "results.json"
"""The published rows, kept so that one suite can be run again alone."""

FIRST_SUITES = ("tfrecord", "arrow", "sequences", "parquet", "text", "tar", "images", "folders")
CHART_LINK = f"![ragbag's speed as a multiple of each peer's](docs/{CHART.name})"
NOTHING_PUBLISHED = "No figures are published. `make bench` measures and publishes them."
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


def publish(name: str, result: dict[str, Any] | None) -> None:
    """Replace one suite's results, or drop them with None, and write all that shows them afresh."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[name] = result and result | {"rows": list(filter(_has_run, result["rows"]))}
    names = [each for each in (*FIRST_SUITES, *sorted(results)) if _has_suite(each)]
    results = {each: results[each] for each in names if (results.get(each) or {}).get("rows")}
    RESULTS.write_text(json.dumps(results, indent=1, default=float) + "\n")

    intro = "# All results\n\nSee [Performance](../docs/performance.md) for the method."
    ALL_ROWS.write_text("\n\n".join([intro, *(_section(*item) for item in results.items())]) + "\n")
    rows = [Row(**row) for each in results.values() for row in each["rows"]]
    headlines = [row for row in rows if row.headline and row.ratio]
    machines = "; ".join(sorted({each["machine"] for each in results.values()}))
    _fill(PAGE, "summary", _summary(rows, machines))
    _fill(README, "chart", CHART_LINK if headlines else "")
    _fill(README, "headlines", _headlines(headlines, machines))
    if headlines:
        _draw(headlines)
    else:
        CHART.unlink(missing_ok=True)


def _has_run(row: dict[str, Any]) -> bool:
    return not row["peer"] or row["theirs"] is not None


def _has_suite(name: str) -> bool:
    return Path(__file__).with_name(f"{name}.py").exists()


def _fill(path: Path, part: str, text: str) -> None:
    page = path.read_text()
    begin, end = f"<!-- begin generated {part} -->", f"<!-- end generated {part} -->"
    path.write_text(f"{page[: page.index(begin)]}{begin}\n{text}\n{page[page.index(end) :]}")


def _headlines(rows: list[Row], machines: str) -> str:
    if not rows:
        return NOTHING_PUBLISHED
    cells = [[row.case, row.peer, _times(row.ratio)] for row in rows]
    return f"{_table(['Load', 'Beside', 'Ratio'], cells)}\n\nMeasured on {machines}."


def _summary(rows: list[Row], machines: str) -> str:
    """A line for each load. A fixed bound, such as a file's size, has one only if it is missed."""
    aimed = [row for row in rows if row.target is not None]
    if not aimed:
        return NOTHING_PUBLISHED
    loads = defaultdict(list)
    for row in aimed:
        if row.peer != BOUND or row.is_missed:
            alone = row.case if row.headline else row.theirs if row.peer == BOUND else None
            loads[row.suite, row.peer, row.target, row.unit, alone].append(row)
    header = ["Suite", "Load", "Peer", "Ratio", "Target", "Result"]
    table = _table(header, list(map(_load_cells, loads.values())))
    met = sum(not row.is_missed for row in aimed)
    return f"{met} of {len(aimed)} targets are met, on {machines}.\n\n{table}"


def _load_cells(rows: list[Row]) -> list[str]:
    first, parts = rows[0], [row.case.split(", ") for row in rows]
    shared = [part for part in parts[0] if all(part in each for each in parts)]
    load = ", ".join(shared) or "; ".join(row.case for row in rows)
    load += f" ({len(rows)} cases)" if shared and len(rows) > 1 else ""
    ratios = sorted(row.ratio or 0 for row in rows)
    span = " to ".join(dict.fromkeys([_times(ratios[0]), _times(ratios[-1])]))
    peer = (
        f"bound of {_figure(first.theirs or 0, first.unit)}" if first.peer == BOUND else first.peer
    )
    missed = [
        ", ".join(part for part in own if part not in shared)
        for row, own in zip(rows, parts, strict=True)
        if row.is_missed
    ]
    result = "**missed**" if missed else "met"
    if 0 < len(missed) < len(rows):
        result += f" on {'; '.join(missed)}"
    return [first.suite, load, peer, span, f"{first.target:g}x", result]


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
    # It has one line for each row, so that it fits on the README's first screen. Its background
    # stays white, so that it can be read on a dark page too.
    figure = Figure((8.4, 0.45 + 0.19 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [row.ratio or 1 for row in rows]
    colours = ["#00798c" if ratio >= 1 else "#d1495b" for ratio in ratios]
    axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    for place, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        label, bar_end = f"{_times(ratio)} {row.peer}", (max(ratio, 1), place)
        axes.annotate(label, bar_end, (4, 0), textcoords="offset points", va="center_baseline")
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.set_xscale("log")
    axes.set_xlim(min([1, *ratios]) / 1.1, max([1, *ratios]) * 5)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle("ragbag's speed as a multiple of each peer's (log scale)", weight="bold")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})
