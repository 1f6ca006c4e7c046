"""A kernel's parameters, and their JSON form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tegula import ir
from tegula.ir import serialize
from tegula.tilelang.frontend.buffers import Buffer
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.values import PrimExpr, Var, number, plain


@dataclass
class KernelParam:
    """The type and the shape of a parameter. A scalar's shape is empty."""

    dtype: DataType
    shape: list[Any]

    @classmethod
    def of(cls, param: Buffer | Var) -> KernelParam:
        """The description of a tensor or a scalar."""
        return cls(param.dtype, list(param.shape) if isinstance(param, Buffer) else [])

    from_buffer = from_var = of

    def is_scalar(self) -> bool:
        return not self.shape

    def is_unsigned(self) -> bool:
        return self.dtype.startswith("uint")

    def is_boolean(self) -> bool:
        return self.dtype == "bool"

    def is_float8(self) -> bool:
        return self.dtype.startswith("float8")

    def is_float4(self) -> bool:
        return self.dtype.is_float4()

    def torch_dtype(self) -> Any:
        """The PyTorch type that stores it."""
        return self.dtype.as_torch()


def dump_kernel_params(params: Sequence[KernelParam]) -> str:
    """JSON for some parameters. A symbol that two of them share stays shared."""
    return serialize.dumps([{"dtype": str(param.dtype), "shape": list(map(number, param.shape))} for param in params])


def _size(size: Any) -> int | PrimExpr:
    if isinstance(size, ir.Expr):
        return plain(size)  # type: ignore[no-any-return]
    if type(size) is not int:
        raise ValueError(f"{size!r} is not a size")
    return size


def load_kernel_params(text: str) -> list[KernelParam]:
    """Rebuild what `dump_kernel_params` wrote. This runs no code, and raises ValueError for any other text."""
    try:
        return [KernelParam(DataType(item["dtype"]), list(map(_size, item["shape"]))) for item in serialize.loads(text)]
    except (KeyError, TypeError) as error:
        raise ValueError(f"the text does not describe a kernel's parameters: {error}") from None
