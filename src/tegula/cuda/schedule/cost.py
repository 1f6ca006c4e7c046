"""The cost model: about how many cycles a multiprocessor takes for a tile. It only has to rank a kernel's schedules.

A block alone takes as long as its *chain*: each statement's latency in turn, with the waits for products and for
rings. Blocks that share a multiprocessor overlap their chains, until the busiest unit is full.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import ceil, prod
from typing import NamedTuple

from tegula import ir
from tegula.cuda.schedule.choices import Schedule
from tegula.cuda.schedule.grid import ROUNDS
from tegula.cuda.schedule.launches import usual_launches
from tegula.cuda.schedule.order import is_pipelined
from tegula.cuda.schedule.rings import Acquire, Release, Ring
from tegula.cuda.schedule.work import Work, likely, trip_range, work_of
from tegula.hardware.devices import WARPGROUP, Gpu
from tegula.hardware.operations import Queue, product_flops


class Constants(NamedTuple):
    """In cycles, unless they say otherwise. `benchmarks/field/fit.py` fits them to the candidates' times."""

    memory_latency: float = 500
    load_rate: float = 25
    """Bytes in a cycle from device memory, for one multiprocessor while all are loading."""
    cached_load_rate: float = 42
    reuse: float = 0.0034
    """Tensor cycles for each loaded byte, from which on most of a tile's loads are taken to be other tiles' too."""
    store_rate: float = 25
    launch: float = 770
    """From one block's end to the start of the one that takes its place."""
    roles_launch: float = 2330
    """What a producer adds to that: barriers, registers and tensor maps."""
    gathers_launch: float = 430
    """And one that gathers."""
    feed_issue: float = 180
    """For each of a trip's loads, in the producer."""
    wgmma_latency: float = 22
    mma_latency: float = 33
    collective_latency: float = 45
    barrier_latency: float = 27
    handover_latency: float = 81
    warps_handover: float = 12
    """What it adds where each warp reads a slot, and has to fence and release it."""
    fence_latency: float = 80
    """Between `cp.async` and `wgmma`, in threads that have more copies under way."""
    lone_issue: float = 1.73
    """For each instruction of a warp that has a scheduler to itself."""
    statement_latency: float = 18
    issue: float = 2.9
    """How many more instructions there are than `work.py` counts."""
    copy_issue: float = 0.67
    """How much more the threads' own copies cost than their count of instructions says."""
    gather_issue: float = 2.25
    """The same for a producer's."""
    softness: float = 1.6
    """The power of the norm that stands for a maximum: what could overlap never quite does."""
    memory_softness: float = 9.0
    ring_softness: float = 4.12
    streamed_store: float = 0.015
    """For each byte of results. So are the next three."""
    tightly_streamed_store: float = 0.025
    rearranged_store: float = 0.022
    direct_store: float = 0.12
    narrow_producer: float = 1.1
    """A factor for a producer beside a few `mma.sync`, where its idle warps take the room of computing ones."""
    tiny_feeds: float = 1.25
    """And a further one where a trip loads next to nothing."""
    lone_slot: float = 1.3
    """A factor for rings of one slot in a block that is alone, so that nothing runs while it is filled again."""
    crowded_producers: float = 1.02
    """A factor for four or more blocks with a producer and `wgmma`. A small launch has only their shallow rings."""
    stalled_products: float = 1.32
    """A factor on the products of warps that also make the loads, and meet at a barrier in each trip."""
    unpipelined: float = 1.1
    """A factor for a loop of products as written: blocks that start together do not overlap as well as they could."""
    starved_rotation: float = 1.32
    """A factor for a rotated loop that reads all slots of a ring at once, so that none is being filled."""
    second_slot: float = 0.97
    """A factor where a computed operand has two slots, so that the warps meet only once in a trip."""
    rounds: float = 1.05
    """A factor for blocks in rounds. Where the rest of the model promised less than this, they were as often slower."""
    spill: float = 0.047
    """The share of time that each missing register adds."""
    rare_spill: float = 0.004
    """The same for one that is missing only outside the pipelined loops."""
    tight_registers: float = 0.043
    """The share that it adds to have none to spare, for the risk of spills."""
    lost_cache: float = 0.014
    """The share of time that is added if shared memory takes all of the L1 cache."""
    lost_copy_cache: float = 0.069
    """The same where a loop loads by `cp.async` alone, which passes through it."""
    paired_loads: float = 0.9
    """The share of their loads that two blocks still make."""
    pair_latency: float = 1200
    """For a slot's release to reach both blocks."""
    pairing: float = 0.02
    """The share of time that they lose in waiting for each other."""


