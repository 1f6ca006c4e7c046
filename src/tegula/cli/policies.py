"""Check the tile policy of every primitive, for the usual element sizes, against a device's shared memory.

The exit status is 0 if all fit, and 1 if not.
"""

from __future__ import annotations

import argparse
import csv
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tegula.errors import ResourceError
from tegula.tuning.budgets import PRESENT, Budget, known_devices, load_budget
from tegula.tuning.policies import RULES, describe_sizes, select_policy, usual_sizes


class Row(NamedTuple):
    algorithm: str
    sizes: str
    threads: int | None
    items: int | None
    shared_bytes: int
    limit: int
    fits: bool


def configure(parser: argparse.ArgumentParser) -> None:
    devices = ", ".join(known_devices())
    parser.add_argument("--device", required=True, metavar="NAME", help=f"{devices}, {PRESENT}, or a .toml file")
    parser.add_argument("-v", "--verbose", action="store_true", help="also show the limit, and the share of it in use")
    parser.add_argument("--csv", action="store_true", help="print comma-separated values")
    parser.add_argument("--compiled", action="store_true", help="take the bytes from the plan of the real kernels")
    parser.add_argument("--algorithm", nargs="+", choices=list(RULES), metavar="NAME", help="check only these")


def _rows(budget: Budget, algorithms: list[str], compiled: bool) -> Iterator[Row]:
    for algorithm in algorithms:
        for sizes in usual_sizes(algorithm):
            case = algorithm, describe_sizes(sizes)
            try:
                policy = select_policy(algorithm, budget, **sizes)
                if compiled:
                    from tegula.primitives.planning import compiled_policy

                    policy = compiled_policy(algorithm, policy, sizes)
            except ResourceError as error:
                yield Row(*case, None, None, error.required, error.limit, False)
            else:
                used, limit = policy.shared_bytes, policy.limit
                yield Row(*case, policy.threads, policy.items, used, limit, used <= limit)


def _line(row: Row, verbose: bool) -> str:
    text = f"{row.algorithm:21} {row.sizes:43} {row.threads or '-':>7} {row.items or '-':>5} {row.shared_bytes:12}"
    if verbose:
        text += f" {row.limit:7} {row.shared_bytes / max(row.limit, 1):5.0%}"
    return text if row.fits else f"{text}  exceeds the limit of {row.limit}"


def execute(arguments: argparse.Namespace) -> int:
    budget, verdicts, table = load_budget(arguments.device), [], csv.writer(sys.stdout, lineterminator="\n")
    if arguments.csv:
        table.writerow(Row._fields)
    else:
        print(f"{'algorithm':21} {'sizes':43} threads items shared bytes" + "   limit   use" * arguments.verbose)
    for row in _rows(budget, arguments.algorithm or list(RULES), arguments.compiled):
        verdicts.append(row.fits)
        if arguments.csv:
            table.writerow(row)
        else:
            print(_line(row, arguments.verbose), flush=True)
    summary = f"{sum(verdicts)} of {len(verdicts)} combinations fit {budget.name} ({budget.shared_bytes} bytes)"
    print(summary, file=sys.stderr if arguments.csv else sys.stdout)
    return 0 if all(verdicts) else 1
