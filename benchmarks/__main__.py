"""Run benchmark suites, each in a process of its own, and print or publish their rows."""

from __future__ import annotations

import argparse
import ast
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import harness, report

# No peer may report home, look for cloud metadata or chatter.
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def find_suites() -> list[str]:
    """The modules here that define `run()`. They are not imported: some load a framework."""
    return [
        path.stem
        for path in sorted(Path(__file__).parent.glob("*.py"))
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef) and node.name == "run"
    ]


def main() -> int:
    suites = find_suites()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="*", help=f"any of {', '.join(suites)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="multiply the numbers of records")
    parser.add_argument("--only", default="", metavar="CASE", help="words that a case must have")
    parser.add_argument("--publish", action="store_true", help="rewrite the published figures")
    options = parser.parse_args()
    if unknown := set(options.suite) - set(suites):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if options.publish and (options.only or options.scale != 1):
        parser.error("--publish needs whole suites at full size: leave out --only and --scale")

    os.environ.update(QUIET, RAGBAG_BENCH_SCALE=str(options.scale), RAGBAG_BENCH_ONLY=options.only)
    os.environ["RAGBAG_CACHE"] = str(harness.DATA / "cache")
    failed = []
    for name in options.suite or suites:
        if options.publish:
            report.publish(name, None)  # a suite that fails must not leave its old figures
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                result = pool.submit(report.measure, name).result()
            except Exception:
                traceback.print_exc()
                failed.append(name)
                continue
        if options.publish:
            report.publish(name, result)
    if failed:
        print(f"These suites failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
