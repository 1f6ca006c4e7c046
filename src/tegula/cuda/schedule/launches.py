"""The launches that a schedule has to suit. One binary serves every grid, so only the kernel's form can tell."""

from __future__ import annotations

from tegula import ir
from tegula.cuda.schedule.order import is_pipelined
from tegula.cuda.schedule.work import likely, trip_range
from tegula.passes.tiles import exposed

_MANY_TRIPS = 32
_USUAL_LAUNCHES = ((1, 64), (4, 32), (8, 64), (24, 6), (8, 2))
"""A multiprocessor's tiles and a pipelined loop's trips, where only a launch knows."""
_PERSISTENT_LAUNCHES = ((1, 64), (1, 16))
"""Where the program's blocks loop over tiles themselves."""
_RECURRENT_LAUNCHES = ((1, 64), (1, 128), (2, 64), (4, 16))
"""Where a loop carries a matrix along and stores in each trip. Such a walk along a sequence has few tiles."""
_THIN_LAUNCHES, _THIN = ((1, 32), (1, 64), (2, 32), (2, 64), (8, 16)), 16
"""Where the only product has so few rows or columns. That is a step of decoding, which seldom has many tiles."""


def usual_launches(kernel: ir.Kernel) -> tuple[tuple[int, int], ...]:
    if _loops_over_tiles(kernel):
        return _PERSISTENT_LAUNCHES
    if any(map(_is_recurrence, filter(is_pipelined, ir.walk(kernel.body)))):
        return _RECURRENT_LAUNCHES
    results = {stmt.c.buffer for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Matmul)}
    return _THIN_LAUNCHES if len(results) == 1 and min(results.pop().extents[-2:]) <= _THIN else _USUAL_LAUNCHES


def _is_recurrence(loop: ir.Stmt) -> bool:
    stmts, carried = list(ir.walk((loop,))), exposed(ir.blocks(loop)[0])
    written = ir.effects(*(stmt for stmt in stmts if isinstance(stmt, ir.Store | ir.Copy))).writes
    states = (buffer for buffer in carried & ir.effects(loop).writes if buffer.scope is ir.Scope.FRAGMENT)
    carries = any(len(state.shape) == 2 and min(state.extents) > 1 for state in states)
    return carries and any(buffer.scope is ir.Scope.GLOBAL for buffer in written)


def _loops_over_tiles(kernel: ir.Kernel) -> bool:
    """Whether an outer loop runs a pipelined one, and either strides through the tiles or stores many results."""
    outer = (stmt for stmt in kernel.body if isinstance(stmt, ir.For) and any(map(is_pipelined, ir.walk(stmt.body))))

    def strides(loop: ir.For) -> bool:
        return not loop.start.vars.isdisjoint(kernel.block_ids) and loop.step.range.high > 1

    def stores_many(loop: ir.For) -> bool:
        stores = any(buffer.scope is ir.Scope.GLOBAL for buffer in ir.effects(loop).writes)
        return stores and likely(trip_range(loop), _MANY_TRIPS) >= _MANY_TRIPS

    return any(strides(loop) or stores_many(loop) for loop in outer)


def shares_rows(loop: ir.For, kernel: ir.Kernel) -> bool:
    """Whether each block works through a range of its own, and stores as it goes. That is done to have few blocks."""
    stores = any(buffer.scope is ir.Scope.GLOBAL for buffer in ir.effects(loop).writes)
    return stores and not (loop.start.vars | loop.stop.vars).isdisjoint(kernel.block_ids)
