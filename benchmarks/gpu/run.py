"""Check and time plain kernels on the GPU, beside the vendor's libraries and the peers that are installed.

    python benchmarks/gpu/run.py [--only REGEX] [--json FILE] [--chart FILE.svg]

Speed is the vendor's time over the kernel's, for the best of a few configs. Each compiler runs in processes of its
own, with an empty cache: first several at once, to compile and check, then one at a time, to be timed.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

WORKER = str(Path(__file__).with_name("worker.py"))
LANGUAGES = {"tilelang": "TileLang", "triton": "Triton"}


@dataclass(frozen=True)
class Contender:
    label: str
    language: str
    command: tuple[str, ...]
    cache: str

    def run(self, *words):
        caches = dict.fromkeys(["TEGULA_CACHE_DIR", "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR"], self.cache)
        command = [*self.command, WORKER, self.language, *map(str, words)]
        done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            print(f"{self.label} failed", file=sys.stderr)
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")], done.returncode


def contenders(folder, peers):
    for language, name in LANGUAGES.items():
        ours = (sys.executable, "-m", "tegula", "run", "--target", "cuda")
        yield Contender(f"Tegula ({name})", language, ours, f"{folder}/tegula-{language}")
        if peers and importlib.util.find_spec(language):
            yield Contender(name, language, (sys.executable,), f"{folder}/{language}")


def collect(everyone, only):
    """Each contender's rows, and whether all of them ran to the end."""
    share = max(1, (os.cpu_count() or 1) // len(everyone))
    with ThreadPoolExecutor(share * len(everyone)) as pool:
        cold = list(pool.map(lambda c: c.run("overheads"), everyone))
        jobs = [(c, index) for c in everyone for index in range(share)]
        list(pool.map(lambda job: job[0].run("compile", "--only", only, "--share", job[1], share), jobs))
    results, failed = {}, False
    for contender, (first, _) in zip(everyone, cold, strict=True):
        (warm, status), (rows, later_status) = contender.run("overheads"), contender.run("time", "--only", only)
        results[contender.label] = {"cold": first[0] if first else {}, "warm": warm[0] if warm else {}, "rows": rows}
        failed |= bool(status or later_status)
    return results, not failed


def speeds(results):
    """For each line of the table, each contender's speed. A group's geometric mean follows its cases."""
    groups = defaultdict(lambda: defaultdict(dict))
    for label, result in results.items():
        for row in result["rows"]:
            if "speed" in row:
                groups[row["group"]][row["name"]][label] = row["speed"]
    table = {}
    for group, cases in groups.items():
        table |= {name if group == "variants" else f"  {group}: {name}": row for name, row in cases.items()}
        if group != "variants":
            labels = [label for label in results if all(label in row for row in cases.values())]
            table[group] = {label: statistics.geometric_mean(row[label] for row in cases.values()) for label in labels}
    return table


def print_table(results):
    table = speeds(results)
    for title, state, key in [
        ("launch, over torch.add", "warm", "launch"),
        ("first GEMM compile, s", "cold", "first_call"),
        ("first GEMM call from the cache, s", "warm", "first_call"),
    ]:
        table[title] = {label: result[state][key] for label, result in results.items() if result[state]}
    print(*{result["warm"].get("device", "") for result in results.values()})
    print(" " * 40, *(f"{label:>18}" for label in results))
    for title, row in table.items():
        print(f"{title:40}", *(f"{row[label]:18.3f}" if label in row else " " * 18 for label in results))
    for label, result in results.items():
        for row in result["rows"]:
            if "refused" in row:
                print(f"{label} refused {row['name']} {row['config']}: {row['refused'].splitlines()[0]}")


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tegula", "font.size": 9})
    table = {
        title: row for title, row in speeds(results).items() if not title.startswith(" ") and "window" not in title
    }
    figure, axes = plt.subplots(figsize=(8, 0.36 * len(table) + 1), layout="constrained")
    height, colours = (
        0.8 / len(results),
        {"Tegula (TileLang)": "#0b6e6e", "Tegula (Triton)": "#35b5ac", "Triton": "#b0b0b0"},
    )
    for place, label in enumerate(results):
        bars = [
            (line + (place + 0.5) * height - 0.4, row[label]) for line, row in enumerate(table.values()) if label in row
        ]
        axes.barh(*zip(*bars, strict=True), height, label=label, color=colours.get(label, "#707070"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(table)), table)
    axes.set_ylim(len(table) - 0.5, -0.5)
    device = next(iter(results.values()))["warm"]["device"]
    axes.set_xlabel(f"Speed over cuBLAS, cuDNN or a plain copy ({device})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(results), frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="the cases to run, as a pattern for 'group: name'")
    parser.add_argument("--no-peers", action="store_true", help="leave out the real Triton and TileLang")
    parser.add_argument("--json", help="write every config's speed here")
    parser.add_argument("--chart", help="draw the results here (needs matplotlib)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results, complete = collect(list(contenders(folder, not args.no_peers)), args.only)
    print_table(results)
    if args.json:
        Path(args.json).write_text(json.dumps(results, indent=1))
    if args.chart:
        draw(results, args.chart)
    sys.exit(0 if complete else 1)


if __name__ == "__main__":
    main()
