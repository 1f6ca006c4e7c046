"""Read a vector in shared memory whatever a tile's mask says, as in `where(j <= i, exp(g[i] - g[j]), 0)`.

Under the mask, each point of the tile would load the element for itself, and test the mask to do so.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.passes.rebind import operands_of
from tegula.passes.tiles import coordinates, movable_tiles, overwritten


def unmask_vectors(kernel: ir.Kernel) -> ir.Kernel:
    """For buffers that are known to be filled, so that no element is read before it has a value."""
    movable = movable_tiles(kernel)

    def visit(block: ir.Block, filled: set[ir.Buffer]) -> Iterator[ir.Stmt]:
        for stmt in block:
            if isinstance(stmt, ir.Parallel):
                yield _with_vectors_first(stmt, filled)
            else:
                yield ir.map_blocks(stmt, lambda inner, filled=filled: visit(inner, filled))  # type: ignore[misc]
            filled = filled | {buffer for buffer in overwritten(stmt) & movable if buffer.scope is ir.Scope.SHARED}

    return replace(kernel, body=tuple(visit(kernel.body, set())))


def _with_vectors_first(tile: ir.Parallel, filled: set[ir.Buffer]) -> ir.Parallel:
    """Name each masked element of those buffers at the start of the loop's body."""
    effects = ir.effects(tile)
    if tile.asynchronous or not (steady := filled & effects.reads - effects.writes):
        return tile
    inner = {var for stmt in ir.walk(tile.body) for var in ir.bound_by(stmt)}

    def suits(load: ir.Load) -> bool:
        if load.buffer not in steady or not inner.isdisjoint(load.vars) or load.vars >= coordinates(tile).keys():
            return False
        pairs = zip(load.args, load.buffer.extents, strict=True)
        return all(not index.reads_memory and index.range.within(0, extent - 1) for index, extent in pairs)

    loads = (node for node in ir.nodes(*_masked(tile.body)) if isinstance(node, ir.Load) and suits(node))
    named: dict[ir.Expr, ir.Var] = {load: ir.Var(load.buffer.name, load.dtype) for load in loads}
    lets = (ir.Let(var, load, loc=tile.loc) for load, var in named.items())
    return replace(tile, body=(*lets, *ir.substitute_in(tile.body, named))) if named else tile


def _masked(body: ir.Block) -> Iterator[ir.Expr]:
    """The arms of selections and the operands in branches."""
    for node in ir.nodes(*operands_of(body)):
        if isinstance(node, ir.Apply) and node.op == "select":
            yield from node.args[1:]
    for stmt in body:
        if isinstance(stmt, ir.If):
            yield from operands_of(stmt.then + stmt.otherwise)
