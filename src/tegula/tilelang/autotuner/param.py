"""What the autotuner is told, and what it finds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tegula.tilelang.frontend.functions import PrimFunc
from tegula.tilelang.jit.kernel import JITKernel
from tegula.tilelang.utils.tensor import TensorSupplyType


@dataclass(frozen=True)
class ProfileArgs:
    """How candidates are fed, checked and timed."""

    warmup: float = 25
    rep: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[..., Any] | None = None
    """Makes the inputs from the kernel's `KernelParam`s."""
    ref_prog: Callable[..., Any] | None = None
    """Gives the right results; a candidate that does not match them is dropped."""
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None


@dataclass(frozen=True)
class AutotuneResult:
    """The fastest candidate. Times are in milliseconds."""

    latency: float | None
    config: Mapping[str, Any]
    ref_latency: float | None
    kernel: JITKernel

    @property
    def func(self) -> PrimFunc:
        """The traced function."""
        return self.kernel.prim_func

    @property
    def libcode(self) -> str:
        """The generated code."""
        return self.kernel.get_kernel_source()
