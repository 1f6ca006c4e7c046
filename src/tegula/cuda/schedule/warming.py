"""Ask the L2 cache for the next trip's tiles, where the loads themselves cannot run ahead.

That is so in a kernel that works in place. A request changes no value, so it needs no proof about memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tegula import ir
from tegula.codegen.memory import flat_index
from tegula.cuda.layouts.coalescing import Wish, coalesced
from tegula.cuda.layouts.vectors import runs_along
from tegula.cuda.schedule.launches import shares_rows
from tegula.cuda.schedule.loads import tile_loads
from tegula.cuda.schedule.order import holds
from tegula.passes.bounds import in_bounds
from tegula.passes.context import Context
from tegula.passes.groups import Group, transform_groups
from tegula.passes.rebind import substitute_everywhere

_LINE_BITS = 1024
_LEAST_BYTES = 4 << 10


def warm_cache(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Only where blocks are few. Requests slow a kernel down that keeps memory busy without them."""

    def rule(loop: ir.Stmt, group: Group) -> ir.Stmt:
        if not isinstance(loop, ir.For) or not loop.stages or holds(loop.body, ir.Matmul):
            return loop
        if not shares_rows(loop, kernel) or loop.step.range.low < 0 or loop.var.dtype is ir.UINT64:
            return loop
        following = ir.Var(f"next_{loop.var.name}", loop.var.dtype, loop.var.range)
        if not (requests := tuple(_requests(loop, group.count, context))):
            return loop
        b = ir.Builder(loop.loc)
        with b.when(ir.cast(loop.var, ir.INT64) + ir.cast(loop.step, ir.INT64) < ir.cast(loop.stop, ir.INT64)):
            b.emit(ir.Let(following, loop.var + loop.step), *substitute_everywhere(requests, {loop.var: following}))
        return replace(loop, body=(*b.finish(), *loop.body))

    if not context.options.pipeline:
        return kernel
    return replace(kernel, body=transform_groups(kernel.body, Group(0, kernel.threads), rule))


def _requests(loop: ir.For, threads: int, context: Context) -> Iterator[ir.Parallel]:
    """One for each line of the tiles that every trip loads and waits for."""
    names: dict[ir.Var, ir.Expr] = {}
    unknown = {var for stmt in ir.walk(loop.body) for var in ir.bound_by(stmt)}
    for tile in loop.body:
        if isinstance(tile, ir.Let) and not tile.value.reads_memory:
            names[tile.var] = ir.substitute(tile.value, names)
        elif isinstance(tile, ir.Parallel) and not tile.asynchronous:
            for mask, load, _ in tile_loads(replace(tile, body=substitute_everywhere(tile.body, names))).values():
                needs = (load.vars | load.buffer.vars | mask.vars) - set(tile.vars)
                is_known = unknown.isdisjoint(needs) and not any(part.reads_memory for part in (mask, *load.args))
                if is_known and loop.var in needs and (request := _request(tile, load, mask, threads, context)):
                    context.remark("cache-warmed", "the next trip's tile is requested into the L2 cache", tile.loc)
                    yield request


def _request(tile: ir.Parallel, load: ir.Load, mask: ir.Expr, threads: int, context: Context) -> ir.Parallel | None:
    extents = {var: extent for var, extent in zip(tile.vars, tile.shape, strict=True) if var in load.vars | mask.vars}
    along = [var for var in extents if runs_along(load, var, context)][-1:]
    if not along or load.dtype.bits < 8 or load.dtype.bytes_for(prod(extents.values())) < _LEAST_BYTES:
        return None
    steps = {var: _LINE_BITS // load.dtype.bits if var in along else 1 for var in extents}
    shape = tuple(-(-extent // steps[var]) for var, extent in extents.items())
    lines = {var: ir.index_var(var.name, count) for var, count in zip(extents, shape, strict=True)}
    assert load.buffer.root.base is not None
    # As a number, since a pointer would count as an access, and cost barriers.
    address = load.buffer.root.base + ir.cast(flat_index(load), ir.UINT64) * load.dtype.bytes_for(1)
    request = ir.If(mask & in_bounds(load), (ir.Call("prefetch", (address,), loc=tile.loc),), loc=tile.loc)
    body = substitute_everywhere((request,), {var: line * steps[var] for var, line in lines.items()})
    layout = coalesced(shape, threads, [Wish(list(extents).index(along[0]), 1, load.dtype.bits, True, False)])
    return ir.Parallel(tuple(lines.values()), shape, body, layout, loc=tile.loc)
