"""Load each element of packed data once. A tile read at `k // 8` is kept as the eighth of it that differs.

That smaller tile is a plain rectangle of memory, so it can be recovered as a region and loaded ahead.
"""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.passes.tiles import (
    copy_as_parallel,
    count_uses,
    movable_fragments,
    movable_tiles,
    only_store,
    repeats,
    step_effects,
    steps,
)


def compact_repeated_loads(kernel: ir.Kernel) -> ir.Kernel:
    """For fragments that one load fills and only parallel loops read, and for a vector spread over a shared tile."""
    loads = [stmt for stmt in steps(kernel.body) if isinstance(stmt, ir.Parallel) and _only_loads(stmt)]
    if not loads:
        return kernel
    if vectors := _spread_vectors(loads, kernel):
        return compact_repeated_loads(replace(kernel, body=_as_fragments(kernel.body, vectors)))
    whole = ir.effects(*(s for s in steps(kernel.body) if isinstance(s, ir.TileOp) and not isinstance(s, ir.Parallel)))
    free, (_, writes) = movable_fragments(kernel) - whole.touches, count_uses(kernel.body)
    compacted: dict[ir.Stmt, ir.Parallel] = {}
    smaller: dict[ir.Buffer, tuple[ir.Buffer, tuple[int, ...]]] = {}
    for load in loads:
        (tile,) = ir.effects(load).writes
        if tile in free and writes[tile] == 1 and tile.layout is None and (new := _compacted(load)):
            compacted[load] = new
            (kept,) = ir.effects(new).writes
            smaller[tile] = kept, tuple(n // m for n, m in zip(tile.extents, kept.extents, strict=True))

    def rule(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Load) or node.buffer not in smaller:
            return node
        kept, counts = smaller[node.buffer]
        return node.moved(kept, (index // count for index, count in zip(node.args, counts, strict=True)))

    body = ir.transform(kernel.body, lambda stmt: compacted.get(stmt, stmt))
    return replace(kernel, body=ir.map_exprs(body, lambda expr: ir.rewrite(expr, rule))) if smaller else kernel


def _spread_vectors(loads: list[ir.Parallel], kernel: ir.Kernel) -> list[ir.Buffer]:
    """The shared tiles that hold one row or column many times over, and are only read into registers."""
    found = []
    for load in loads:
        (tile,), store = ir.effects(load).writes, only_store(load)
        if store and tile.scope is ir.Scope.SHARED and len(store.value.vars & set(load.vars)) == 1 < len(load.vars):
            users = [stmt for stmt in steps(kernel.body) if stmt is not load and tile in step_effects(stmt).touches]
            if all(_takes_to_registers(user, tile) for user in users):
                found.append(tile)
    return [tile for tile in found if tile in movable_tiles(kernel)]


def _takes_to_registers(stmt: ir.Stmt, tile: ir.Buffer) -> bool:
    if not isinstance(stmt, ir.Parallel):
        return isinstance(stmt, ir.Copy) and stmt.target.buffer.scope is ir.Scope.FRAGMENT
    own = (access for inner in ir.walk(stmt.body) for access in ir.accesses(inner) if access.buffer is tile)
    return all(isinstance(access, ir.Load) and access.args == stmt.vars for access in own)


def _as_fragments(body: ir.Block, tiles: list[ir.Buffer]) -> ir.Block:
    body = ir.transform(
        body, lambda s: copy_as_parallel(s) if isinstance(s, ir.Copy) and s.source.buffer in tiles else s
    )
    return ir.replace_buffers(
        body, {t: ir.allocate(t.name, t.dtype, t.extents, ir.Scope.FRAGMENT, t.loc) for t in tiles}
    )


def _only_loads(loop: ir.Parallel) -> bool:
    store = only_store(loop)
    if store is None or store.target.args != loop.vars:
        return False
    loads = [access for access in ir.accesses(store) if isinstance(access, ir.Load)]
    return {load.buffer.scope for load in loads} == {ir.Scope.GLOBAL} and all(
        "volatile" not in load.hints and load.buffer.vars.isdisjoint(loop.vars) for load in loads
    )


def _compacted(load: ir.Parallel) -> ir.Parallel | None:
    store = only_store(load)
    assert store is not None
    coords, shape, value = list(load.vars), list(load.shape), store.value
    for axis, var in enumerate(load.vars):
        if var not in value.vars:
            coords[axis], shape[axis] = ir.index_var(var.name, 1), 1
        elif (len(shape) > 1 or value.dtype.is_integer) and (found := repeats([value], var, shape[axis])):
            count, coords[axis], (value,) = found
            shape[axis] //= count
    if tuple(shape) == load.shape:
        return None
    tile = store.target.buffer
    kept = ir.allocate(tile.name, tile.dtype, shape, tile.scope, tile.loc)
    body = (replace(store, target=kept.at(*coords), value=value),)
    return replace(load, vars=tuple(coords), shape=tuple(shape), body=body)
