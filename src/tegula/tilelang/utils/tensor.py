"""Making up tensors for a kernel's parameters, and comparing results."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.utils.device import get_current_device


class TensorSupplyType(enum.Enum):
    """What made-up tensors hold. `Auto` is `Uniform` for floats of 16 bits or more, and `Integer` for the rest."""

    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


def map_torch_type(intype: Any) -> Any:
    """The PyTorch type that stores a type."""
    return DataType(intype).as_torch()


def is_float8_dtype(dtype: Any) -> bool:
    """Whether a type is a float of 8 bits."""
    return str(dtype).removeprefix("torch.").startswith("float8")


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer, device: Any = None
) -> Callable[[Any], Any]:
    """A function that makes up a tensor for a `KernelParam`."""
    import torch

    def supply(param: Any) -> Any:
        if not param.shape or not all(isinstance(size, int) for size in param.shape):
            raise ValueError(
                f"cannot make up an argument of type {param.dtype} and shape {param.shape}; pass the inputs"
            )
        kind, dtype, where = supply_type, DataType(param.dtype), device or get_current_device()
        shape = [*param.shape[:-1], param.shape[-1] * dtype.lanes]
        if dtype.bits < 8:
            packed = torch.randint(0, 256, [*shape[:-1], shape[-1] // 2], dtype=torch.uint8, device=where)
            return packed.view(dtype.as_torch())
        values = torch.empty(shape, dtype=torch.float32, device=where)
        whole = not dtype.element.is_float or (dtype.bits == 8 and kind is TensorSupplyType.Auto)
        if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
            values.fill_(kind is TensorSupplyType.One)
        elif whole or kind is TensorSupplyType.Integer:
            values.random_(*{"bool": (0, 2), "uint": (0, 3)}.get(dtype.element.kind, (-2, 3)))
        elif kind in (TensorSupplyType.Uniform, TensorSupplyType.Auto):
            values.uniform_(-1, 1)
        else:
            values.normal_(-1 if kind is TensorSupplyType.Normal else 0, 1)
        return values.to(dtype.as_torch())

    return supply


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    base_name: str = "LHS",
    ref_name: str = "RHS",
    **other_checks: bool,
) -> bool:
    """Raise AssertionError unless two tensors are close in all but a share of their elements."""
    import torch

    for name, wanted in (("shape", True), ("device", check_device), ("dtype", check_dtype)):
        if wanted and getattr(tensor_a, name) != getattr(tensor_b, name):
            raise AssertionError(f"the {name}s differ: {getattr(tensor_a, name)} and {getattr(tensor_b, name)}")
    wide = (
        torch.float32 if all(t.is_floating_point() and t.itemsize <= 4 for t in (tensor_a, tensor_b)) else torch.float64
    )
    a, b = tensor_a.to(wide), tensor_b.to(tensor_a.device).to(wide)
    far = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
    count, allowed = int(far.sum()), int(a.numel() * max_mismatched_ratio)
    summary = f"{count} of {a.numel()} elements differ by more than rtol={rtol}, atol={atol} ({allowed} may)"
    if verbose:
        print(summary)
    if count > allowed:
        first = tuple(far.nonzero()[0].tolist())
        raise AssertionError(
            f"{summary}; first at {first}: {base_name} {a[first].item()}, {ref_name} {b[first].item()}"
        )
    return True
