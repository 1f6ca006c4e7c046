"""Running compiled kernels on the pool of threads."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable
from functools import cache, partial
from math import prod
from pathlib import Path

from tegula.environment import RAW_ENVIRONMENT
from tegula.errors import KernelFault, LaunchError, Loc, describe
from tegula.toolchain import host

MOST_THREADS = 1024
MOST_WORK = 1 << 40
"""That of a block that may wait for another."""
_POOL_SOURCE = Path(__file__).with_name("support") / "pool.c"
_POOL_FLAGS = ("-O2", "-pthread", "-lm")
_OF_PYTHON = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals")
_LAUNCH = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 4)
"""The pool releases the interpreter's lock itself, and may return with the exception that a signal's handler raised."""
_SECONDS_TO_OPTIMIZE_A_BYTE, _SECONDS_FOR_A_DRAFTS_OPERATION = 1.5e-5, 1e-9
"""Roughly, with GCC 12: it takes 0.6 s for 40 KB of a kernel's C."""
_MOST_CREDIBLE_WORK = 1 << 20
"""Of a block. Estimates above it mostly come of loops whose bounds are known only loosely."""


class _Kernel(ctypes.Structure):
    """A library's `tg_Kernel`."""

    _fields_ = (("run", ctypes.c_void_p), ("tile_bytes", ctypes.c_int64), ("work", ctypes.c_int64))


class _Fault(ctypes.Structure):
    """The pool's `Fault`. One without a message stands for a lack of memory."""

    _fields_ = (
        ("message", ctypes.c_char_p),
        ("file", ctypes.c_char_p),
        ("line", ctypes.c_int),
        ("must_stop", ctypes.c_void_p),
        ("block", ctypes.c_int * 3),
    )


def thread_count() -> int:
    """The threads that a launch may use: `TEGULA_NUM_THREADS`, or else one for each core."""
    return _thread_count(RAW_ENVIRONMENT.get(b"TEGULA_NUM_THREADS", b""))


@cache
def _thread_count(raw: bytes) -> int:
    if not (setting := os.fsdecode(raw)):
        return min(host.core_count(), MOST_THREADS)
    if not (setting.strip().isdecimal() and 1 <= int(setting) <= MOST_THREADS):
        raise LaunchError(f"TEGULA_NUM_THREADS must be a number from 1 to {MOST_THREADS}, not {setting!r}")
    return int(setting)


def _build_pool() -> bytes:
    return host.build_library(_POOL_SOURCE.read_text(encoding="utf-8"), "c", _POOL_FLAGS)


POOL = host.Support("c", lambda: [_POOL_SOURCE, _POOL_SOURCE.with_name("kernel.h")], _build_pool)


@cache
def _pool() -> ctypes.CDLL:
    pool = host.load_library(POOL.binary(), lasting=True)
    functions = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in _OF_PYTHON]
    pool.tegula_attach((ctypes.c_void_p * len(functions))(*functions))
    return pool


class Module:
    """A loaded kernel. It is unloaded when nothing uses it."""

    def __init__(self, binary: bytes) -> None:
        self._library = host.load_library(binary)
        self._kernel = ctypes.addressof(ctypes.c_char.in_dll(self._library, "tg_kernel"))
        self._launch = _LAUNCH(("tegula_launch", _pool()))
        self._work: int = _Kernel.from_address(self._kernel).work
        self._least_threads = 1

    def let_wait(self, blocks: int) -> None:
        """Let so many blocks wait for each other, however few the cores."""
        self._least_threads = min(blocks, MOST_THREADS) if self._work == MOST_WORK else 1

    @property
    def launch(self) -> Callable[[tuple[int, int, int], bytes], None]:
        return self._debug if hasattr(self._library, "tg_probe") else self._run

    def _debug(self, grid: tuple[int, int, int], arguments: bytes) -> None:
        from tegula.cpu import debugger

        debugger.run(partial(self._run, grid, arguments), ctypes.c_void_p.in_dll(self._library, "tg_probe"))

    def _run(self, grid: tuple[int, int, int], arguments: bytes) -> None:
        """Run every block, and return when all have ended. Each argument lies in the low bytes of an 8-byte slot."""
        if address := self._launch(self._kernel, arguments, *grid, max(thread_count(), self._least_threads)):
            fault = _Fault.from_address(address)
            if fault.message is None:
                raise LaunchError("there is not enough memory for the kernel's tiles: make them smaller")
            message = f"assertion failed in block {tuple(fault.block)}: {fault.message.decode()}"
            loc = Loc(fault.file.decode(), fault.line)
            raise KernelFault(describe(message, loc), loc)


class Draft(Module):
    """A kernel that was built in haste. It is built well once its launches would have taken as long as that does."""

    def __init__(self, binary: bytes, source: str) -> None:
        from tegula.cpu.printer import load_products

        load_products(source)
        super().__init__(binary)
        self._source, self._seconds_left = source, len(source) * _SECONDS_TO_OPTIMIZE_A_BYTE
        self._seconds_for_a_block = min(self._work, _MOST_CREDIBLE_WORK) * _SECONDS_FOR_A_DRAFTS_OPERATION
        self._optimized: Module | None = None

    @property
    def launch(self) -> Callable[[tuple[int, int, int], bytes], None]:
        return self._debug if hasattr(self._library, "tg_probe") else self._run_the_better

    def _run_the_better(self, grid: tuple[int, int, int], arguments: bytes) -> None:
        if self._optimized is None and prod(grid) * self._seconds_for_a_block > self._seconds_left:
            from tegula.cpu.printer import build

            optimized = Module(build(self._source))
            optimized.let_wait(self._least_threads)
            self._optimized = optimized
        start = time.thread_time()
        (self._optimized or self)._run(grid, arguments)
        self._seconds_left -= time.thread_time() - start


def load(binary: bytes) -> Module:
    """Load what `build` gave."""
    return Module(binary)
