"""Marks and helpers for tests of kernels. The emulator and the CPU count as a GPU when they serve "cuda" tensors."""

from __future__ import annotations

import importlib.util
import operator
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tegula.tilelang.contrib import nvcc
from tegula.tilelang.utils.tensor import torch_assert_close

__all__ = ["main", "process_func", "regression", "requires_cuda", "set_random_seed", "torch_assert_close"]


class Requirement:
    """A mark that skips a test unless something holds. It works with or without a call."""

    def __init__(self, holds: Callable[[], bool], reason: str) -> None:
        self.holds, self.reason = holds, reason

    def marks(self) -> list[Any]:
        """The marks for `pytest.param` and `pytestmark`."""
        import pytest

        return [pytest.mark.skipif(not self.holds(), reason=f"needs {self.reason}")]

    def __call__(self, test: Any = None) -> Any:
        return self if test is None else self.marks()[0](test)


def _has_cuda() -> bool:
    import torch

    return bool(torch.cuda.is_available())


requires_cuda = requires_gpu = requires_cuda_or_cdna = Requirement(_has_cuda, "a CUDA device")
requires_llvm = Requirement(lambda: True, "the CPU target")
requires_rocm = requires_cdna = requires_gfx950 = Requirement(lambda: False, "an AMD GPU")
requires_metal = Requirement(lambda: False, "an Apple GPU")


def requires_package(*packages: str) -> Requirement:
    """Skip a test unless these packages are installed."""
    return Requirement(lambda: all(map(importlib.util.find_spec, packages)), " and ".join(packages))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Requirement:
    """Skip a test unless the device's compute capability compares so ("ge", "gt", "le", "lt" or "eq") with this one."""

    def holds() -> bool:
        version = nvcc.parse_compute_version(nvcc.get_target_compute_version())
        return _has_cuda() and getattr(operator, mode)(version, (major_version, minor_version))

    return Requirement(holds, f"compute capability {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_ge = partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = partial(requires_cuda_compute_version, mode="lt")
requires_cuda_compute_version_eq = partial(requires_cuda_compute_version, mode="eq")


def main() -> None:
    """Run the calling file's tests, and exit."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    """Seed Python's, NumPy's and PyTorch's generators."""
    import numpy as np
    import torch

    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(seed)


def process_func(func: Callable[..., float], name: str | None = None, /, **kwargs: Any) -> None:
    """Run a benchmark that returns milliseconds, and print them."""
    print(f"{name or func.__module__}: {func(**kwargs)} ms")


def regression(prefixes: tuple[str, ...] = ("regression_",), verbose: bool = True) -> None:
    """Run the calling module's benchmarks."""
    for name, function in sorted(sys._getframe(1).f_globals.items()):
        if name.startswith(tuple(prefixes)) and callable(function):
            function()
