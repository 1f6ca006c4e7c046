"""Let a loop's first product overwrite its accumulator, so that the tensor cores do not wait for it to be cleared."""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.cuda.schedule.order import jumps_out
from tegula.cuda.schedule.waits import is_wgmma
from tegula.passes.context import Context
from tegula.passes.products import cleared_by


def clear_in_first_trip(block: ir.Block, context: Context) -> ir.Block:
    """Drop a zero fill where the next thing to touch the fragment is a product, in a loop that is sure to run."""
    result: list[ir.Stmt] = []
    for stmt in block:
        if not isinstance(stmt, ir.TileOp):
            stmt = ir.map_blocks(stmt, lambda inner: clear_in_first_trip(inner, context))
        if isinstance(stmt, ir.For) and not jumps_out((*block, *stmt.body)):
            stmt = replace(stmt, body=tuple(_overwriting(inner, stmt, result, context) for inner in stmt.body))
        result.append(stmt)
    return tuple(result)


def _overwriting(stmt: ir.Stmt, loop: ir.For, before: list[ir.Stmt], context: Context) -> ir.Stmt:
    """A statement of the loop, which may take over a fill from those `before` the loop."""
    if not isinstance(stmt, ir.Matmul) or not is_wgmma(stmt):
        return stmt
    total = stmt.c.buffer
    earlier, within = ([other for other in part if total in ir.effects(other).touches] for part in (before, loop.body))
    if earlier and cleared_by(earlier[-1]) is total and within[0] is stmt and context.assume(loop.start < loop.stop):
        before.remove(earlier[-1])
        return replace(stmt, accumulate=stmt.accumulate & (loop.var > loop.start))
    return stmt
