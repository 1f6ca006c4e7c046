"""Make the loads of a short unrolled loop before its first trip.

A C compiler moves no load above a store that may overlap it, or above an asynchronous copy. So each trip of a loop
such as `copy(table[index[r]])` would wait for global memory by itself.
"""

from __future__ import annotations

from tegula import ir
from tegula.hardware.operations import Queue
from tegula.passes.context import Context

_MOST_REGISTERS = 32


def with_loads_first(loop: ir.For, context: Context) -> ir.Block:
    """For a loop of the user's thread-level code."""
    if not loop.unroll or not all(map(_moves_data, loop.body)) or not any(map(_holds_loads_back, loop.body)):
        return (loop,)
    if loop.start is not ir.ZERO or loop.step is not ir.ONE or not isinstance(loop.stop, ir.Const):
        return (loop,)
    trips, loads = loop.stop.value, _sure_loads(loop)
    if not loads or trips < 2 or trips * sum(-(-load.dtype.bits // 32) for load in loads) > _MOST_REGISTERS:
        return (loop,)
    if not context.assume_apart({load.buffer.root for load in loads}, ir.effects(loop).writes):
        return (loop,)
    b = ir.Builder(loop.loc)
    held = {load: b.allocate(f"{load.buffer.name}_early", load.dtype, (trips,)) for load in loads}
    with b.unrolled(loop.var.name, trips) as trip:
        for load, registers in held.items():
            b.store(registers.at(trip), ir.substitute(load, {loop.var: trip}))
    taken: dict[ir.Expr, ir.Expr] = {load: registers[loop.var] for load, registers in held.items()}
    return *b.finish(), *ir.substitute_in((loop,), taken)


def _is_async_copy(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Call) and stmt.operation.completes is Queue.COPIES and bool(stmt.operation.reads)


def _moves_data(stmt: ir.Stmt) -> bool:
    """Whether it neither waits for other threads nor branches."""
    return isinstance(stmt, ir.Let | ir.Store) or _is_async_copy(stmt)


def _holds_loads_back(stmt: ir.Stmt) -> bool:
    return _is_async_copy(stmt) or any(buffer.scope is ir.Scope.GLOBAL for buffer in ir.effects(stmt).writes)


def _sure_loads(loop: ir.For) -> list[ir.Load]:
    """Those from global memory that every trip makes, at a place that follows from the loop's variable alone."""
    bound = {var for stmt in loop.body for var in ir.bound_by(stmt)}
    roots = [root for stmt in loop.body for root in ir.expressions(stmt)]
    nodes = ir.nodes(*roots, skip=lambda n: not n.reads_memory or (isinstance(n, ir.Apply) and n.op == "select"))
    loads = (node for node in nodes if isinstance(node, ir.Load) and node.buffer.scope is ir.Scope.GLOBAL)
    plain = (load for load in loads if "volatile" not in load.hints and not any(i.reads_memory for i in load.args))
    fixed = (load for load in plain if bound.isdisjoint(load.vars) and loop.var not in load.buffer.vars)
    return [load for load in fixed if loop.var in load.vars and load.dtype.bits >= 32]
