"""How long each language takes to import: medians over fresh processes, with and without cached bytecode.

    python benchmarks/imports.py [--runs 15]

Python's own start is left out. Without bytecode, Tegula's source is compiled in each process, and the standard
library's is not. Other work on the machine adds to the wall time far more than to the processor's.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import tegula

LANGUAGES = ("triton", "tilelang")
TIMED = """
import time
wall, processor = time.perf_counter(), time.process_time()
import tegula.{0}, tegula.{0}.language
print(time.perf_counter() - wall, time.process_time() - processor)
"""


def measure(language, runs, environment):
    """The median wall and processor seconds."""
    command = [sys.executable, "-c", TIMED.format(language)]
    outputs = [subprocess.check_output(command, env=environment, text=True) for _ in range(runs)]
    return [statistics.median(map(float, column)) for column in zip(*map(str.split, outputs), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=15)
    runs = parser.parse_args().runs
    print(f"{'language':10}{'bytecode':10}{'wall':>9}{'processor':>11}")
    for language in LANGUAGES:
        with tempfile.TemporaryDirectory() as folder:
            writing = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
            measure(language, 1, writing)
            for bytecode in ("cached", "none"):
                if bytecode == "none":
                    shutil.rmtree(Path(folder, *Path(tegula.__file__).parent.parts[1:]))
                wall, processor = measure(language, runs, {**writing, "PYTHONDONTWRITEBYTECODE": "1"})
                print(f"{language:10}{bytecode:10}{wall:7.3f} s{processor:9.3f} s")


if __name__ == "__main__":
    main()
