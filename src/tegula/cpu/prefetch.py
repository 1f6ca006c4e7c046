"""Asking for memory while the processor computes, which is what a pipeline does on a GPU.

In a loop's body, the longest statement that touches no global memory asks, a little at a time, for the tiles that the
next trip will load. The kernel's own body does the same for the next block. A prefetch never faults, so its address
needs no mask. Stores are left out: a new output has no pages yet, and asking for those only wastes time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

from tegula import ir
from tegula.cpu.costs import CACHE_LINE, is_contiguous, work
from tegula.errors import Loc
from tegula.passes.rebind import substitute_everywhere

STRIP = 128
"""Trips of a one-dimensional loop between prefetches."""
MOST_BYTES = 256 << 10
"""More would push the tiles in use out of the second-level cache."""
WORK_FOR_A_LINE = 32
"""The element operations that it takes to hide one."""


@dataclass(frozen=True)
class _Stream:
    """The rows of global memory that one load of a parallel loop sweeps."""

    place: ir.Address
    rows: dict[ir.Var, int]
    column: ir.Var
    width: int

    @property
    def nbytes(self) -> int:
        return self.place.buffer.dtype.bytes_for(self.width) * prod(self.rows.values())


def prefetch(kernel: ir.Kernel) -> ir.Kernel:
    def rule(stmt: ir.Stmt) -> ir.Stmt:
        return replace(stmt, body=_overlap(stmt.body, stmt.var, stmt.step)) if isinstance(stmt, ir.For) else stmt

    return replace(kernel, body=_overlap(ir.transform(kernel.body, rule), kernel.block_ids[0], ir.ONE))


def _overlap(block: ir.Block, counter: ir.Var, step: ir.Expr) -> ir.Block:
    hosts = [place for place, stmt in enumerate(block) if _only_computes(stmt)]
    if not hosts:
        return block
    place = max(hosts, key=lambda place: work(block[place : place + 1]))
    unknown = {var for stmt in block if not ir.blocks(stmt) for var in ir.bound_by(stmt)}
    room, streams = min(work(block[place : place + 1]) // WORK_FOR_A_LINE * CACHE_LINE, MOST_BYTES), []
    for stream in (stream for stmt in block for stream in _streams(stmt)):
        if stream.nbytes <= room and counter in stream.place.vars and stream.place.vars.isdisjoint(unknown):
            room -= stream.nbytes
            streams.append(stream)
    if not streams:
        return block
    ahead = {counter: counter + ir.cast(step, counter.dtype)}
    return (*block[:place], *_interleaved(block[place], streams, ahead), *block[place + 1 :])


def _only_computes(stmt: ir.Stmt) -> bool:
    loops = _is_counted(stmt) or (isinstance(stmt, ir.Parallel) and prod(stmt.shape) >= 2 * STRIP)
    return loops and all(buffer.scope is not ir.Scope.GLOBAL for buffer in ir.effects(stmt).touches)


def _is_counted(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and (stmt.start, stmt.step) == (ir.ZERO, ir.ONE) and isinstance(stmt.stop, ir.Const)


def _streams(loop: ir.Stmt) -> Iterator[_Stream]:
    if not isinstance(loop, ir.Parallel):
        return
    inner = {var for stmt in ir.walk(loop.body) for var in ir.bound_by(stmt)}
    for access in dict.fromkeys(access for stmt in ir.walk(loop.body) for access in ir.accesses(stmt)):
        if not isinstance(access, ir.Load) or access.buffer.scope is not ir.Scope.GLOBAL:
            continue
        place = access.address
        if place.reads_memory or not place.vars.isdisjoint(inner):
            continue
        rows = {var: extent for var, extent in zip(loop.vars, loop.shape, strict=True) if var in place.vars}
        column = next((var for var in rows if is_contiguous(place, var)), None)
        if column is not None:
            width = rows.pop(column)
            yield _Stream(place, rows, column, width)


def _interleaved(host: ir.Stmt, streams: list[_Stream], ahead: dict[ir.Var, ir.Expr]) -> ir.Block:
    """The host, with a share of each stream's prefetches in each trip of the loops that do most of its work."""
    host, *rest = _with_outer_loop(host) if isinstance(host, ir.Parallel) else (host,)
    nest: list[ir.For] = []
    body: ir.Block = (host,)
    while body and isinstance(last := body[-1], ir.For) and _is_counted(last) and 4 * work(body[:-1]) <= work((last,)):
        nest.append(last)
        body = last.body
    trip, trips = ir.as_expr(0), 1
    for loop in nest:
        trip, trips = trip * loop.stop + loop.var, trips * loop.stop.range.high
    requests = tuple(stmt for stream in streams for stmt in _share(stream, trip, trips, host.loc))
    body = (*substitute_everywhere(requests, ahead), *body)
    for outer, loop in reversed(list(pairwise(nest))):
        body = (*outer.body[:-1], replace(loop, body=body))
    return (replace(nest[0], body=body), *rest)


def _with_outer_loop(loop: ir.Parallel) -> ir.Block:
    """The same trips in a serial loop over rows or strips, and after it those that fill no strip."""
    build, first, extent = ir.Builder(loop.loc), loop.vars[0], loop.shape[0]

    def part(start: ir.Expr | int, count: int) -> None:
        with build.parallel((count, *loop.shape[1:]), [var.name for var in loop.vars]) as (head, *others):
            indices = head + start, *others
            values = {var: ir.cast(index, var.dtype) for var, index in zip(loop.vars, indices, strict=True)}
            build.emit(*substitute_everywhere(loop.body, values))

    size = max(STRIP // prod(loop.shape[1:]), 1)
    with build.for_(f"{first.name}_strip" if size > 1 else first.name, extent // size) as strip:
        part(strip * size, size)
    part(extent - extent % size, extent % size)
    return build.finish()


def _share(stream: _Stream, trip: ir.Expr, trips: int, loc: Loc) -> ir.Block:
    """One trip's prefetches: some rows, or a part of one."""
    build, dtype, rows = ir.Builder(loc), stream.place.buffer.dtype, prod(stream.rows.values())
    line = CACHE_LINE * 8 // dtype.bits
    length = min(-(-stream.width // (max(trips // rows, 1) * line)) * line, stream.width)
    parts = -(-stream.width // length)
    each = -(-rows * parts // trips)
    with build.for_("part", each) as step:
        number = trip * each + step
        values, row = {stream.column: number % parts * length}, number // parts
        for var, extent in reversed(stream.rows.items()):
            values[var], row = row % extent, row // extent
        with build.when(number < rows * parts):
            request = ir.Extern("tg_prefetch", (stream.place, ir.Const(dtype.bytes_for(length))))
            values = {var: ir.cast(value, var.dtype) for var, value in values.items()}
            build.emit(*substitute_everywhere((request,), values))
    return build.finish()
