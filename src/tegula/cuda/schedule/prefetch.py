"""Pipeline a loop without a producer: every thread starts the loads of a later trip by `cp.async`, and goes on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tegula import ir
from tegula.cuda.layouts.coalescing import wishes_of
from tegula.cuda.schedule.order import Order, filled_buffer, is_pipelined, jumps_out, most_trips
from tegula.cuda.schedule.rings import form_of, in_slot, with_slots
from tegula.cuda.schedule.waits import is_wgmma
from tegula.ir.simplify import linear_form, simplify
from tegula.passes.context import Context
from tegula.passes.rebind import substitute_everywhere, with_new_bindings
from tegula.passes.tiles import copy_as_parallel, count_uses, sweeps_once

_LEAST_COPY_BITS = 32
_MOST_INDICES = 32
"""For each thread, in a tile that is worked out again for the loads that run ahead."""


@dataclass(frozen=True, eq=False)
class Prefetch:
    """The part of a loop's body that can run some trips early."""

    loop: ir.For
    lets: ir.Block
    """The scalars and the small tiles of indices that the loads may need."""
    loads: dict[ir.Stmt, ir.Buffer]
    rest: ir.Block
    nested: bool

    @property
    def lone_product(self) -> ir.Matmul | None:
        """The loop's only work, if that is one wgmma. It can then run on into the next trip, given a spare slot."""
        work = [stmt for stmt in self.rest if not isinstance(stmt, ir.Let)]
        return work[0] if len(work) == 1 and isinstance(work[0], ir.Matmul) and is_wgmma(work[0]) else None


def find_prefetches(body: ir.Block, context: Context) -> list[Prefetch]:
    order = Order(body)
    viewed = {buffer.root for buffer in ir.buffers(body) if buffer.origin}
    found = []
    for loop in order.around:
        if not isinstance(loop, ir.For) or not is_pipelined(loop) or jumps_out(loop.body):
            continue
        if wait := next((stmt for stmt in order.waits if loop in order.around[stmt]), None):
            reason = f"line {wait.loc.line} may wait for another block's writes"
            context.remark("other-blocks", f"not pipelined with cp.async: {reason}", loop.loc, missed=True)
            continue
        written, unknown = ir.effects(loop).writes, set[ir.Var]()
        _, writers = count_uses(loop.body)
        lets, loads = [], {}
        for place, stmt in enumerate(loop.body):
            reads, buffer = ir.effects(stmt).reads, filled_buffer(stmt)
            later = set(ir.walk(loop.body[place + 1 :]))
            private = (
                buffer
                and buffer not in viewed
                and all(
                    user is stmt or (user in later and buffer not in order.effects(user).writes)
                    for user in order.users[buffer]
                )
            )
            indices = index_tile(stmt)
            small = indices is not None and writers[indices] == 1
            movable = (isinstance(stmt, ir.Let) or private or small) and unknown.isdisjoint(ir.free_vars((stmt,)))
            if not (movable and reads.isdisjoint(written) and context.assume_apart(reads, written)):
                unknown.update(ir.bound_by(stmt))
            elif buffer:
                loads[stmt] = buffer
            else:
                lets.append(stmt)
                written -= {indices}
        if loads and not any(suits_cp_async(load, context) for load in loads):
            reason = "no tile comes in aligned pieces of 4 bytes or more"
            context.remark("not-contiguous", f"not pipelined with cp.async: {reason}", loop.loc, missed=True)
        elif loads:
            rest = tuple(stmt for stmt in loop.body if stmt not in loads)
            found.append(Prefetch(loop, tuple(lets), loads, rest, bool(order.loops(loop))))
    return found


def suits_cp_async(load: ir.Stmt, context: Context) -> bool:
    elements = copy_as_parallel(load) if isinstance(load, ir.Copy) else load
    assert isinstance(elements, ir.Parallel)
    return any(wish.is_global and wish.width * wish.bits >= _LEAST_COPY_BITS for wish in wishes_of(elements, context))


