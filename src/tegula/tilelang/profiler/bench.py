"""Timing a callable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    **hints: Any,
) -> Any:
    """A call's time in milliseconds, over about `rep` ms of calls. Every `backend` times with events and a cold L2."""
    from tegula.tuning import timing

    return timing.do_bench(fn, warmup, rep, quantiles, return_mode)
