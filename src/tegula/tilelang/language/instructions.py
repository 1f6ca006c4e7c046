"""Single instructions, named as in PTX or in TVM's table of intrinsics."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tegula import ir
from tegula.tilelang.frontend import vectors
from tegula.tilelang.frontend.buffers import address_of
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import constant, expr_of, wrap
from tegula.tilelang.language.customize import pointer_at
from tegula.tilelang.language.math_intrinsics import FUNCTIONS
from tegula.tilelang.language.reduce_op import Monoid

__all__ = ["call_intrin", "ptx_ldmatrix", "ptx_mma"]

_PTX_TYPES = {
    "fp16": "f16", "float16": "f16", "bf16": "bf16", "bfloat16": "bf16", "tf32": "tf32", "fp32": "f32",
    "float32": "f32", "int8": "s8", "uint8": "u8", "int32": "s32", "e4m3": "e4m3", "e5m2": "e5m2",
}  # fmt: skip
_PRODUCTS = {
    "f32": ({"f16"}, {"bf16"}, {"tf32"}, {"e4m3", "e5m2"}),
    "f16": ({"f16"},),
    "s32": ({"s8", "u8"},),
}
"""For each accumulator's type, the sets of operands' types that go together."""


def _registers(data: Any, index: Any) -> ir.Address:
    place = address_of(pointer_at(data, index), "an operand")
    if place.buffer.scope is not ir.Scope.LOCAL:
        raise KernelError(f"{place.buffer.name} must be a buffer from T.alloc_local", "use T.gemm for tiles")
    return place


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: bool = False,
    operator: Any = None,
) -> None:
    """One `mma.sync` of a warp, on the registers that start at these elements of local buffers."""
    c, a, b = (_PTX_TYPES.get(str(name), "") for name in (C_dtype, A_dtype, B_dtype))
    a, b = ("tf32" if name == "f32" else name for name in (a, b))
    if not any({a, b} <= together for together in _PRODUCTS.get(c, ())):
        raise KernelError(f"T.ptx_mma does not support {A_dtype} times {B_dtype} into {C_dtype}")
    if (A_layout, B_layout) != ("row", "col") or operator:
        raise KernelError('T.ptx_mma supports the layouts "row" and "col", with no operator')
    if saturate and c != "s32":
        raise KernelError("T.ptx_mma can saturate only a product of integers")
    places = _registers(accumulator, c_index), _registers(multiplicand_a, a_index), _registers(multiplicand_b, b_index)
    current().call("mma", *places, params=[shape, c, a, b, int(bool(saturate))])


def ptx_ldmatrix(trans: Any, num: Any, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    """One `ldmatrix` of a warp: each lane points at a row of shared memory, and gets a word of each matrix."""
    row, count = address_of(src_access_ptr, "the source"), constant(num, "the number of matrices")
    if row.buffer.scope is not ir.Scope.SHARED or count not in (1, 2, 4):
        raise KernelError("T.ptx_ldmatrix loads 1, 2 or 4 matrices from shared memory")
    current().call("ldmatrix", _registers(dst_access_ptr, 0), row, params=[count, int(bool(trans))])


def _keeping_nan(op: str, a: Any, b: Any) -> Any:
    """TileLang has these for 16-bit floats, and takes the plain operator for others."""
    left = expr_of(a)
    return wrap(Monoid.named(op, left.dtype, keeps_nan=left.dtype.bits == 16)(left, expr_of(b, left.dtype)))


_INTRINSICS: dict[str, Callable[..., Any]] = {
    "tl.max_nan": partial(_keeping_nan, "max"),
    "tl.min_nan": partial(_keeping_nan, "min"),
    "tl.pack_b16": lambda low, high: vectors.reinterpret(vectors.Vector([low, high]), DataType("uint32")),
}


class Op(str):
    """The name of an intrinsic."""

    @classmethod
    def get(cls, op_name: str) -> Op:
        """The intrinsic of a name. It is refused only where it is called."""
        return cls(op_name)


def call_intrin(dtype: Any, func_name: str, *args: Any) -> Any:
    """Call one of the scalar intrinsics of TVM or TileLang."""
    family, _, name = func_name.partition(".")
    function = _INTRINSICS.get(func_name) or (FUNCTIONS.get(name) if family in ("tir", "tirx", "tl") else None)
    if function is None:
        hint = "write the kernel with T.Kernel and the tile ops"
        raise KernelError(f"T.call_intrin of {func_name} is not supported: it is one of TVM's internals", hint)
    return DataType(dtype)(function(*args))
