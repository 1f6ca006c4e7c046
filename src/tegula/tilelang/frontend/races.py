"""Trips of a parallel loop that combine values into one element, as in `total[i] += x[i, j]`.

TileLang gets that right where one thread happens to run them all. Here they always run in order.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from tegula import ir
from tegula.deferred import np
from tegula.ir.simplify import LinearForm, linear_form, simplify

_MOST_POINTS = 1 << 20


def _updates(
    block: ir.Block, guard: ir.Expr, values: dict[ir.Var, ir.Expr]
) -> Iterator[tuple[ir.Address, ir.Expr, ir.Expr]]:
    """The target, the value and the condition of each store that depends on what the element held."""
    for stmt in block:
        if isinstance(stmt, ir.Let):
            values[stmt.var] = ir.substitute(stmt.value, values)
        elif isinstance(stmt, ir.Store) and stmt.target.buffer.scope is not ir.Scope.LOCAL:
            target = stmt.target.moved(stmt.target.buffer, [ir.substitute(i, values) for i in stmt.target.args])
            value = ir.substitute(stmt.value, values)
            if target.load in set(ir.nodes(value, guard)):
                yield target, value, guard
        elif isinstance(stmt, ir.If):
            condition = ir.substitute(stmt.condition, values)
            yield from _updates(stmt.then, guard & condition, values)
            yield from _updates(stmt.otherwise, guard & ~condition, values)
        else:
            for inner in ir.blocks(stmt):
                yield from _updates(inner, guard, values)


def _moving_part(index: ir.Expr, trips: set[ir.Var]) -> ir.Expr:
    terms = linear_form(simplify(index)).terms
    return LinearForm(index.dtype, {t: factor for t, factor in terms.items() if not trips.isdisjoint(t.vars)}).expr()


def _collide(indices: list[ir.Expr], guard: ir.Expr, extents: dict[ir.Var, int]) -> bool:
    """Whether two trips that may pass the guard are known to have the same indices."""
    from tegula.cuda.tables import can_tabulate, tabulate

    shape = tuple(extents.values())
    if prod(shape) > _MOST_POINTS or not all(can_tabulate(index, extents) for index in indices):
        return False
    grids = dict(zip(extents, np.indices(shape, sparse=True), strict=True))
    known = ir.all_of(part for part in ir.conjuncts(guard) if can_tabulate(part, extents))
    live, *places = (np.broadcast_to(tabulate(expr, grids), shape).ravel() for expr in (known, *indices, ir.ZERO))
    ordered = np.stack(places)[:, np.lexsort(places)][:, live[np.lexsort(places)] != 0]
    return bool((ordered[:, 1:] == ordered[:, :-1]).all(axis=0).any())


def combining_vars(loop: ir.Parallel) -> set[ir.Var]:
    """The variables along which trips must run in order. Indices that only the kernel can work out are trusted."""
    effects, found = ir.effects(loop), set[ir.Var]()
    if effects.reads.isdisjoint(effects.writes):
        return found
    extents = dict(zip(loop.vars, loop.shape, strict=True))
    trips = {var for var, extent in extents.items() if extent > 1}
    results = {var for s in ir.walk(loop.body) if not isinstance(s, ir.Let | ir.For) for var in ir.bound_by(s)}
    for target, value, guard in _updates(loop.body, ir.TRUE, {}):
        indices = [_moving_part(index, trips) for index in target.args]
        tests = (part for part in ir.conjuncts(guard) if isinstance(part, ir.Apply) and part.op == "eq")
        open_vars = trips - {*indices, *(side for test in tests for side in test.args)}
        adds = isinstance(value, ir.Apply) and value.op in ("add", "sub") and target.load in value.args
        differ = adds or not open_vars.isdisjoint(value.vars | guard.vars)
        loads = (node for node in ir.nodes(*target.args) if isinstance(node, ir.Load))
        trusted = not results.isdisjoint(target.vars) or any(load.buffer.root in effects.writes for load in loads)
        if open_vars and differ and not trusted and _collide(indices, guard, extents):
            found |= open_vars
    return found
