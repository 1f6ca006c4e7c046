"""Where elements lie, which qualifiers their accesses keep, and which atomics the support code has."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from tegula import ir
from tegula.codegen.syntax import tag
from tegula.errors import CompileError
from tegula.ir.simplify import simplify

_EVICTION = ("evict_first", "evict_last", "evict_normal", "no_allocate")
_LOAD_HINTS = ("cv", "ca", "cg", "cs", "lu", "nc", *_EVICTION)
_STORE_HINTS = ("wt", "wb", "cg", "cs", *_EVICTION)
_ON_BITS = ("load", "store", "exchange", "cas")


@lru_cache(1024)
def flat_index(access: ir.Access) -> ir.Expr:
    """The element's distance from the start of its root buffer, in 64 bits where 32 may not hold it."""
    buffer = access.buffer
    limits = ir.INT32.limits

    def total(dtype: ir.DType) -> ir.Expr:
        pairs = zip(access.args, buffer.strides, strict=True)
        terms = [ir.cast(index, dtype) * ir.cast(stride, dtype) for index, stride in pairs]
        return ir.sum_of([ir.cast(buffer.offset, dtype), *terms])

    def most(expr: ir.Expr) -> int:
        return max(-expr.range.low, expr.range.high)

    if buffer.scope is ir.Scope.GLOBAL:
        axes = zip(access.args, buffer.shape, buffer.strides, strict=True)
        reach = most(buffer.offset) + sum(min(most(index), most(extent)) * most(step) for index, extent, step in axes)
        if reach > limits[1]:
            return simplify(total(ir.INT64))
    return simplify(total(ir.INT32))


def qualifier(access: ir.Access) -> str | None:
    """The one hint that a scalar access keeps, since PTX lets few of them combine."""
    if "volatile" in access.hints:
        return "volatile"
    if access.buffer.scope is not ir.Scope.GLOBAL:
        return None
    known = _LOAD_HINTS if isinstance(access, ir.Load) else _STORE_HINTS
    return next((hint for hint in known if hint in access.hints), None)


def atomic_type(stmt: ir.Atomic) -> ir.DType | None:
    """The type in which one support function does an atomic; None if it takes a loop of compare-and-swap."""
    dtype = stmt.target.buffer.dtype
    if dtype.bits < 8:
        raise CompileError(f"there are no atomics on {dtype}", stmt.loc, "use an element type of 8 bits or more")
    bits = ir.integer_type(dtype.bits, signed=False)
    if stmt.op in ("load", "store", "cas"):
        return bits
    if stmt.op == "add" and dtype.is_float:
        return dtype if dtype.bits >= 16 else None
    if dtype.bits < 32 or (dtype.is_float and stmt.op in ("min", "max")):
        return None
    return dtype if stmt.op in ("min", "max") else bits


def atomic_function(stmt: ir.Atomic, dtype: ir.DType) -> str:
    """The name of that support function. A reduction, which returns nothing, does not make the thread wait."""
    reduces = stmt.result is None and stmt.op not in _ON_BITS and stmt.order in ("relaxed", "release")
    space = "global" if stmt.target.buffer.scope is ir.Scope.GLOBAL else "shared"
    return f"tg_{'red' if reduces else 'atomic'}_{stmt.op}_{tag(dtype)}_{space}_{stmt.order}_{stmt.reach}"


def swap_loop(stmt: ir.Atomic) -> tuple[ir.Block, ir.Expr]:
    """An unmasked atomic as a loop of compare-and-swap, and the old value after that loop."""
    build, dtype = ir.Builder(stmt.loc), stmt.target.buffer.dtype
    bits = ir.integer_type(dtype.bits, signed=False)
    target = stmt.target.with_args(tuple(build.snapshot("index", index) for index in stmt.target.args))
    assert isinstance(target, ir.Address)
    value = build.snapshot("value", stmt.operands[0])
    current, first, seen = build.allocate("current", dtype), ir.Var("first", dtype), ir.Var("seen", dtype)
    build.emit(ir.Atomic("load", target, (), first, reach=stmt.reach))
    build.store(current.at(), first)
    with build.while_(ir.TRUE):
        old = build.let("old", current[()])
        op = {"add": "or", "max": "or", "min": "and"}.get(stmt.op, stmt.op) if dtype is ir.BOOL else stmt.op
        wanted = value if op == "exchange" else ir.apply(op, old, value)
        if op == "max" and dtype.is_float:
            wanted = ir.select(ir.apply("isnan", old), old, ir.select(ir.apply("isnan", value), value, wanted))
        new = build.let("wanted", wanted)
        if stmt.order == "relaxed":
            with build.when(ir.equal(ir.bitcast(new, bits), ir.bitcast(old, bits))):
                build.emit(ir.Break())
        build.emit(replace(stmt, op="cas", target=target, operands=(old, new), result=seen, mask=ir.TRUE))
        with build.when(ir.equal(ir.bitcast(seen, bits), ir.bitcast(old, bits))):
            build.emit(ir.Break())
        build.store(current.at(), seen)
    return build.finish(), current[()]
