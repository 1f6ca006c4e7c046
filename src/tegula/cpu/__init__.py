"""The CPU back end: tile ops become vectorised loops in C, and each block is one task for a pool of threads.

The compiler's half is imported on first use, so that launching a cached kernel does not pay for it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tegula.cpu.launch import Draft, Module, load, thread_count

if TYPE_CHECKING:
    from tegula.cpu.fit import surely_fits
    from tegula.cpu.lowering import lower, needs_threads
    from tegula.cpu.printer import build, source

__all__ = ["Draft", "Module", "build", "load", "lower", "needs_threads", "source", "surely_fits", "thread_count"]

_HOMES = {
    "lower": "lowering",
    "needs_threads": "lowering",
    "build": "printer",
    "source": "printer",
    "surely_fits": "fit",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
