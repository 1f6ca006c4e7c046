"""The tile shapes that suit Tegula's schedules, offered beside Inductor's own, which were tuned for Triton."""

from __future__ import annotations

import copy
import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tegula import dropin
from tegula.dropin.advice import around

# For Hopper and 16-bit types. A shape is its tile's sizes, then its stages and its warps.
_PRODUCTS = [(128, 256, 64, 4, 8), (256, 128, 64, 4, 8)]
_ATTENTION = {64: [(128, 64, 3, 8)], 128: [(128, 128, 3, 8)], 256: [(128, 64, 2, 8)]}
"""By the size of a head."""
_FEW_LOADS, _MANY_ROWS = 4, 2048
_LONG = 1 << 24
"""Elements, enough for blocks of 2,048 to fill a GPU several times over."""


def _is_hopper() -> bool:
    return bool(torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0))


def adapt_choices(module: ModuleType) -> None:
    """Add to what `InductorChoices` gives, so that a user's subclass of it has these shapes too."""
    if dropin.is_serving():
        module.config.benchmark_epilogue_fusion = False  # Inductor cannot time a fusion on the CPU
    heuristic = module.CUDAConfigHeuristic
    configs = sys.modules[heuristic.__module__]

    @around(heuristic, "__init__")
    def with_products(start: Callable[[Any], None], self: Any) -> None:
        start(self)
        if _is_hopper():
            self.mm_configs = [*self.mm_configs, *(configs.GemmConfig(*shape) for shape in _PRODUCTS)]

    @around(heuristic, "get_flex_attn_fwd_configs")
    def with_attention(own: Callable[..., list[Any]], self: Any, head_dim: int, *args: Any) -> list[Any]:
        theirs, suits = own(self, head_dim, *args), _is_hopper() and (torch.bfloat16 in args or torch.float16 in args)
        ours = [configs.FlexConfig(*shape) for shape in _ATTENTION.get(head_dim, ()) if suits]
        _first_that_fits().is_due = len(theirs) == 1
        return [*ours, *(config for config in theirs if config not in ours)]


def pointwise_shapes(size_hints: Any, configs: list[Any], loads: int) -> list[Any]:
    """Over 16-bit tensors, two elements for each thread never won. Sixteen did in long kernels with few loads."""
    shapes = [(config.kwargs, config.num_warps) for config in configs]
    if shapes != [({"XBLOCK": 1024}, 4), ({"XBLOCK": 512}, 8)]:
        return configs
    block = 2048 if size_hints["x"] >= _LONG and loads <= _FEW_LOADS else 1024
    return [type(configs[0])({"XBLOCK": block}, num_warps=4, num_stages=configs[0].num_stages)]


def reduction_shapes(size_hints: Any, configs: list[Any]) -> list[Any]:
    """Where the rows of 16-bit tensors fill the device, half the warps load whole vectors and have less to combine."""
    if len(configs) > 1 or configs[0].kwargs.get("XBLOCK") != 1 or size_hints.get("x", 0) < _MANY_ROWS:
        return configs
    (config := copy.copy(configs[0])).num_warps = min(configs[0].num_warps, 8)
    return [config]


class _FirstThatFits(threading.local):
    """Where Inductor had one shape it times nothing, and that stays so. Its own serves masks with smaller blocks."""

    is_due = False

    def __call__(self, choices: list[Any]) -> list[Any]:
        is_due, self.is_due = self.is_due, False
        if is_due and not choices:
            raise ValueError("the mask's blocks must be multiples of BLOCK_M and BLOCK_N: set those in kernel_options")
        return choices[:1] if is_due and all("flex_attention" in choice.name for choice in choices) else choices


@functools.cache
def _first_that_fits() -> _FirstThatFits:
    from torch._inductor.select_algorithm import add_preprocessing_fn

    add_preprocessing_fn(chooser := _FirstThatFits())
    return chooser
