"""Atomic updates of elements and of whole tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast, get_args

from tegula import ir
from tegula.tilelang.frontend import loops, tiles
from tegula.tilelang.frontend.buffers import neighbours, region_of
from tegula.tilelang.frontend.hints import check_annotations
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.parameters import launch_vars
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import PrimExpr, expr_of, wrap
from tegula.tilelang.frontend.vectors import Vector, lanes_of

__all__ = [
    "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_and", "atomic_load", "atomic_max", "atomic_min", "atomic_or",
    "atomic_store", "atomic_xor",
]  # fmt: skip

_ORDERS = {"load": ("relaxed", "acquire", "seq_cst"), "store": ("relaxed", "release", "seq_cst")}


def _order(op: str, name: str | None) -> ir.MemoryOrder:
    order, allowed = {None: "relaxed", "consume": "acquire"}.get(name, name), _ORDERS.get(op, get_args(ir.MemoryOrder))
    if order not in allowed:
        raise KernelError(f"atomic_{op} does not support memory_order={name!r}", f"use one of {', '.join(allowed)}")
    return cast(ir.MemoryOrder, order)


def _element(op: ir.AtomicOp, dst: Any, values: list[Any], order: str | None, fetch: bool) -> Any:
    trace, region = current(), region_of(dst, "the target of an atomic")
    place, inside = region.buffer.locate(region.starts)
    dtype = place.buffer.dtype
    if place.buffer.scope not in (ir.Scope.GLOBAL, ir.Scope.SHARED):
        message = f"atomics work on global and shared memory, but {region.buffer.name} is {place.buffer.scope.value}"
        raise KernelError(message, "use an ordinary assignment, or T.alloc_reducer")
    if dtype.is_float and op in ("and", "or", "xor"):
        raise KernelError(f"atomic_{op} needs integers, but {region.buffer.name} is {dtype}")
    result = ir.Var("previous", dtype) if fetch else None
    trace.emit(
        ir.Atomic(op, place, tuple(expr_of(value, dtype) for value in values), result, inside, _order(op, order))
    )
    return None if result is None else wrap(result)


def _is_one_tile(tile: tiles.Tile) -> bool:
    """Whether all threads are sure to name the same slice. The block then updates it once, as TileLang does."""
    trace = current()
    same = {var for nest in trace.nests for var in nest.vars}
    same.update(trace.kernel.block_ids if trace.kernel else (), launch_vars())
    return all(start.vars <= same for start in tile.region.starts)


def _update(op: ir.AtomicOp) -> Callable[..., Any]:
    def function(
        dst: Any,
        value: Any,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: Any = None,
    ) -> Any:
        check_annotations(annotations, f"T.atomic_{op}")
        if not (tiles.has_extent(dst) or tiles.has_extent(value)):
            return _element(op, dst, [value], memory_order, return_prev)
        if return_prev:
            raise KernelError("return_prev is not supported for an atomic on a whole tile", "update single elements")
        if tiles.has_extent(value) or hasattr(value, "buffer"):
            source, target = tiles.paired(value, dst, f"T.atomic_{op}")
            once = source.scope is ir.Scope.LOCAL and tiles.has_extent(value) and _is_one_tile(target)
            with tiles.each_element(*([target] if once else [source, target])) as coords:
                _element(op, target.at(coords), [source.at(coords)], memory_order, False)
        else:
            target = tiles.squeezed(dst, "the target of an atomic")
            with tiles.each_element(target) as coords:
                _element(op, target.at(coords), [value], memory_order, False)
        return None

    function.__name__ = function.__qualname__ = f"atomic_{op}"
    function.__doc__ = (
        f"Atomic {op} of a value into an element, or of a tile into a tile. `return_prev` gives the old one."
    )
    return function


atomic_add, atomic_max, atomic_min = _update("add"), _update("max"), _update("min")
atomic_and, atomic_or, atomic_xor = _update("and"), _update("or"), _update("xor")


def _add_several(count: int, dst: Any, value: Any, return_prev: bool) -> Any:
    if not return_prev and not isinstance(value, Vector):  # a loop, which the back end can make one instruction
        source, target = (region_of(operand, "this operand").fixed() for operand in (value, dst))
        with loops.nested([ir.Const(count)], vectorize=True) as step:
            into, lane = (r.buffer.element(r.indices([len(r.starts) - 1], step)) for r in (target, source))
            _element("add", into, [lane], None, False)
        return None
    values = lanes_of(value, count) if isinstance(value, Vector) else neighbours(value, count)
    pairs = zip(neighbours(dst, count), values, strict=True)
    previous = [_element("add", target, [lane], None, return_prev) for target, lane in pairs]
    return Vector(previous) if return_prev else None


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Add two neighbouring elements into two others, each atomically."""
    return _add_several(2, dst, value, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Add four neighbouring elements into four others, each atomically."""
    return _add_several(4, dst, value, return_prev)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> PrimExpr:
    """Read an element atomically."""
    return cast(PrimExpr, _element("load", src, [], memory_order, True))


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    """Write an element atomically."""
    _element("store", dst, [src], memory_order, False)
