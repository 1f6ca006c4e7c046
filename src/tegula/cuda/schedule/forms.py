"""Other ways to write a pipelined loop, which let a producer do more for it. The search weighs each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tegula import ir
from tegula.cuda.memory.masked_vectors import unmask_vectors
from tegula.cuda.schedule.lookahead import REGISTERS_BESIDE_PRODUCTS, register_loads, separable_loads
from tegula.cuda.schedule.order import Order, is_pipelined, jumps_out, most_trips, without_copies
from tegula.cuda.schedule.waits import is_opaque, is_wgmma
from tegula.ir.simplify import simplify
from tegula.passes.context import Context
from tegula.passes.rebind import substitute_everywhere, with_new_bindings
from tegula.passes.regions import recover_regions
from tegula.passes.tiles import exposed, movable_tiles

_LEAST_TRIPS = 8
_WIDE_VECTOR = 8
"""Registers that a thread has to give to a vector with one value for each column."""


def vectors_in_shared(kernel: ir.Kernel, context: Context) -> ir.Block:
    """Keep wide vectors that cannot be loaded a trip ahead in shared memory, where they can have a ring."""
    fills: set[ir.Stmt] = set()

    def from_shared(stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        taken: dict[ir.Expr, ir.Expr] = {}
        for load in separable_loads(stmt) if isinstance(stmt, ir.Parallel) else ():
            reads = ir.effects(ir.Let(ir.Var("value", load.alone.dtype), load.alone)).reads
            is_vector = len(load.coords) == 1 and load.registers >= _WIDE_VECTOR
            if is_vector and all(b.scope is not ir.Scope.FRAGMENT for b in reads):
                assert load.layout
                tile = ir.allocate(load.name, load.value.dtype, load.layout.shape, ir.Scope.SHARED, stmt.loc)
                element = ir.Store(tile.at(*load.coords), load.alone, loc=tile.loc)
                fills.add(fill := ir.Parallel(load.coords, tile.extents, (element,), loc=tile.loc))
                taken[load.value] = tile[load.coords]
                yield fill
        yield from ir.substitute_in((stmt,), taken)

    def staged(loop: ir.For) -> ir.Block:
        loads = register_loads(loop)
        if all(loads) and sum(load.registers for load in loads if load) <= REGISTERS_BESIDE_PRODUCTS:
            return (loop,)
        body = tuple(part for stmt in loop.body for part in from_shared(stmt))
        return (replace(loop, body=body) if len(body) > len(loop.body) else loop,)

    body = _with_loops(kernel, staged)
    if not fills:
        return kernel.body
    body = unmask_vectors(replace(kernel, body=without_copies(body, ir.effects(*fills).writes))).body
    return recover_regions(replace(kernel, body=body), replace(context, remarks=[]), chosen=fills.__contains__).body


def two_trips_at_once(kernel: ir.Kernel) -> ir.Block:
    """Where a trip's one product starts afresh and is then scaled, the next trip's product can run meanwhile."""
    order, movable = Order(kernel.body), movable_tiles(kernel)

    def doubled(loop: ir.For) -> ir.Block:
        products = [stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Matmul)]
        inside, carried = set(ir.walk(loop.body)), exposed(loop.body)
        own = [b for b in ir.buffers(loop.body) if b in movable and b not in carried and inside >= set(order.users[b])]
        if len(products) != 1 or not is_wgmma(products[0]) or products[0].c.buffer not in own or is_opaque(loop):
            return (loop,)
        if most_trips(loop) < _LEAST_TRIPS or not isinstance(loop.step, ir.Const):
            return (loop,)
        count = ir.trip_count(loop.start, loop.stop, loop.step)
        pair = ir.Var(loop.var.name, count.dtype, ir.Range(0, most_trips(loop) // 2))

        def trip(number: ir.Expr, tiles: dict[ir.Buffer, ir.Buffer]) -> ir.Block:
            var = ir.Var(loop.var.name, loop.var.dtype, loop.var.range)
            body = with_new_bindings(ir.replace_buffers(substitute_everywhere(loop.body, {loop.var: var}), tiles))
            value = ir.cast(ir.cast(loop.start, count.dtype) + number * ir.cast(loop.step, count.dtype), var.dtype)
            return ir.Let(var, value, loc=loop.loc), *map(_distinct, body)

        def twins() -> dict[ir.Buffer, ir.Buffer]:
            return {buffer: replace(buffer) for buffer in own}

        zero, one = (ir.Const(number, count.dtype) for number in (0, 1))
        pairs = replace(loop, var=pair, start=zero, stop=count // 2, step=one)
        pairs = replace(pairs, body=(*trip(pair * 2, {}), *trip(pair * 2 + 1, twins())))
        odd = simplify(ir.select(count > 0, count % 2, zero))
        last = replace(pairs, var=ir.Var("last", count.dtype, ir.Range(0, 0)), stop=odd, body=trip(count - 1, twins()))
        return (pairs,) if odd is zero else (pairs, last)

    return _with_loops(kernel, doubled)


def _distinct(stmt: ir.Stmt) -> ir.Stmt:
    """Schedules tell statements apart by their identity."""
    return replace(ir.map_blocks(stmt, lambda block: map(_distinct, block)))


def _with_loops(kernel: ir.Kernel, rewritten: Callable[[ir.For], ir.Block]) -> ir.Block:
    def rule(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
        suits = isinstance(stmt, ir.For) and is_pipelined(stmt) and not jumps_out(stmt.body)
        return rewritten(stmt) if isinstance(stmt, ir.For) and suits else stmt

    return ir.transform(kernel.body, rule)
