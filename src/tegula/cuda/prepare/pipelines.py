"""Which loops the scheduler may pipeline. No result depends on that, so it need not be asked for."""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.cuda.schedule.feeds import schedules_itself
from tegula.cuda.schedule.launches import shares_rows
from tegula.cuda.schedule.order import Order, holds, is_pipelined, jumps_out, most_trips
from tegula.ir.simplify import simplify
from tegula.passes.context import Context
from tegula.passes.tiles import steps

_LEAST_TRIPS, _LONG = 3, 32


def offer_product_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In a kernel that asks for no pipeline, mark the innermost loops around products."""
    return _offered(kernel, context, _innermost([loop for loop in _loops(kernel) if holds(loop.body, ir.Matmul)]))


def offer_walks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """The same for a kernel with no product. Expects the reductions that can wait to have left their loops."""
    if holds(kernel.body, ir.Matmul):
        return kernel
    if not (walks := [loop for loop in _innermost(_loops(kernel)) if _is_a_long_walk(loop, kernel)]):
        return kernel
    order = Order(kernel.body)
    return _offered(kernel, context, [loop for loop in walks if not order.loops(loop)])


def _offered(kernel: ir.Kernel, context: Context, loops: list[ir.For]) -> ir.Kernel:
    if not loops or not context.options.pipeline or schedules_itself(kernel):
        return kernel
    if any(is_pipelined(stmt) or isinstance(stmt, ir.Threads) for stmt in ir.walk(kernel.body)):
        return kernel
    marked: dict[ir.Stmt, ir.Stmt] = {loop: replace(loop, stages=1) for loop in loops}
    return replace(kernel, body=ir.transform(kernel.body, lambda stmt: marked.get(stmt, stmt)))


def _loops(kernel: ir.Kernel) -> list[ir.For]:
    return [stmt for stmt in steps(kernel.body) if isinstance(stmt, ir.For) and _loads_tiles(stmt)]


def _loads_tiles(loop: ir.For) -> bool:
    tiles = (stmt for stmt in steps(loop.body) if isinstance(stmt, ir.Parallel | ir.Copy))
    loads = any(buffer.scope is ir.Scope.GLOBAL for buffer in ir.effects(*tiles).reads)
    waits = any(map(_may_wait_for_others, ir.walk(loop.body)))
    return loads and not (waits or loop.unroll or jumps_out(loop.body)) and most_trips(loop) >= _LEAST_TRIPS


def _may_wait_for_others(stmt: ir.Stmt) -> bool:
    """In a way that the scheduler cannot see."""
    return isinstance(stmt, ir.TileExtern) or (isinstance(stmt, ir.Extern | ir.Asm) and not stmt.pure)


def _innermost(loops: list[ir.For]) -> list[ir.For]:
    return [loop for loop in loops if not any(inner in loops for inner in ir.walk(loop.body))]


def _is_a_long_walk(loop: ir.For, kernel: ir.Kernel) -> bool:
    """The C compiler overlaps the trips of other loops. Those often have one trip, which a ring slows by a third."""
    is_long = most_trips(loop) >= _LONG and not _ends_soon(loop.stop, loop.start)
    return is_long and (holds(loop.body, (ir.Reduce, ir.Scan, ir.Barrier)) or shares_rows(loop, kernel))


def _ends_soon(stop: ir.Expr, start: ir.Expr) -> bool:
    """As `range(first, min(length, first + 16))` does."""
    if isinstance(stop, ir.Apply) and stop.op == "min":
        return any(_ends_soon(each, start) for each in stop.args)
    return simplify(stop - start).range.within(0, _LONG - 1)


def take_over_waits(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """If a pipelined kernel only times its own products, the scheduler does that too, and can then time the loads."""

    def rule(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
        if isinstance(stmt, ir.MatmulWait):
            return ()
        return replace(stmt, asynchronous=False) if isinstance(stmt, ir.Matmul) and stmt.asynchronous else stmt

    stmts = list(ir.walk(kernel.body))
    foreign = any(_may_wait_for_others(stmt) or isinstance(stmt, ir.Threads) for stmt in stmts)
    if foreign or not context.options.pipeline or not any(map(is_pipelined, stmts)):
        return kernel
    plain = replace(kernel, body=ir.transform(kernel.body, rule))
    return kernel if schedules_itself(plain) else plain
