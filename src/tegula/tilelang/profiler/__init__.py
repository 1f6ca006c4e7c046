"""Checking and timing a kernel on inputs that are made up to fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tegula import ir
from tegula.tilelang.engine.param import KernelParam
from tegula.tilelang.frontend.values import expr_of
from tegula.tilelang.profiler.bench import do_bench
from tegula.tilelang.utils.tensor import TensorSupplyType, get_tensor_supply, is_float8_dtype, torch_assert_close

__all__ = ["Profiler", "do_bench"]


def as_list(results: Any) -> list[Any]:
    return [] if results is None else list(results) if isinstance(results, list | tuple) else [results]


def compare(results: Any, expected: Any, **tolerances: float) -> None:
    """Raise AssertionError unless a kernel's results are close to a reference's."""
    ours, theirs = as_list(results), as_list(expected)
    if len(ours) != len(theirs):
        raise AssertionError(f"the kernel gives {len(ours)} results and the reference gives {len(theirs)}")
    for pair in zip(ours, theirs, strict=True):
        if all(tensor is not None for tensor in pair):
            a, b = (tensor.float() if is_float8_dtype(tensor.dtype) else tensor for tensor in pair)
            torch_assert_close(a, b, base_name="kernel", ref_name="reference", **tolerances)  # type: ignore[arg-type]


def _with_sizes(param: KernelParam, sizes: Mapping[str, int]) -> KernelParam:
    def settle(size: Any) -> Any:
        expr = expr_of(size)
        value = ir.value_of(expr, {var: sizes[var.name] for var in expr.vars if var.name in sizes})
        return size if value is None else value

    return replace(param, shape=list(map(settle, param.shape)))


@dataclass
class Profiler:
    """What `JITKernel.get_profiler` gives."""

    params: list[KernelParam]
    result_idx: list[int]
    supply_type: TensorSupplyType
    adapter: Any

    @property
    def func(self) -> Any:
        """The kernel."""
        return self.adapter

    def __call__(self, *args: Any) -> Any:
        return self.adapter(*args)

    def _get_params(self, with_output: bool = False) -> list[KernelParam]:
        return [param for place, param in enumerate(self.params) if with_output or place not in self.result_idx]

    def _get_inputs(self, with_output: bool = False, dynamic_symbolic_constraints: Any = None) -> list[Any]:
        supply = get_tensor_supply(self.supply_type, "cpu" if self.adapter.launcher.target == "cpu" else None)
        return [
            supply(_with_sizes(param, dynamic_symbolic_constraints or {})) for param in self._get_params(with_output)
        ]

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Raise AssertionError unless the kernel's results are close to the reference's."""
        check = partial(compare, atol=atol, rtol=rtol, max_mismatched_ratio=max_mismatched_ratio)
        self.manual_assert_close(reference_program, input_tensors, check)

    def manual_assert_close(
        self, reference_program: Any, input_tensors: Any = None, manual_check_prog: Any = None
    ) -> None:
        """Give the lists of the kernel's and the reference's results to `manual_check_prog`."""
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        expected = as_list(reference_program(*inputs))
        manual_check_prog(as_list(self.adapter(*inputs)), expected)

    def assert_consistent(self, repeat: int = 10) -> None:
        """Raise AssertionError unless several runs on one input agree."""
        inputs = self._get_inputs()
        first = self.adapter(*inputs)
        for _ in range(repeat):
            compare(self.adapter(*inputs), first, rtol=1e-5, atol=1e-8, max_mismatched_ratio=0)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Call the kernel, or `func`."""
        return (func or self.adapter)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        """The time of the kernel, or of `func`, in milliseconds. The options are those of `do_bench`."""
        inputs = self._get_inputs(False, dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        return do_bench(partial(func or self.adapter, *inputs), warmup, rep, **options)
