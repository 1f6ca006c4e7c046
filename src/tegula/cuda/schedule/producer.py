"""The two sides of a kernel's rings: the producer's program, which only loads, and the consumers' handovers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tegula import ir
from tegula.cuda.layouts.infer import infer_layouts
from tegula.cuda.schedule.choices import Schedule
from tegula.cuda.schedule.feeds import Feed
from tegula.cuda.schedule.grid import PAIR
from tegula.cuda.schedule.order import without_copies
from tegula.cuda.schedule.rings import Acquire, Release, Ring, in_slot, make_ring, take_turn
from tegula.hardware.devices import WARPGROUP
from tegula.passes.cleanup import drop_dead
from tegula.passes.context import Context
from tegula.passes.rebind import operands_of

_ROOM_FOR_INDICES = 4 << 10
PRODUCER = ir.index_var("producer", WARPGROUP)
"""A thread's number within the producer."""


@dataclass(frozen=True)
class Channel:
    """Feeds that are needed at the same time and for as long, and so share a ring."""

    feeds: list[Feed]
    first: ir.Stmt
    last: ir.Stmt
    """The first and the last statement that read them, in the schedule's order."""
    ring: Ring
    slot: ir.Var

    @property
    def acquire(self) -> Acquire:
        return Acquire(self.ring, self.slot, self.ring.barriers, loc=self.first.loc)

    @property
    def release(self) -> Release:
        return Release(self.ring, self.slot, self.ring.barriers, loc=self.last.loc)


def open_channels(schedule: Schedule) -> list[Channel]:
    sequences = {order.loop.body: order.sequence for order in schedule.orders}
    together: dict[tuple[ir.Stmt, ir.Stmt], list[Feed]] = defaultdict(list)
    for feed in schedule.feeds:
        readers = [stmt for stmt in sequences.get(feed.block, feed.block) if feed.buffer in ir.effects(stmt).reads]
        together[readers[0], readers[-1]].append(feed)
    channels: list[Channel] = []
    for (first, last), feeds in together.items():
        loop, by_wgmma = feeds[0].loop, all(all(feed.by_wgmma) for feed in feeds)
        fenced = any(any(feed.by_wgmma) and not feed.by_tma for feed in feeds)
        slots, blocks = schedule.slots if loop else schedule.outer_slots, PAIR if loop and schedule.paired else 1
        ring = make_ring([feed.buffer for feed in feeds], slots, by_wgmma, fenced, blocks)
        taken = {channel.ring for channel in channels if not _take_turns(channel.feeds[0], feeds[0])}
        ring = next((c.ring for c in channels if c.ring not in taken and c.ring.is_like(ring)), ring)
        channels.append(Channel(feeds, first, last, ring, ir.index_var(f"{ring.name}_slot", slots)))
    return channels


def _take_turns(a: Feed, b: Feed) -> bool:
    """Whether one is done with before the other is loaded, as in loops in a row. Those can share a ring."""
    nested = a.load in ir.walk(b.block) or b.load in ir.walk(a.block)
    return not nested and (a.loop is None) == (b.loop is None) and (a.loop is None or a.loop is not b.loop)


def in_slots(block: ir.Block, channels: list[Channel]) -> ir.Block:
    """Point every access of a fed buffer at the slot that its role holds."""
    touched = ir.effects(*block).touches
    for channel in channels:
        slotted = {feed.buffer: slots for feed, slots in zip(channel.feeds, channel.ring.slots, strict=True)}
        block = block if touched.isdisjoint(slotted) else in_slot(block, slotted, channel.slot)
    return block


def producer_program(kernel: ir.Kernel, channels: list[Channel], gathers: bool, context: Context) -> ir.Block:
    """For one thread or, if it `gathers`, for a warpgroup. Each thread waits for a slot, and arrives at it."""
    loads = {feed.load: (feed, channel) for channel in channels for feed in channel.feeds}
    needs = frozenset().union(*(feed.needs for feed, _ in loads.values()))

    def visit(block: ir.Block) -> Iterator[ir.Stmt]:
        for stmt in filter(needs.__contains__, block):
            if stmt in loads:
                yield from _filling(*loads[stmt])
            else:
                kept = stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, visit)
                yield replace(kept, unroll=False, stages=0) if isinstance(kept, ir.For) else kept

    body = in_slots(tuple(visit(kernel.body)), channels)
    return _laid_out_afresh(replace(kernel, body=body), context) if gathers else body


def _filling(feed: Feed, channel: Channel) -> ir.Block:
    load, whole, full, b = feed.load, feed.when_whole, channel.ring.full(channel.slot), ir.Builder(feed.load.loc)
    if whole:
        load = whole.either(b, PRODUCER, full)
    elif isinstance(load, ir.Copy):
        load = replace(load, mode="bulk", barrier=full) if feed.by_tma else replace(load, mode="async")
    elif isinstance(load, ir.Parallel):
        load = replace(_with_indices_first(b, load), asynchronous=True)
    if feed is channel.feeds[0]:
        take_turn(b, channel.ring, channel.slot, producer=True)
    b.emit(load)
    if feed is channel.feeds[-1]:
        if not all(feed.by_tma for feed in channel.feeds):
            b.call("cp_async_arrive", full, params=(0,))
        b.call("mbarrier_arrive", full)  # it also releases what could not go by cp.async, and was stored
    return b.finish()


def _with_indices_first(b: ir.Builder, gather: ir.Parallel) -> ir.Parallel:
    """Load the entries of tables into tiles, so that they arrive during the wait for a slot.

    That drops their masks, so it takes tables with bounds.
    """
    own, tiles = {var for stmt in ir.walk((gather,)) for var in ir.bound_by(stmt)}, dict[ir.Expr, ir.Expr]()
    sources = (node for node in ir.nodes(*operands_of(gather.body)) if isinstance(node, ir.Load))
    for node in ir.nodes(*(index for source in sources for index in source.args)):
        if not isinstance(node, ir.Load) or node.buffer.scope is not ir.Scope.GLOBAL or len(node.vars & own) != 1:
            continue
        (row,), is_plain = node.vars & own, not any(index.reads_memory for index in node.args)
        if is_plain and row in gather.vars[:-1] and ir.UNBOUNDED not in node.buffer.shape:
            shape = (gather.shape[gather.vars.index(row)],)
            tile = ir.allocate(node.buffer.name, node.dtype, shape, ir.Scope.FRAGMENT, gather.loc)
            b.emit(ir.Parallel((row,), shape, (ir.Store(tile.at(row), node, loc=gather.loc),), loc=gather.loc))
            tiles[node] = tile[row]
    return replace(gather, body=ir.substitute_in(gather.body, tiles))


def _laid_out_afresh(producer: ir.Kernel, context: Context) -> ir.Block:
    """The producer holds its own copy of each tile of indices, in the layout that its loads want."""
    tiles = (b for b in ir.buffers(producer.body) if b.scope in (ir.Scope.FRAGMENT, ir.Scope.SHARED) and not b.managed)
    own = {tile: replace(tile, scope=ir.Scope.FRAGMENT, layout=None, tiling=None) for tile in tiles}
    body = ir.replace_buffers(drop_dead(producer.body), own)
    body = without_copies(body, own.values())  # those served the consumers' layouts
    body = ir.transform(body, lambda stmt: replace(stmt, layout=None) if isinstance(stmt, ir.Parallel) else stmt)
    producer = replace(producer, body=body, threads=WARPGROUP, thread=PRODUCER)
    return infer_layouts(producer, context, _ROOM_FOR_INDICES).body
