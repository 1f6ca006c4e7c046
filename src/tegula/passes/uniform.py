"""Let a loop keep one scalar for a tile whose elements are all alike, such as the counts of a running mean.

What is worked out from it, a reciprocal above all, is then worked out once and not for each of a thread's elements.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.ir.simplify import simplify
from tegula.passes.tiles import exposed, movable_fragments, step_effects, steps, sweeps_once


def uniform_tiles_as_scalars(kernel: ir.Kernel) -> ir.Kernel:
    """For the loops that have no product. After the loop, each such tile is filled from its scalar."""
    if not any(isinstance(stmt, ir.For) and _is_plain(stmt) for stmt in steps(kernel.body)):
        return kernel
    movable = movable_fragments(kernel)

    def visit(block: ir.Block) -> Iterator[ir.Stmt]:
        constants: dict[ir.Buffer, ir.Expr] = {}
        for stmt in block:
            if isinstance(stmt, ir.For) and _is_plain(stmt) and (tiles := _uniform(stmt, constants, movable)):
                yield from _with_scalars(stmt, tiles, constants)
            else:
                yield stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, visit)
            for buffer in ir.effects(stmt).writes:
                constants.pop(buffer, None)
            if (store := _fill(stmt)) and isinstance(store.value, ir.Const):
                constants[store.target.buffer] = store.value

    return replace(kernel, body=tuple(visit(kernel.body)))


def _is_plain(loop: ir.For) -> bool:
    """Whether it has a trip at least, and each runs tile after tile to its end."""
    plain = all(isinstance(stmt, ir.Parallel | ir.Let | ir.If) for stmt in steps(loop.body))
    return plain and simplify(ir.trip_count(loop.start, loop.stop, loop.step)).range.low > 0


def _fill(stmt: ir.Stmt) -> ir.Store | None:
    match stmt:
        case ir.Parallel(body=(ir.Store(target) as store,), personal=False) if sweeps_once(target, stmt):
            return store
    return None


def _uniform(
    loop: ir.For, constants: dict[ir.Buffer, ir.Expr], movable: set[ir.Buffer]
) -> dict[ir.Buffer, list[ir.Parallel]]:
    """The tiles that start out uniform or are set afresh in each trip, and stay so. Each has the loops that set it."""
    written = [buffer for buffer in ir.buffers(loop.body) if buffer in movable & ir.effects(loop).writes]
    kept = exposed(loop.body, written)
    tiles: dict[ir.Buffer, list[ir.Parallel]] = {tile: [] for tile in written if tile in constants or tile not in kept}
    for stmt in steps(loop.body):
        for tile in step_effects(stmt).writes & tiles.keys():
            if isinstance(stmt, ir.Parallel) and _fill(stmt):
                tiles[tile].append(stmt)
            else:
                del tiles[tile]

    def is_uniform(fill: ir.Parallel) -> bool:
        (store,) = fill.body
        assert isinstance(store, ir.Store)
        nodes = ir.nodes(store.value, skip=lambda node: isinstance(node, ir.Load) and node.buffer in tiles)
        return not any(isinstance(node, ir.Load) or node in fill.vars for node in nodes)

    while varying := [tile for tile, fills in tiles.items() if not all(map(is_uniform, fills))]:
        tiles = {tile: fills for tile, fills in tiles.items() if tile not in varying}
    return tiles if kept & tiles.keys() else {}


def _with_scalars(
    loop: ir.For, tiles: dict[ir.Buffer, list[ir.Parallel]], constants: dict[ir.Buffer, ir.Expr]
) -> Iterator[ir.Stmt]:
    scalars = {tile: ir.allocate(tile.name, tile.dtype, (), ir.Scope.LOCAL, tile.loc) for tile in tiles}

    def read(node: ir.Expr) -> ir.Expr:
        return scalars[node.buffer][()] if isinstance(node, ir.Load) and node.buffer in scalars else node

    def write(stmt: ir.Stmt) -> ir.Stmt:
        store = _fill(stmt)
        return (
            replace(store, target=scalars[store.target.buffer].at()) if store and store.target.buffer in tiles else stmt
        )

    for tile, scalar in scalars.items():
        yield ir.Store(scalar.at(), constants.get(tile, ir.Const(0, tile.dtype)), loc=loop.loc)
    yield replace(loop, body=ir.transform(ir.map_exprs(loop.body, lambda expr: ir.rewrite(expr, read)), write))
    for tile, (fill, *_) in tiles.items():
        (store,) = fill.body
        assert isinstance(store, ir.Store)
        yield replace(fill, body=(replace(store, value=scalars[tile][()]),))
