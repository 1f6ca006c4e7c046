"""Make the bounds of global buffers explicit, so that a printer only has to index."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tegula import ir
from tegula.ir.simplify import simplify
from tegula.passes.facts import Facts


def in_bounds(access: ir.Access) -> ir.Expr:
    """The condition that an element lies inside its global buffer, without the parts that ranges prove."""
    return simplify(ir.all_of(map(simplify, _bounds(access.buffer, access.args))))


def guard_bounds(kernel: ir.Kernel) -> ir.Kernel:
    """Guard each load, store and atomic of a global element by those of its bounds that are not known to hold.

    Regions, and addresses that are handed to calls, are left to whoever lowers them.
    """
    return replace(kernel, body=tuple(_guard_block(kernel.body, Facts.of(kernel))))


def _bounds(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> Iterator[ir.Expr]:
    if buffer.scope is ir.Scope.GLOBAL:
        for index, extent in zip(indices, buffer.shape, strict=True):
            if extent is not ir.UNBOUNDED:
                at, end = (value if value.dtype.is_signed else ir.cast(value, ir.INT64) for value in (index, extent))
                yield at >= 0
                yield at < end


def _unproved(old: ir.Access, new: ir.Access, facts: Facts) -> ir.Expr:
    """The bounds to check. Facts speak of the indices as they were; the check needs them with their own guards."""
    pairs = zip(_bounds(old.buffer, old.args), _bounds(new.buffer, new.args), strict=True)
    return ir.all_of(simplify(check) for bound, check in pairs if not facts.prove(bound))


def _guard_block(block: ir.Block, facts: Facts) -> Iterator[ir.Stmt]:
    for stmt in block:
        yield _guard_stmt(stmt, facts)


def _guard_stmt(stmt: ir.Stmt, facts: Facts) -> ir.Stmt:
    if isinstance(stmt, ir.Store) and stmt.target.buffer.scope is ir.Scope.GLOBAL:
        target = stmt.target.moved(stmt.target.buffer, [_guard_loads(index, facts) for index in stmt.target.args])
        inside = _unproved(stmt.target, target, facts)
        store = replace(stmt, target=target, value=_guard_loads(stmt.value, facts.given([inside])))
        return store if inside is ir.TRUE else ir.If(inside, (store,), loc=stmt.loc)
    guarded = ir.map_operands(stmt, lambda operand: _guard_loads(operand, facts))
    if isinstance(stmt, ir.Atomic) and isinstance(guarded, ir.Atomic):
        return replace(guarded, mask=guarded.mask & _unproved(stmt.target, guarded.target, facts.given([stmt.mask])))
    inner = facts.inside(stmt)
    return ir.map_blocks(guarded, lambda block: _guard_block(block, next(inner)))


def _guard_loads(root: ir.Expr, facts: Facts) -> ir.Expr:
    order = list(ir.nodes(root, skip=lambda node: not node.reads_memory))
    loads = {node for node in order if isinstance(node, ir.Load) and in_bounds(node) is not ir.TRUE}
    if not loads:
        return root
    chosen = selected_when(order)
    done: dict[ir.Expr, ir.Expr] = {}
    for node in order:
        new = node.with_args(tuple(done.get(arg, arg) for arg in node.args))
        if node in loads and isinstance(node, ir.Load) and isinstance(new, ir.Load):
            fill = ir.Const(0, node.dtype) if node.buffer.fill is None else node.buffer.fill
            new = ir.select(_unproved(node, new, facts.given(chosen[node])), new, fill)
        done[node] = new
    return done[root]


def selected_when(order: list[ir.Expr]) -> dict[ir.Expr, tuple[ir.Expr, ...]]:
    """For the nodes of an expression, the conditions of `select` that hold wherever each is evaluated."""
    chosen: dict[ir.Expr, tuple[ir.Expr, ...]] = {order[-1]: ()}
    for node in reversed(order):
        paths = [chosen[node]] * len(node.args)
        if isinstance(node, ir.Apply) and node.op == "select":
            paths[1:] = [(*chosen[node], *ir.conjuncts(side)) for side in (node.args[0], ~node.args[0])]
        for arg, path in zip(node.args, paths, strict=True):
            chosen[arg] = tuple(part for part in path if part in chosen[arg]) if arg in chosen else path
    return chosen
