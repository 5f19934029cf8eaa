"""Runs the cases in child processes, so that a crash or a hang names the case that caused it."""

import argparse
import faulthandler
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.targets import TARGETS
from ragbag.cpus import usable_cpus

HANG_SECONDS = 120
MOST_FINDS = 5
CASES_PER_CACHE = 1000


def run_cases(target, first, stop, current):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    finds = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAGBAG_CACHE"] = cache = f"{folder}/cache"
        case = target(Path(folder))
        for current.value in range(first, stop):
            if current.value % CASES_PER_CACHE == 0 or current.value == first:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                shutil.rmtree(cache, ignore_errors=True)
            try:
                case(random.Random(current.value))
            except Exception:
                print(f"{target.__name__}, case {current.value}:\n{traceback.format_exc(-3)}")
                if (finds := finds + 1) == MOST_FINDS:
                    break
    sys.exit(bool(finds))


def run_target(target, first, count):
    context = multiprocessing.get_context("spawn")
    current = context.RawValue("q", first)
    child = context.Process(target=run_cases, args=(target, first, first + count, current))
    started = time.perf_counter()
    child.start()
    child.join()
    verdict = f"FAILED by case {current.value}" if child.exitcode else f"{count} cases passed"
    print(f"{target.__name__}: {verdict} in {time.perf_counter() - started:.0f} s", flush=True)
    return child.exitcode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=", ".join(t.__name__ for t in TARGETS))
    parser.add_argument("--cases", type=int, default=1_000_000, help="in all")
    parser.add_argument("--first", type=int, default=0, help="the first case's number, its seed")
    options = parser.parse_args()
    shares = {t: n for t, n in TARGETS.items() if t.__name__ in (options.targets or [t.__name__])}
    counts = [-(-options.cases * share // sum(shares.values())) for share in shares.values()]
    with ThreadPoolExecutor(usable_cpus()) as pool:
        passed = list(pool.map(run_target, shares, [options.first] * len(shares), counts))
    sys.exit(not (passed and all(passed)))
