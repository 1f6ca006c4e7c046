"""A form for loops with no product, such as a norm's over rows: their loads pass through shared memory.

A load into registers can be at most a trip ahead, and only while it is small. In shared memory it can have a ring.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import prod

from tegula import ir
from tegula.cuda.layouts.ownership import Use, image
from tegula.cuda.layouts.vectors import runs_along
from tegula.cuda.schedule.loads import MaskedLoad, tile_loads
from tegula.cuda.schedule.order import is_pipelined
from tegula.cuda.schedule.prefetch import find_prefetches, index_tile, suits_cp_async
from tegula.passes.context import Context
from tegula.passes.groups import Divergence

_LEAST_BYTES = 64


@dataclass(frozen=True)
class _Staged:
    written: ir.Expr
    """A load as a parallel loop has it, perhaps with its mask."""
    fill: ir.Parallel
    read: ir.Expr
    """The same value, from the tile that `fill` fills."""


def loads_in_shared(kernel: ir.Kernel, context: Context) -> ir.Block:
    """Only the loads that could then run ahead are moved."""
    loops = [stmt for stmt in ir.walk(kernel.body) if is_pipelined(stmt)]
    tiles = (tile for loop in loops for tile in _tiles_of_data(loop))
    divergence = Divergence(kernel)
    found = {tile: list(_staged_loads(tile, divergence, context)) for tile in tiles}

    def form(fills: Collection[ir.Stmt]) -> ir.Block:
        def rule(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
            own = [each for each in found.get(stmt, ()) if each.fill in fills] if isinstance(stmt, ir.Parallel) else []
            reads = {each.written: each.read for each in own}
            return (*(each.fill for each in own), *ir.substitute_in((stmt,), reads)) if own else stmt

        return ir.transform(kernel.body, rule)

    if not (every := {each.fill for own in found.values() for each in own}):
        return kernel.body
    return form({load for prefetch in find_prefetches(form(every), context) for load in prefetch.loads})


def _tiles_of_data(loop: ir.Stmt) -> Iterator[ir.Parallel]:
    """Indices stay in registers, where the gathers that run ahead can work them out again."""
    loads = (access for stmt in ir.walk((loop,)) for access in ir.accesses(stmt) if isinstance(access, ir.Load))
    gathers = any(load.buffer.scope is ir.Scope.GLOBAL and index.reads_memory for load in loads for index in load.args)
    tiles = (stmt for stmt in ir.blocks(loop)[0] if isinstance(stmt, ir.Parallel))
    return (tile for tile in tiles if not (gathers and index_tile(tile)))


def _staged_loads(tile: ir.Parallel, divergence: Divergence, context: Context) -> Iterator[_Staged]:
    if tile.personal or any(b.scope is ir.Scope.SHARED for b in ir.effects(tile).writes):
        return
    for written, each in tile_loads(tile).items():
        first = (ir.substitute(part, dict.fromkeys(tile.vars, ir.ZERO)) for part in (each.mask, each.load))
        if not divergence.varies(*first) and (staged := _staged(tile, written, each, context)):
            yield staged


def _staged(tile: ir.Parallel, written: ir.Expr, value: MaskedLoad, context: Context) -> _Staged | None:
    (mask, load, other), zero = value, ir.Const(0, written.dtype)
    extents = {var: extent for var, extent in zip(tile.vars, tile.shape, strict=True) if var in mask.vars | load.vars}
    coords, shape = tuple(extents), tuple(extents.values())
    if load.dtype.bits < 8 or load.dtype is ir.BOOL or load.dtype.bytes_for(prod(shape)) < _LEAST_BYTES:
        return None
    along = [var for var in coords if runs_along(load, var, context)][-1:]
    order = [var for var in coords if var not in along] + along
    name = f"{load.buffer.root.name}_tile"
    place = ir.allocate(name, load.dtype, [extents[var] for var in order], ir.Scope.SHARED, tile.loc).at(*order)
    fill = ir.Parallel(coords, shape, (ir.Store(place, ir.select(mask, load, zero), loc=tile.loc),), loc=tile.loc)
    if any(buffer.scope is ir.Scope.FRAGMENT for buffer in ir.effects(fill).reads):  # indices, which have their places
        held = ir.allocate(name, load.dtype, shape, ir.Scope.FRAGMENT)
        fill = replace(fill, layout=tile.layout and image(tile.layout, Use(held, coords, False, tile.vars, tile.shape)))
    read = place.load if other is zero else ir.select(mask, place.load, other)
    return _Staged(written, fill, read) if along and suits_cp_async(fill, context) else None