CONSTANTS = Constants()
_OTHER_TRIPS = 4
_AMPLE_REGISTERS = 24
_DOUBTFUL_REGISTERS = 16
"""The estimate of registers may be too high by so many. If it is not, ptxas will say so."""
_FULL = 0.4
_LIGHT = 0.012
"""Tensor cycles for each loaded byte."""
_SMALL_LOAD = 2 << 10
"""Bytes. A loop's loads of no more are made a trip ahead, whatever the schedule."""


@dataclass
class Loop:
    """One trip of a pipelined loop, as one block runs it."""

    stmt: ir.For
    runs: float
    """For each tile."""
    is_rotated: bool
    counts: tuple[float, float]
    """The fewest and the most trips."""
    work: Work = Work()
    chain: float = 0
    held: dict[Ring, float] = field(default_factory=dict)
    """For how long a trip keeps a slot of each ring."""
    prefetched: float = 0
    """Bytes in each trip."""
    feeding: float = 0
    """The producer's time for a trip."""
    spare_slots: int = 1
    """Those that `cp.async` cannot fill yet, since they are being read."""


@dataclass
class Profile:
    """A tile's cost, as far as it does not depend on the number of slots or of blocks."""

    work: Work
    chain: float
    """Both are outside the pipelined loops."""
    loops: list[Loop]
    has_wgmma: bool
    launches: tuple[tuple[int, int], ...]
    """The usual ones for such a kernel."""

    @property
    def is_light(self) -> bool:
        return not self.has_wgmma and all(loop.work.flops < _LIGHT * loop.work.loaded for loop in self.loops)

    @property
    def is_tiny(self) -> bool:
        return not self.has_wgmma and all(loop.work.loaded < 2 * _SMALL_LOAD for loop in self.loops)


def cycles_alone(stmt: ir.Stmt, threads: int, gpu: Gpu, in_step: bool = False) -> float:
    """What one warp spends on a statement. Unless all warps are `in_step`, the others leave its units free."""
    work, c = work_of(stmt, threads), CONSTANTS
    share = max(WARPGROUP / threads, in_step)
    work = work._replace(issue=work.issue * c.issue)
    issuing = max(work.issue * c.lone_issue * WARPGROUP / threads, work.issue * share, work.special * share)
    busy = max(issuing, work.shared * min(share, 1))
    if isinstance(stmt, ir.Matmul):
        tensor_cores = work.flops / product_flops(gpu, stmt.unit, 16) * share
        return max(busy, tensor_cores) + (c.mma_latency if stmt.unit == "mma" else 0)
    return busy + (c.collective_latency if isinstance(stmt, ir.Reduce | ir.Scan) else c.statement_latency)


def cycles_with_stores(stmt: ir.Stmt, threads: int, gpu: Gpu) -> float:
    return cycles_alone(stmt, threads, gpu) + work_of(stmt, threads).stored * CONSTANTS.streamed_store


def profile(kernel: ir.Kernel, sketch: ir.Block, schedule: Schedule, gpu: Gpu) -> Profile:
    clock = _Clock(kernel.threads, gpu, {order.loop.var for order in schedule.orders if order.put_off})
    chain = clock.block(sketch, 1)
    tile = Profile(clock.work, chain, clock.loops, bool(clock.products), usual_launches(kernel))
    for loop in clock.loops if schedule.prefetches else ():
        loop.work = loop.work._replace(flops=loop.work.flops * CONSTANTS.stalled_products)
    for feed in schedule.feeds:
        loading = work_of(feed.load, WARPGROUP)
        loading = loading._replace(
            issue=0 if feed.by_tma or feed.when_whole else loading.issue * CONSTANTS.gather_issue
        )
        part = next((loop for loop in clock.loops if feed.loop and loop.stmt.var is feed.loop.var), tile)
        part.work = part.work.plus(loading)
        if isinstance(part, Loop):
            part.feeding += CONSTANTS.feed_issue + loading.issue * CONSTANTS.lone_issue
    return tile