def index_tile(stmt: ir.Stmt) -> ir.Buffer | None:
    """The fragment, if the statement only sets each element of one that holds a few integers for each thread."""
    match stmt:
        case ir.Parallel(body=(ir.Store(ir.Address(tile) as element),)) if tile.layout and sweeps_once(element, stmt):
            steady = not any("volatile" in access.hints for access in ir.accesses(stmt.body[0]))
            small = tile.layout.register_count <= _MOST_INDICES and not tile.dtype.is_float
            return tile if steady and small else None
    return None


@dataclass
class Prefetcher:
    """Pipelines a kernel's loops. Loops in a row take turns at the same memory."""

    stages: int
    context: Context
    rings: list[ir.Buffer] = field(default_factory=list)

    def pipelined(self, prefetch: Prefetch) -> ir.Block:
        self.context.remark("cp-async", f"pipelined with cp.async, in {self.stages} stages", prefetch.loop.loc)
        slotted: dict[ir.Buffer, ir.Buffer] = {}
        for buffer in prefetch.loads.values():
            own = with_slots(buffer, min(self.stages, most_trips(prefetch.loop)))
            free = (ring for ring in self.rings if ring not in slotted.values() and form_of(ring) == form_of(own))
            slotted[buffer] = next(free, own)
        in_use = prefetch.nested or any(ring in self.rings for ring in slotted.values())
        self.rings.extend(slotted.values())
        barrier = [ir.Barrier(loc=prefetch.loop.loc)] * in_use  # an earlier run may still be reading the slots
        return *barrier, *_pipelined(prefetch, slotted, self.stages)


def _pipelined(prefetch: Prefetch, slotted: dict[ir.Buffer, ir.Buffer], stages: int) -> ir.Block:
    loop, b = prefetch.loop, ir.Builder(prefetch.loop.loc)
    loads = tuple(
        replace(load, asynchronous=True) if isinstance(load, ir.Parallel) else replace(load, mode="async")  # type: ignore[call-arg]
        for load in prefetch.loads
    )
    running = prefetch.lone_product if stages > 2 else None
    rest = tuple(replace(running, asynchronous=True) if running and stmt is running else stmt for stmt in prefetch.rest)
    ahead = stages - (2 if running else 1)
    trips = loop.stop - loop.start
    if loop.step is not ir.ONE or not linear_form(simplify(trips)).is_exact:
        trips = ir.trip_count(loop.start, loop.stop, loop.step)
    last_trip = max(trips.range.high, 1) - 1

    def place(trip: ir.Expr) -> ir.Expr:
        return loop.start + ir.cast(trip, loop.var.dtype) * loop.step

    def start_loads(trip: ir.Expr) -> None:
        counter = ir.Let(loop.var, place(trip))
        own = {tile: replace(tile) for tile in ir.effects(*prefetch.lets).writes}
        early = ir.replace_buffers((counter, *prefetch.lets, *in_slot(loads, slotted, trip % stages)), own)
        with b.if_(trip < trips):
            b.emit(*with_new_bindings(early))
        b.call("cp_async_commit")

    with b.for_("early", ahead, unroll=False) as trip:
        start_loads(trip)
    trip = ir.Var("trip", trips.dtype, ir.Range(0, min(last_trip, trips.dtype.limits[1] - stages)))
    with b.block() as body:
        b.call("cp_async_wait", params=(ahead - 1,))
        # One barrier shows this trip's loads to everyone, and frees the slot of the last finished trip.
        b.emit(ir.Barrier())
        if not running:
            start_loads(trip + ahead)
        b.emit(*substitute_everywhere(in_slot(rest, slotted, trip % stages), {loop.var: place(trip)}))
        if running:
            start_loads(trip + ahead)
            b.emit(ir.MatmulWait(1))
    b.emit(ir.For(trip, ir.cast(0, trips.dtype), trips, tuple(body), ir.cast(1, trips.dtype), stages, unroll=False))
    if running:
        b.emit(ir.MatmulWait(0))
    return b.finish()
