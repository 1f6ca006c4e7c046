"""Reductions and scans that add or multiply narrow floats work in float32, and round each result once.

Otherwise the result would depend on the order, and a long sum would stall: in bfloat16, 256 + 1 is 256.
"""

from __future__ import annotations

from dataclasses import replace

from tegula import ir

_ROUNDING = frozenset({"add", "sub", "mul", "fma"})
_OF_THE_FORMAT = frozenset({"bitcast", "nextafter", "cast_rz"})
"""Operators that mean something else in another type."""


def widen_sums(kernel: ir.Kernel) -> ir.Kernel:
    def rule(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
        return _widened(stmt) if isinstance(stmt, ir.Reduce | ir.Scan) and _rounds_each_step(stmt.combiner) else stmt

    return replace(kernel, body=ir.transform(kernel.body, rule))


def _is_narrow(dtype: ir.DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _wide(dtype: ir.DType) -> ir.DType:
    return ir.FLOAT32 if _is_narrow(dtype) else dtype


def _rounds_each_step(combiner: ir.Combiner) -> bool:
    ops = {node.op for node in ir.nodes(*combiner.results) if isinstance(node, ir.Apply)}
    return any(_is_narrow(var.dtype) for var in combiner.left) and bool(ops & _ROUNDING) and not ops & _OF_THE_FORMAT


def _in_float32(combiner: ir.Combiner) -> ir.Combiner:
    left, right = (tuple(ir.Var(v.name, _wide(v.dtype)) for v in side) for side in (combiner.left, combiner.right))
    done: dict[ir.Expr, ir.Expr] = dict(zip((*combiner.left, *combiner.right), (*left, *right), strict=True))
    for node in ir.nodes(*combiner.results, skip=done.__contains__):
        if not isinstance(node, ir.Apply):
            done[node] = ir.cast(node, _wide(node.dtype))
        elif node.op == "cast":
            done[node] = ir.cast(done[node.args[0]], _wide(node.dtype))
        else:
            done[node] = ir.Apply(node.op, tuple(done[arg] for arg in node.args), _wide(node.dtype))
    identity = combiner.identity and tuple(ir.Const(value.value, _wide(value.dtype)) for value in combiner.identity)
    return ir.Combiner(left, right, tuple(done[result] for result in combiner.results), identity)


def _widened(stmt: ir.Reduce | ir.Scan) -> ir.Block:
    b = ir.Builder(stmt.loc)

    def twin(buffer: ir.Buffer) -> ir.Buffer:
        narrow = _is_narrow(buffer.dtype)
        return b.allocate(f"{buffer.name}_wide", ir.FLOAT32, buffer.extents, buffer.scope) if narrow else buffer

    def convert(sources: tuple[ir.Buffer, ...], targets: tuple[ir.Buffer, ...]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source is not target:
                with b.parallel(source.extents) as coords:
                    b.store(target.at(*coords), source[coords])

    sources, results = tuple(map(twin, stmt.sources)), tuple(map(twin, stmt.results))
    convert(stmt.sources, sources)
    b.emit(replace(stmt, sources=sources, results=results, combiner=_in_float32(stmt.combiner)))
    convert(results, stmt.results)
    return b.finish()