@dataclass
class _Clock:
    """Runs through a sketch as one warp would."""

    threads: int
    gpu: Gpu
    rotated: set[ir.Var]
    now: float = 0
    work: Work = Work()
    loops: list[Loop] = field(default_factory=list)
    products: list[float] = field(default_factory=list)
    """When each ends."""
    loading: frozenset[ir.Buffer] | None = None
    """What the latest loads from global memory fill, if nothing has kept others from going along with them."""
    in_step: bool = False
    loop: Loop | None = None
    taken: dict[Ring, list[float]] = field(default_factory=dict)
    """When each of a ring's slots was acquired."""
    slots: dict[Ring, ir.Var] = field(default_factory=dict)
    acquired_in_trip: set[Ring] = field(default_factory=set)

    def block(self, block: ir.Block, times: float) -> float:
        """Gives the time outside of pipelined loops. The work counts so many times."""
        return sum(self.statement(stmt, times) for stmt in block)

    def statement(self, stmt: ir.Stmt, times: float) -> float:
        if isinstance(stmt, ir.For) and is_pipelined(stmt):
            self.pipelined(stmt, times)
            return 0
        if isinstance(stmt, ir.TileOp) or not ir.blocks(stmt):
            self.now += (took := self.latency(stmt, times))
            return took
        trips = likely(trip_range(stmt), _OTHER_TRIPS) if isinstance(stmt, ir.For) else 1
        return trips * sum(self.block(block, times * trips) for block in ir.blocks(stmt))

    def pipelined(self, stmt: ir.For, times: float) -> None:
        """The second of two trips shows the pace."""
        loop = self.loop = Loop(stmt, times, stmt.var in self.rotated, trip_range(stmt))
        self.in_step, outside = any(buffer.scope is ir.Scope.SHARED for buffer in _written_by_threads(stmt)), self.work
        for _ in range(2):
            loop.prefetched, self.work, self.loading, self.acquired_in_trip = 0, Work(), None, set()
            loop.chain = self.block(stmt.body, 1)
        self.loops.append(loop)
        loop.work, self.work, self.loop, self.in_step = self.work, outside, None, False

    def latency(self, stmt: ir.Stmt, times: float) -> float:
        c, work = CONSTANTS, work_of(stmt, self.threads)
        work = work._replace(issue=work.issue * c.issue)
        alone = cycles_alone(stmt, self.threads, self.gpu, self.in_step)
        if isinstance(stmt, ir.Matmul):
            work = work._replace(flops=work.flops / product_flops(self.gpu, stmt.unit, 16))
        if isinstance(stmt, ir.Matmul | ir.Reduce | ir.Scan | ir.Barrier):
            self.loading = None
        if _is_prefetch(stmt):
            work, alone = work._replace(issue=work.issue * c.copy_issue), alone * c.copy_issue
        self.work = self.work.plus(work, times)
        self.now += work.stored * c.streamed_store  # `_launch` counts this time, and products go on during it
        match stmt:
            case ir.Matmul(asynchronous=True):
                self.products.append(max([self.now, *self.products[-1:]]) + alone)
                return 0
            case ir.MatmulWait(pending):
                if self.loop and pending:
                    self.loop.spare_slots = 2
                ends = self.products[: len(self.products) - pending][-1:]
                return max([0, *(end + c.wgmma_latency - self.now for end in ends)])
            case Acquire(ring, slot):
                self.slots[ring] = slot
                self.acquired_in_trip.add(ring)
                self.taken.setdefault(ring, []).append(self.now)
                if not ring.tensor_cores_only:
                    self.work = self.work.plus(Work(issue=c.warps_handover * self.threads / WARPGROUP), times)
                return c.handover_latency + c.warps_handover * (not ring.tensor_cores_only)
            case Release(ring, slot):
                if self.loop and ring in self.taken:
                    # A release of the trip before comes with a slot of its own, and not the one just acquired.
                    lag = slot is not self.slots[ring] and ring in self.acquired_in_trip
                    self.loop.held[ring] = self.now - self.taken[ring][-1 - lag :][0]
                return 0
            case ir.Barrier():
                return c.barrier_latency
            case ir.Call() if stmt.operation.awaits is Queue.COPIES:
                return c.fence_latency * bool(self.products)
        if _is_prefetch(stmt):
            if self.loop:
                self.loop.prefetched += work.loaded
            return alone
        shared = [buffer for buffer in ir.effects(stmt).writes if buffer.scope is ir.Scope.SHARED]
        barriers = 2 if any(not buffer.managed for buffer in shared) else 0  # one before it, and one after
        return alone + self.awaited(stmt, work.loaded, bool(shared)) + c.barrier_latency * barriers

    def awaited(self, stmt: ir.Stmt, size: float, writes_shared: bool) -> float:
        """Loads that the threads wait for. Neighbours that do not depend on each other share one latency."""
        effects = ir.effects(stmt)
        if not any(buffer.scope is ir.Scope.GLOBAL for buffer in effects.reads):
            return 0
        if self.loop and size <= _SMALL_LOAD and not writes_shared:
            return 0
        earlier = self.loading
        joins = earlier is not None and earlier.isdisjoint(effects.reads)
        self.loading = effects.writes | earlier if earlier and joins else effects.writes
        return CONSTANTS.memory_latency * (not joins) + size / CONSTANTS.load_rate


