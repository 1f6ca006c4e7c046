"""Thread-level code: calls of C functions, wide loads and stores, printing and assertions."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from tegula import ir
from tegula.tilelang.frontend import control, loops, tiles, vectors
from tegula.tilelang.frontend.buffers import Buffer, BufferRegion, Pointer, address_of, neighbours, region_of
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import PrimExpr, expr_of, index_of, truth, wrap
from tegula.tilelang.frontend.vectors import Vector, lanes_of
from tegula.tilelang.language.math_intrinsics import FUNCTIONS

__all__ = [
    "call_extern", "call_pure_extern", "device_assert", "dp4a", "evaluate", "ldg32", "ldg64", "ldg128", "ldg256",
    "lds32", "lds64", "lds128", "let", "meta_var", "stg32", "stg64", "stg128", "stg256", "sts32", "sts64", "sts128",
]  # fmt: skip

_C_FUNCTIONS = {
    **{
        f"{name}f": name for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "pow")
    },
    "__expf": "__exp",
    "__logf": "__log",
    "__log2f": "__log2",
    "fmaxf": "max",
    "fminf": "min",
    "fabsf": "abs",
    "fmaf": "fma",
    "__popc": "popcount",
    "__clz": "clz",
    "__ffs": "__ffs",
}
"""CUDA's functions that the IR has operators for, so that they run on every target."""


def _argument(value: Any) -> ir.Expr:
    return address_of(value, "an argument") if isinstance(value, Buffer | BufferRegion | Pointer) else expr_of(value)


def call_extern(*args: Any, dtype: Any = None) -> Any:
    """Call a C++ function from `prelude`, `T.import_source` or CUDA: `call_extern(dtype, name, *arguments)`."""
    kind, name, *operands = args if dtype is None else (dtype, *args)
    if name in _C_FUNCTIONS and not current().sources:
        return DataType(kind)(FUNCTIONS[_C_FUNCTIONS[name]](*operands))
    result = None if kind in ("", "void", "handle") else ir.Var("result", DataType(kind).element)
    arguments = tuple(map(_argument, operands))
    if kernel := current().kernel:
        kernel.lent.update(place.buffer.root for place in arguments if isinstance(place, ir.Address))
    current().emit(ir.Extern(name, arguments, result))
    return None if result is None else wrap(result)


call_pure_extern = call_extern


def evaluate(value: Any) -> None:
    """Nothing more to do: an operation takes effect where it is written."""


def meta_var(value: Any) -> Any:
    """The value itself."""
    return value


def let(v: PrimExpr, value: Any) -> None:
    """Give a value to a variable made by calling a type, as in `T.int32()`."""
    v.expr = current().snapshot("value", expr_of(value, v.expr.dtype))


def ldg(load_or_buf: Any, index: Any = None) -> Any:
    """An element of a tensor that the kernel does not write."""
    return load_or_buf if index is None else load_or_buf[index]


def _words(bits: int) -> DataType:
    return DataType("uint32").with_lanes(bits // 32)


def _covered(operand: Any, bits: int) -> list[Any]:
    dtype = region_of(operand, "this operand").dtype
    return neighbours(operand, max(bits // (dtype.bits * dtype.lanes), 1))


def _wide_load(bits: int) -> Callable[..., Any]:
    def function(src: Any, pred: Any = None) -> Any:
        value = vectors.reinterpret(Vector(_covered(src, bits)), _words(bits))
        return value if pred is None else control.select(pred, value, 0)

    function.__doc__ = f"{bits} bits from an element on, as uint32 lanes; zeros where `pred` is false."
    return function


def _wide_store(bits: int) -> Callable[..., None]:
    def function(dst: Any, value: Any, pred: Any = None) -> None:
        trace, elements = current(), _covered(dst, bits)
        dtype = elements[0].dtype
        pieces = lanes_of(vectors.reinterpret(value, dtype.with_lanes(dtype.lanes * len(elements))))
        with trace.when(ir.TRUE if pred is None else truth(pred)):
            lanes = iter([trace.snapshot("lane", piece.expr) for piece in pieces])
            for element in elements:
                element.assign(Vector(itertools.islice(lanes, dtype.lanes)))

    function.__doc__ = f"Write {bits} bits from an element on, unless `pred` is false."
    return function


ldg32, ldg64, ldg128, ldg256 = map(_wide_load, (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = map(_wide_store, (32, 64, 128, 256))
lds32, lds64, lds128, sts32, sts64, sts128 = ldg32, ldg64, ldg128, stg32, stg64, stg128


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Add the dot product of four int8 elements of `A` and of `B` to an int32 element of `C`."""
    for name, operand, dtype in (("A", A, "int8"), ("B", B, "int8"), ("C", C, "int32")):
        if (given := region_of(operand, name).dtype) != dtype:
            raise KernelError(f"dp4a requires {dtype} for {name}, not {given}")
    a, b = (vectors.reinterpret(Vector(neighbours(operand, 4)), DataType("int32")).expr for operand in (A, B))
    (total,) = neighbours(C, 1)
    total.assign(current().call_for(ir.INT32, "dp4a", a, b, total.expr))


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stop the kernel with a message where a condition fails."""
    current().emit(ir.Assert(truth(condition), msg or "T.device_assert failed"))


def print_(obj: Any = None, msg: str = "", warp_group_id: Any = 0, warp_id: Any = 0) -> None:
    """Print a message or a scalar from each thread that gets here, or a buffer's elements once for each block."""
    trace = current()
    kernel = trace.open_kernel("T.print")
    x, y, z = kernel.block_ids
    start: tuple[str | ir.Expr, ...] = (f"{msg} " * bool(msg) + "block (", x, ", ", y, ", ", z, ")")
    if not tiles.has_extent(obj):
        shown = [] if obj is None else [obj] if isinstance(obj, str) else list(map(expr_of, lanes_of(obj)))
        trace.emit(
            ir.Print((*start, " thread ", kernel.thread, ":" * bool(shown), *(p for s in shown for p in (" ", s))))
        )
        return
    tile, name = tiles.tile_of(obj, "obj"), region_of(obj, "obj").buffer.name
    if tile.scope is ir.Scope.FRAGMENT:
        source, tile = tile, tiles.scratch(f"{name}_printed", tile.shape, tile.buffer.dtype, ir.Scope.SHARED)
        tiles.move(source, tile)
    chosen = ir.equal(kernel.thread, index_of(warp_group_id * 128 + warp_id * 32))
    with trace.when(ir.TRUE if tile.scope is ir.Scope.LOCAL else chosen), loops.nested(tile.extents) as coords:
        place = [part for coord in coords for part in (", ", coord)][1:]
        trace.emit(ir.Print((*start, f": {name}[", *place, "] = ", expr_of(tile.at(coords)))))
