"""Run random programs over several processes: `python -m tests.fuzz 0:100 --targets emulator,cpu --processes 4`."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from .families import FAMILIES
from .worker import check

_LARGE = ("tiles", "irregular", "walks")
_MOST_SHOWN = 3
"""Reports of each family."""


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Compare random programs with NumPy.")
    parser.add_argument("seeds", help="a range, such as 0:100; each seed gives one kernel of each family")
    parser.add_argument("--targets", default="emulator,cpu", help="default: %(default)s")
    parser.add_argument("--families", default=",".join([*FAMILIES, *_LARGE]), help="default: %(default)s")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no kernel after so long")
    options = parser.parse_args()
    if unknown := set(options.families.split(",")) - {*FAMILIES, *_LARGE}:
        parser.error(f"there is no family {unknown.pop()}")
    return options


def main():
    options, start = _options(), time.time()
    targets, families = options.targets.split(","), options.families.split(",")
    jobs = [(family, seed) for seed in range(*map(int, options.seeds.split(":"))) for family in families]
    programs, wrong, seconds = Counter(), Counter(), Counter()
    with tempfile.TemporaryDirectory(prefix="tegula-fuzz-") as folder:
        os.environ.update(TEGULA_CACHE_DIR=folder, TEGULA_VERIFY="1", OMP_NUM_THREADS="1")
        with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
            results = [pool.submit(check, *job, targets, Path(folder), start + options.seconds) for job in jobs]
            for (family, seed), result in zip(jobs, results, strict=True):
                count, reports, took = result.result()
                programs[family] += count
                seconds[family] += took
                for target, report in reports:
                    wrong[family] += 1
                    if wrong[family] <= _MOST_SHOWN:
                        print(f"--- {family}, seed {seed}, on {target}: {report}", flush=True)
    for family in families:
        print(f"{family:10}{programs[family]:8} programs{wrong[family]:6} mismatches{seconds[family]:8.0f} s")
    print(f"{programs.total()} programs on each of {', '.join(targets)}: {wrong.total()} mismatches")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