def _is_prefetch(stmt: ir.Stmt) -> bool:
    return stmt.asynchronous if isinstance(stmt, ir.Parallel) else isinstance(stmt, ir.Copy) and stmt.mode == "async"


def _written_by_threads(loop: ir.For) -> frozenset[ir.Buffer]:
    return ir.effects(*(stmt for stmt in loop.body if isinstance(stmt, ir.Parallel | ir.Copy))).writes


class Residents(NamedTuple):
    """What a schedule's blocks take of a multiprocessor."""

    blocks: int
    shared_bytes: int
    spare_registers: int
    """Of each computing thread. If negative, it will spill."""
    spare_in_loops: int


class Estimate(NamedTuple):
    cycles: float
    bound: str
    """What takes the longest."""


def estimate(
    tile: Profile, schedule: Schedule, residents: Residents, tiles: int | None, gpu: Gpu, trips: int | None = None
) -> Estimate:
    """For a multiprocessor's share of so many tiles of so many trips; where not given, of the usual launches."""
    c, known = CONSTANTS, tiles and ceil(tiles / gpu.multiprocessors)
    is_fixed = all(low == high for low, high in (loop.counts for loop in tile.loops))
    launches = dict.fromkeys((known or n, trips or (1 if is_fixed else length)) for n, length in tile.launches)
    times = [_launch(tile, schedule, residents.blocks, *launch) for launch in launches]
    cycles = prod(time.cycles for time in times) ** (1 / len(times))
    missing, always = (max(-n - _DOUBTFUL_REGISTERS, 0) for n in (residents.spare_registers, residents.spare_in_loops))
    cycles *= 1 + c.spill * always + c.rare_spill * (missing - always) + c.pairing * schedule.paired
    cycles *= c.narrow_producer if schedule.feeds and tile.is_light else 1
    cycles *= c.tiny_feeds if schedule.feeds and tile.is_tiny else 1
    is_refilled = schedule.feeds and any(loop.counts[1] > 1 for loop in tile.loops)
    cycles *= c.lone_slot if is_refilled and schedule.slots == residents.blocks == 1 else 1
    cycles *= c.crowded_producers if schedule.feeds and tile.has_wgmma and residents.blocks >= 4 else 1
    cycles *= c.unpipelined if not schedule.loops and any(loop.work.flops for loop in tile.loops) else 1
    cycles *= c.rounds if schedule.in_rounds else 1
    cycles *= c.second_slot if schedule.alternates else 1
    cycles *= 1 + c.tight_registers * min(max(1 - residents.spare_registers / _AMPLE_REGISTERS, 0), 1)
    copies = schedule.loops and all(feed.ways == ("cp.async",) for feed in schedule.feeds if feed.loop)
    lost_cache = c.lost_copy_cache if copies else c.lost_cache
    cycles *= 1 + lost_cache * (residents.blocks * residents.shared_bytes / gpu.shared_per_multiprocessor) ** 4
    return Estimate(cycles, times[len(times) // 2].bound)


def _launch(tile: Profile, schedule: Schedule, blocks: int, tiles: int, usual_trips: int) -> Estimate:
    c, total, alone = CONSTANTS, tile.work, tile.chain
    for loop in tile.loops:
        trips = likely(loop.counts, usual_trips / (2 if schedule.doubles else 1) - loop.is_rotated)
        alone += loop.runs * _run(loop, trips, schedule)
        total = total.plus(loop.work, loop.runs * trips)
    stores = (c.rearranged_store if schedule.rearranges else c.direct_store, c.tightly_streamed_store, c.streamed_store)
    alone += total.stored * stores[schedule.staging_slots]
    start = c.launch + (c.roles_launch + c.memory_latency) * bool(schedule.feeds) + c.gathers_launch * schedule.gathers
    if not schedule.persistent:
        alone, start = alone + start, 0
    elif schedule.outer_slots == 1 and any(feed.loop is None for feed in schedule.feeds):
        alone += c.memory_latency / 2  # the load starts when the tile before has no more use for its slot

    reuse = (total.flops / max(total.loaded, 1) / c.reuse) ** 2
    rate = c.load_rate + (c.cached_load_rate / (c.paired_loads if schedule.paired else 1) - c.load_rate) * reuse / (
        1 + reuse
    )
    busy = {"the tensor cores": total.flops, "arithmetic": total.issue, "special functions": total.special}
    busy["shared memory"], waves = total.shared, ceil(tiles / blocks)
    others = ((tiles / waves) ** c.softness - 1) ** (1 / c.softness)
    computing = waves * _norm(c.softness, alone, *(others * cycles for cycles in busy.values()))
    busy["global memory"] = total.loaded / rate + total.stored / c.store_rate
    start *= min(waves, ROUNDS) if schedule.in_rounds else 1
    cycles = start + _norm(c.memory_softness, computing, busy["global memory"] * tiles)
    is_full = max(busy.values()) * tiles > _FULL * cycles
    return Estimate(cycles, max(busy, key=busy.__getitem__) if is_full else "latency")


def _run(loop: Loop, trips: float, schedule: Schedule) -> float:
    """A slot's load can start only when the slot is free, so a ring's slots take turns at loading and at being read."""
    c, work, first_loads = CONSTANTS, loop.work, 0.0
    pace = _norm(c.softness, loop.chain, work.flops, work.issue, work.special, work.shared)
    latency, stretch = c.memory_latency + c.pair_latency * schedule.paired, pace / max(loop.chain, 1)
    limits = [loop.feeding]
    for ring, held in loop.held.items():
        limits.append((latency + ring.slot_bytes / c.cached_load_rate + held * stretch) / schedule.slots)
    if loop.prefetched:
        first_loads = latency + loop.prefetched / c.cached_load_rate
        limits.append(first_loads / max(schedule.slots - loop.spare_slots, 1))
    ready = 0 if schedule.persistent else min(schedule.slots - bool(loop.prefetched), trips)
    is_starved = loop.is_rotated and any(held > (schedule.slots - 1) * loop.chain for held in loop.held.values())
    waiting = _norm(c.ring_softness, pace, *limits) * (c.starved_rotation if is_starved else 1)
    return first_loads + ready * pace + (trips - ready) * waiting


def _norm(power: float, *values: float) -> float:
    return float(sum([value**power for value in values]) ** (1 / power))
