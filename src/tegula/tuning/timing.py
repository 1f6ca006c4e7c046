"""Timing a callable: with CUDA events and a cold L2 cache on a GPU, and with the host's clock elsewhere."""

from __future__ import annotations

import ctypes
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from tegula.errors import LaunchError
from tegula.runtime import Place, locate, streams
from tegula.toolchain import driver

Call = Callable[[], object]
_Clock = Callable[[int], list[float]]

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
    "all": list,
}
_FLUSH_BYTES = 256 << 20
"""Well over any L2 cache. Clearing it also keeps the GPU busy while the host queues the timed launch."""
_ESTIMATE_RUNS = 3
_MOST_RUNS = 2000


def measure(
    fn: Call, warmup: float = 25, rep: float = 100, before: Call | None = None, place: Place | None = None
) -> list[float]:
    """The milliseconds of each of several calls, which take about `rep` ms in all, after `warmup` ms of others.

    `before` runs ahead of each call and is not timed. On the emulator, where times mean nothing, there is one call.
    """
    place, prepare = place or locate(), before or (lambda: None)
    if place.target.kind == "emulator":
        return _host_times(fn, prepare, 1)
    with _clock(fn, prepare, place.index) as clock:
        clock(1)  # it may compile
        start = time.perf_counter()
        clock(_ESTIMATE_RUNS)
        each = (time.perf_counter() - start) * 1e3 / _ESTIMATE_RUNS
        unused = min(int(warmup / each), _MOST_RUNS)
        return clock(unused + min(max(int(rep / each), 1), _MOST_RUNS))[unused:]


def do_bench(
    fn: Call,
    warmup: float = 25,
    rep: float = 100,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    before: Call | None = None,
) -> Any:
    """A call's time in milliseconds: its "mean", "median", "min", "max" or "all", or else some quantiles of it."""
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    times = measure(fn, warmup, rep, before)
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values


@contextmanager
def _clock(fn: Call, prepare: Call, index: int | None) -> Iterator[_Clock]:
    if index is None:
        yield partial(_host_times, fn, prepare)
        return
    with driver.current(index):
        flush = _flush_memory()
        try:
            yield partial(_gpu_times, fn, prepare, flush, ctypes.c_void_p(streams.current(index)))
        finally:
            driver.library().cuMemFree_v2(flush)


def _flush_memory() -> ctypes.c_void_p:
    try:
        return driver.create("cuMemAlloc_v2", ctypes.c_size_t(_FLUSH_BYTES))
    except LaunchError:
        if torch := sys.modules.get("torch"):  # its allocator may be holding all that is free
            torch.cuda.empty_cache()
        return driver.create("cuMemAlloc_v2", ctypes.c_size_t(_FLUSH_BYTES))


def _host_times(fn: Call, prepare: Call, count: int) -> list[float]:
    times = []
    for _ in range(count):
        prepare()
        start = time.perf_counter()
        fn()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _gpu_times(fn: Call, prepare: Call, flush: ctypes.c_void_p, stream: ctypes.c_void_p, count: int) -> list[float]:
    with ExitStack() as cleanup:

        def event() -> ctypes.c_void_p:
            cleanup.callback(driver.library().cuEventDestroy_v2, made := driver.create("cuEventCreate", 0))
            return made

        spans = [(event(), event()) for _ in range(count)]
        for start, stop in spans:
            prepare()
            driver.call("cuMemsetD32Async", flush, 0, ctypes.c_size_t(_FLUSH_BYTES // 4), stream)
            driver.call("cuEventRecord", start, stream)
            fn()
            driver.call("cuEventRecord", stop, stream)
        driver.call("cuCtxSynchronize")
        times = []
        for start, stop in spans:
            driver.call("cuEventElapsedTime", ctypes.byref(elapsed := ctypes.c_float()), start, stop)
            times.append(elapsed.value)
        return times
