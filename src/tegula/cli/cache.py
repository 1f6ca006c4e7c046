"""Show, prune or clear the cache of compiled kernels.

TEGULA_CACHE_DIR moves the cache, TEGULA_CACHE_LIMIT (such as 500M) sets the size to which it is held, and
TEGULA_CACHE=0 turns it off.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from tegula.toolchain import store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="show", choices=["show", "prune", "clear"])
    parser.add_argument("--to", metavar="SIZE", help="prune to this size, such as 500M, in place of the limit")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.to is not None and arguments.action != "prune":
        arguments.refuse("--to goes with prune")
    try:
        size = None if arguments.to is None else store.parse_size(arguments.to)
    except ValueError as error:
        arguments.refuse(str(error))
    if arguments.action != "show":
        print(f"removed {_amount(store.clear() if arguments.action == 'clear' else store.prune(size))}")
    print(summary())
    return 0


def summary() -> str:
    """Where the cache is, and how full."""
    state = "" if store.enabled() else " (turned off)"
    return f"{store.root()}{state}: {_amount(store.entries())}, with a limit of {_size(store.limit())}"


def _amount(entries: Sequence[store.Entry]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {_size(sum(e.size for e in entries))}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
