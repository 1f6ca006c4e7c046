"""A script's own PyTorch code, once its kernels no longer run: the reference results, and the comparisons with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from tegula.explain.standin import StandIn

_PRODUCTS = {
    *("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d"),
}
_PER_OPERATION = {torch.float32: 16, torch.float64: 8}
"""Multiply-adds in the time of one operation on an element. Most CPUs have no instructions for the narrower types."""


class Thrift(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Gives zeros for the products that the budget does not cover, and from then on finds all tensors close."""

    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self.stand_in = stand_in

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _PRODUCTS and "out" not in kwargs:
            tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if not self.stand_in.affords(_work(name, tensors), f"PyTorch's {name.strip('_')}"):
                shapes, keywords = _pytree.tree_map_only(torch.Tensor, _without_values, (args, kwargs))
                return _zeros_like(function(*shapes, **keywords), tensors)
        if not self.stand_in.has_values and name in ("allclose", "equal", "isclose"):
            return torch.ones_like(function(*args, **kwargs)) if name == "isclose" else True
        return function(*args, **kwargs)


def _work(name: str, tensors: Sequence[Any]) -> float:
    """But for attention, as if the largest operand were multiplied by a square matrix of the next one's size."""
    largest, *rest = sorted(tensors, key=lambda tensor: -tensor.numel())
    other = rest[0] if rest else largest
    depth = 2 * other.shape[-2] if name.endswith("attention") else math.sqrt(math.prod(other.shape[-2:]))
    return float(largest.numel() * depth / _PER_OPERATION.get(largest.dtype, 1))


def _without_values(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _zeros_like(result: Any, inputs: Sequence[Any]) -> Any:
    """They depend on the inputs, so that each of those still gets a gradient."""
    zeros = inputs[0].new_zeros(result.shape, dtype=result.dtype)
    return sum((tensor.flatten()[:0].sum().to(result.dtype) for tensor in inputs if tensor.requires_grad), zeros)
