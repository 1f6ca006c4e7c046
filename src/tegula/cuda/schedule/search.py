"""The search for a kernel's schedules: who makes its loads, in what order a trip runs, and how the device is shared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product

from tegula import ir
from tegula.cuda.schedule.apply import sketch
from tegula.cuda.schedule.bandwidth import estimate_streaming
from tegula.cuda.schedule.choices import Schedule
from tegula.cuda.schedule.cost import Estimate, Profile, Residents, cycles_with_stores, estimate, profile
from tegula.cuda.schedule.exchange import alternate_operands
from tegula.cuda.schedule.feeds import Feed, find_feeds
from tegula.cuda.schedule.footprint import Footprint, footprint
from tegula.cuda.schedule.forms import two_trips_at_once, vectors_in_shared
from tegula.cuda.schedule.graph import dependence_graph
from tegula.cuda.schedule.grid import constant_tiles, may_persist, needs_rounds
from tegula.cuda.schedule.halves import may_halve
from tegula.cuda.schedule.modulo import trip_orders
from tegula.cuda.schedule.multicast import may_pair
from tegula.cuda.schedule.order import holds, most_trips
from tegula.cuda.schedule.prefetch import Prefetch, find_prefetches
from tegula.cuda.schedule.registers import allowance, block_threads, registers_at_launch, registers_needed
from tegula.cuda.schedule.rings import Exchange
from tegula.cuda.schedule.staged_loads import loads_in_shared
from tegula.cuda.schedule.stores import rearrange_stores
from tegula.cuda.schedule.streams import streamed_stores
from tegula.hardware.devices import WARP, WARPGROUP, Gpu
from tegula.passes.context import Context

_SLOTS, _MOST_PREFETCHED = (1, 2, 3, 4, 5, 6, 8), 5
_BLOCKS = (1, 2, 3, 4, 6, 8, 12)
"""Among which a multiprocessor may be divided."""
_MOST_MISSING_REGISTERS = 8
_SPARE_REGISTERS = 16
"""What ptxas takes beyond the estimate where nothing holds it back."""
_FASTEST = 5
_AMPLE_REGISTERS, _AMPLE_BYTES = 48, 16 << 10
_BARRIER_BYTES = 128
_SMALL_SLOT = 4 << 10
AS_WRITTEN = (Schedule(rearranges=True), Schedule(), Schedule(overlaps=False))
"""Each takes less shared memory than the one before."""


@dataclass(frozen=True, eq=False)
class Proposal:
    schedule: Schedule
    residents: Residents
    estimate: Estimate


def search(kernel: ir.Kernel, gpu: Gpu, context: Context) -> list[list[Proposal]]:
    """The candidates, from the fastest. Each has several ways to spend shared memory, in case its best does not fit.

    There are none where nothing is to be chosen.
    """
    written = _Space(kernel, gpu, context, Schedule())
    plans = [(space, plan) for space in written.forms() for plan in space.with_producer()]
    plans += [(written, plan) for plan in written.with_prefetching()]
    if not plans and not holds(kernel.body, ir.Matmul):
        written, staged = (
            _RowSpace(kernel, gpu, context, base)
            for base in (Schedule(), Schedule(loads_in_shared(kernel, written.scratch())))
        )
        plans = [(staged, plan) for plan in staged.with_prefetching()]
    if not plans:
        return []
    candidates: dict[tuple[object, ...], list[Proposal]] = {}
    for space, plan in (*plans, (written, Schedule())):
        for proposal in space.proposals(plan):
            each = proposal.schedule
            candidates.setdefault((plan, each.blocks, each.persistent, each.paired), []).append(proposal)
    ranked = sorted((sorted(each, key=_time) for each in candidates.values()), key=lambda each: _time(each[0]))
    return _varied(ranked)


def _time(proposal: Proposal) -> float:
    return proposal.estimate.cycles


def _varied(ranked: list[list[Proposal]]) -> list[list[Proposal]]:
    """The fastest few. For when those do not fit or spill, each way of loading also keeps its most frugal ones."""
    kept = ranked[:_FASTEST]
    for loads in {(each[0].schedule.feeds, each[0].schedule.prefetches) for each in ranked}:
        alike = [each for each in ranked if (each[0].schedule.feeds, each[0].schedule.prefetches) == loads]
        kept.append(alike[0])
        kept.append(max(alike, key=lambda each: min(each[0].residents.spare_registers, _AMPLE_REGISTERS)))
        kept.append(min(alike, key=lambda each: min(one.residents.shared_bytes for one in each) // _AMPLE_BYTES))
    return [each for each in ranked if each in kept]


def _undominated(fitting: list[tuple[Schedule, Residents]]) -> Iterator[tuple[Schedule, Residents]]:
    """For each count of resident blocks and each way to store: the two deepest rings, and the shallowest."""
    alike: dict[tuple[int, ...], list[tuple[Schedule, Residents]]] = {}
    for schedule, residents in fitting:
        key = residents.blocks, schedule.outer_slots, schedule.staging_slots, schedule.rearranges, schedule.overlaps
        alike.setdefault(key, []).append((schedule, residents))
    for depths in alike.values():
        yield from depths[:1] + depths[1:][-2:]


class _Space:
    """A *plan* is a schedule with its loads and its orders settled. Only those change what a trip looks like."""

    def __init__(self, kernel: ir.Kernel, gpu: Gpu, context: Context, base: Schedule) -> None:
        self.kernel, self.gpu, self.context, self.base = base.formed(kernel), gpu, context, base
        self.footprint = cache(self._footprint)

    def scratch(self) -> Context:
        """For a look at what a step would do. Only the steps that are taken leave guards and remarks."""
        return replace(self.context, guards=dict(self.context.guards), remarks=[])

    @cached_property
    def feeds(self) -> tuple[Feed, ...]:
        options, threads = self.context.options, self.kernel.threads
        has_room = threads % WARP == 0 and threads + WARPGROUP <= self.gpu.threads_per_block
        may_produce = has_room and self.gpu.tma and options.tma and options.producer
        return tuple(find_feeds(self.kernel, self.context)) if may_produce else ()

    def forms(self) -> Iterator[_Space]:
        """Those that a producer may get. Vectors go to shared memory only if TMA can then load them."""
        space = self
        if self.feeds and (body := vectors_in_shared(self.kernel, self.context)) != self.kernel.body:
            staged = _Space(self.kernel, self.gpu, self.context, Schedule(body))
            added = ir.effects(*body).writes - ir.effects(*self.kernel.body).writes
            space = staged if added <= {feed.buffer for feed in staged.feeds if feed.by_tma} else self
        yield space
        if (
            self.feeds
            and self.context.options.rotate
            and (body := two_trips_at_once(space.kernel)) != space.kernel.body
        ):
            yield _Space(self.kernel, self.gpu, self.context, Schedule(body, doubles=True))

    def with_producer(self) -> Iterator[Schedule]:
        by_tma, may_rotate = tuple(feed for feed in self.feeds if feed.by_tma), self.context.options.rotate
        if any(feed.loop for feed in by_tma):
            yield from self.ordered(replace(self.base, feeds=by_tma, slots=2), may_rotate and not self.base.doubles)
        if any(feed.loop and not feed.by_tma for feed in self.feeds):
            yield from self.ordered(replace(self.base, feeds=self.feeds, slots=2), may_rotate and not self.base.doubles)

    def with_prefetching(self) -> Iterator[Schedule]:
        if prefetches := tuple(find_prefetches(self.kernel.body, self.context)):
            yield from self.ordered(replace(self.base, prefetches=prefetches, slots=3), may_rotate=False)

    def ordered(self, plan: Schedule, may_rotate: bool) -> Iterator[Schedule]:
        """The plan as it is, and with each loop's best order, its second best, and so on."""
        cycles = partial(cycles_with_stores, threads=self.kernel.threads, gpu=self.gpu)
        choices = [trip_orders(dependence_graph(loop, plan.early_loads), cycles, may_rotate) for loop in plan.loops]
        places = range(max(map(len, choices)) if self.context.options.rotate else 0)
        orders = (tuple(each[min(place, len(each) - 1)] for each in choices if each) for place in places)
        for ordered in (plan, *(replace(plan, orders=each) for each in orders)):
            yield ordered
            if may_rotate and not ordered.is_rotated and self.may_alternate:
                yield replace(ordered, alternates=True)

    @cached_property
    def may_alternate(self) -> bool:
        return holds(alternate_operands(self.kernel.body, self.scratch()), Exchange)

    def proposals(self, plan: Schedule) -> Iterator[Proposal]:
        body = sketch(self.kernel, plan, self.scratch())
        tile, needed = profile(self.kernel, body, plan, self.gpu), registers_needed(body)
        needed_in_loops = registers_needed(body, in_loops=True)
        alternating = {buffer for stmt in ir.walk(body) if isinstance(stmt, Exchange) for buffer in stmt.buffers}
        second_slots = sum(buffer.nbytes // 2 for buffer in alternating)
        if plan.alternates and not second_slots:
            return
        rings = {b for b in ir.buffers(body) if b.managed and b.dtype is not ir.UINT64 and b not in alternating}
        outer = sum(ring.nbytes for ring in rings if plan.feeds and ring.extents[0] == plan.outer_slots)
        slot = sum(ring.nbytes // ring.extents[0] for ring in rings) - outer
        for sharing in self.sharings(plan):
            registers = allowance(self.gpu, self.kernel, sharing, needed, self.least_registers)
            if sharing.blocks and (registers.is_stuck or registers.launch < self.least_registers):
                continue
            if sharing.blocks > 1 and registers.consumer < needed - _MOST_MISSING_REGISTERS:
                continue
            trades = registers.consumer > registers.launch
            taken = registers.launch if trades else min(needed + _SPARE_REGISTERS, registers.launch)
            threads = block_threads(self.kernel.threads, sharing, registers)
            fitting = []
            for schedule in self.spendings(sharing):
                size = self.shared_bytes(schedule, slot * schedule.slots + outer * schedule.outer_slots + second_slots)
                blocks = self.gpu.resident_blocks(threads, taken, size)
                # Where more blocks would come anyway, it is the same as the schedule that plans for them.
                again = (
                    schedule.blocks and not schedule.persistent and any(schedule.blocks < n <= blocks for n in _BLOCKS)
                )
                if (blocks >= max(schedule.blocks, 1) and not again) or schedule in AS_WRITTEN:
                    blocks = schedule.blocks if schedule.persistent else max(blocks, 1)
                    spare = registers.consumer - needed, registers.consumer - needed_in_loops
                    residents = Residents(blocks, size, *spare)
                    fitting.append((schedule, residents))
            for schedule, residents in _undominated(fitting):
                yield Proposal(schedule, residents, self.estimate(tile, schedule, residents))

    def estimate(self, tile: Profile, schedule: Schedule, residents: Residents) -> Estimate:
        return estimate(tile, schedule, residents, self.tiles, self.gpu)

    @cached_property
    def tiles(self) -> int | None:
        return constant_tiles(self.kernel)

    @cached_property
    def least_registers(self) -> int:
        return registers_at_launch(self.kernel.body)

    @cached_property
    def may_persist(self) -> bool:
        return self.context.options.persist and may_persist(self.kernel, self.context)

    def sharings(self, plan: Schedule) -> Iterator[Schedule]:
        """How many blocks share a multiprocessor, and whether they stay."""
        if not plan.feeds:
            yield plan
            return
        in_rounds = needs_rounds(self.kernel)
        for blocks in _BLOCKS:
            yield replace(plan, blocks=blocks)
            if self.may_persist:
                halves = blocks == 1 and not in_rounds and may_halve(self.kernel, plan.feeds, self.context)
                yield replace(plan, blocks=blocks, persistent=True, in_rounds=in_rounds, halves=halves)
        if self.may_persist and not in_rounds and may_pair(self.kernel, plan.feeds, self.gpu, self.context):
            yield replace(plan, blocks=1, persistent=True, paired=True)

    def spendings(self, plan: Schedule) -> Iterator[Schedule]:
        """The ways to spend shared memory on slots and on stores. The user's `num_stages` is only a hint."""
        if not plan.feeds and not plan.prefetches:
            yield from AS_WRITTEN
            return
        trips = max(map(most_trips, plan.loops))
        most = _SLOTS[-1] if plan.persistent else min(_SLOTS[-1] if plan.feeds else _MOST_PREFETCHED, trips)
        least = 2 if plan.prefetches or plan.is_rotated or plan.alternates or plan.paired else 1
        outer = (1, 2) if plan.persistent and any(feed.loop is None for feed in plan.feeds) else (1,)
        stores = [(2, True), (1, True)] * bool(self.streams) + [(0, True)] + [(0, False)] * (not self.transposes)
        depths = [slots for slots in _SLOTS if least <= slots <= max(most, least)]
        for slots, outer_slots, (staging, rearranges) in product(depths, outer, stores):
            yield replace(plan, slots=slots, outer_slots=outer_slots, staging_slots=staging, rearranges=rearranges)

    @cached_property
    def transposes(self) -> bool:
        """Whether a result's direct stores may take one element each. That cost an int4 GEMM 40% of its time."""
        return any(isinstance(stmt, ir.Matmul) and stmt.c.axes == (1, 0) for stmt in ir.walk(self.kernel.body))

    @cached_property
    def streams(self) -> dict[ir.Stmt, ir.Block]:
        may_stream = self.gpu.tma and self.context.options.tma and self.kernel.threads % WARP == 0
        return streamed_stores(self.kernel.body, self.kernel.threads, 1, self.scratch()) if may_stream else {}

    def shared_bytes(self, schedule: Schedule, size: int) -> int:
        """With rings of this size."""
        others, staging = self.footprint(
            schedule.feeds, schedule.prefetches, bool(schedule.staging_slots), schedule.rearranges
        )
        # The buffers of a block's last steps may take over its rings, unless those are filling for the next tile.
        size = size + others.anywhere if schedule.persistent else max(size + others.beside_loops, others.anywhere)
        return size + staging * schedule.staging_slots + _BARRIER_BYTES * bool(schedule.feeds)

    def _footprint(
        self, feeds: tuple[Feed, ...], prefetches: tuple[Prefetch, ...], streams: bool, rearranges: bool
    ) -> tuple[Footprint, int]:
        """With the bytes of one slot of staging for each warp."""
        body, replaced = self.kernel.body, self.streams if streams else {}

        def visit(block: ir.Block) -> Iterator[ir.Stmt]:
            for stmt in block:
                yield from replaced.get(stmt, (stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, visit),))

        body = tuple(visit(body))
        staging = {stmt.staging.root for stmt in ir.walk(body) if isinstance(stmt, ir.Copy) and stmt.staging}
        ringed = {feed.buffer for feed in feeds} | {buffer for each in prefetches for buffer in each.loads.values()}
        others = footprint(rearrange_stores(body) if rearranges else body, ringed | staging)
        return others, sum(buffer.nbytes for buffer in staging)


class _RowSpace(_Space):
    """For a kernel with no product, whose loops load into registers."""

    def estimate(self, tile: Profile, schedule: Schedule, residents: Residents) -> Estimate:
        return estimate_streaming(self.kernel, tile, schedule, residents.shared_bytes, self.gpu)

    def spendings(self, plan: Schedule) -> Iterator[Schedule]:
        """With two slots, a load would start only when the one before has landed."""
        if plan.prefetches:
            largest = max(sum(tile.nbytes for tile in each.loads.values()) for each in plan.prefetches)
            yield replace(plan, slots=4 if largest <= _SMALL_SLOT else 3)
        else:
            yield from AS_WRITTEN
