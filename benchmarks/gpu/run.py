"""Check and time plain kernels on the GPU, beside the vendor's libraries and the peers that are installed.

    python benchmarks/gpu/run.py [--only REGEX] [--without NAME] [--json FILE] [--chart FILE.svg]

Speed is the vendor's time over the kernel's, for the best of a few configs. Each compiler runs in processes of its
own, with an empty cache. They compile and check all at once, and are then timed one at a time.
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from turns import Worker, take_turns

WORKER = str(Path(__file__).with_name("worker.py"))
UNGROUPED = ("variants", "serving")
LANGUAGES = {"tilelang": "TileLang", "triton": "Triton"}


@dataclass(frozen=True)
class Contender:
    label: str
    language: str
    command: tuple[str, ...]
    without: str = ""

    def start(self, cache, *words):
        caches = dict.fromkeys(["TEGULA_CACHE_DIR", "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR"], cache)
        return Worker([*self.command, WORKER, self.language, *map(str, words)], TEGULA_DISABLE=self.without, **caches)


def contenders(peers, without):
    ours = (sys.executable, "-m", "tegula", "run", "--target", "cuda")
    for language, name in LANGUAGES.items():
        yield Contender(f"Tegula ({name})", language, ours)
        if peers and importlib.util.find_spec(language):
            yield Contender(name, language, (sys.executable,))
        for names in without:
            yield Contender(f"no {names} ({name})", language, ours, names)


def collect(everyone, only, folder):
    """Each contender's rows, and whether all of them ran to the end."""
    share, teams = max(1, (os.cpu_count() or 1) // len(everyone)), {}
    for number, contender in enumerate(everyone):
        cache = f"{folder}/{number}"
        parts = [("speeds", "--only", only, "--share", index, share) for index in range(share)]
        team = {index: contender.start(cache, *words) for index, words in enumerate(parts)}
        # The second of these finds in the cache what the first compiled.
        states = () if contender.without else ("cold", "warm")
        teams[contender.label] = team | {state: contender.start(f"{cache}-first", "overheads") for state in states}
    workers = [worker for team in teams.values() for worker in team.values()]
    complete = take_turns(workers)
    results = {
        label: {state: team[state].rows[0] for state in ("cold", "warm") if state in team and team[state].rows}
        | {"rows": [row for index in range(share) for row in team[index].rows]}
        for label, team in teams.items()
    }
    wrong = any("wrong" in row for worker in workers for row in worker.rows)
    return results, complete and not wrong


def speeds(results):
    """For each line of the table, each contender's speed. A group's geometric mean follows its cases."""
    groups = defaultdict(lambda: defaultdict(dict))
    rows = [(label, row) for label, result in results.items() for row in result["rows"] if "speed" in row]
    for label, row in sorted(rows, key=lambda pair: pair[1]["place"]):
        groups[row["group"]][row["name"]][label] = row["speed"]
    table = {}
    for group, cases in groups.items():
        table |= {name if group in UNGROUPED else f"  {group}: {name}": row for name, row in cases.items()}
        if group not in UNGROUPED:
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
        table[title] = {label: result[state][key] for label, result in results.items() if state in result}
    print(*{result["warm"]["device"] for result in results.values() if "warm" in result})
    width = max(map(len, results))
    print(" " * 40, *(label.rjust(width) for label in results))
    for title, row in table.items():
        print(f"{title:40}", *(f"{row[label]:{width}.3f}" if label in row else " " * width for label in results))
    for label, result in results.items():
        for row in result["rows"]:
            for fault in row.keys() & {"refused", "wrong"}:
                print(f"{label}, {row['name']} {row['config']}: {fault}, {row[fault].splitlines()[0]}")


def draw(results, path):
    import matplotlib.pyplot as plt

    results = {label: result for label, result in results.items() if not label.startswith("no ")}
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
    parser.add_argument(
        "--without", action="append", default=[], help="also time Tegula with these transformations off"
    )
    parser.add_argument("--json", help="write every config's speed here")
    parser.add_argument("--chart", help="draw the results here (needs matplotlib)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results, complete = collect(list(contenders(not args.no_peers, args.without)), args.only, folder)
    print_table(results)
    if args.json:
        Path(args.json).write_text(json.dumps(results, indent=1))
    if args.chart:
        draw(results, args.chart)
    sys.exit(0 if complete else 1)


if __name__ == "__main__":
    main()
