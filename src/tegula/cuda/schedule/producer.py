"""Split a kernel into a producer's program, which only loads, and a consumers' program, which does the rest."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from tegula import ir
from tegula.cuda.schedule.feeds import Feed
from tegula.cuda.schedule.rings import Acquire, Release, Ring, in_slot, make_ring, take_turn


@dataclass(frozen=True)
class Roles:
    rings: list[Ring]
    producer: ir.Block
    consumer: ir.Block


@dataclass(frozen=True)
class _Channel:
    """Feeds that are needed at the same time and for as long, and so share a ring."""

    feeds: list[Feed]
    ring: Ring
    slot: ir.Var

    @property
    def slotted(self) -> dict[ir.Buffer, ir.Buffer]:
        return {feed.copy.target.buffer: slots for feed, slots in zip(self.feeds, self.ring.slots, strict=True)}


def split_roles(body: ir.Block, feeds: list[Feed], stages: int, outer_slots: int, blocks: int) -> Roles:
    """Rings in pipelined loops get `stages` slots, and are common to `blocks` blocks. The others get `outer_slots`."""
    together: dict[tuple[ir.Stmt, ir.Stmt], list[Feed]] = defaultdict(list)
    for feed in feeds:
        together[feed.first, feed.last].append(feed)
    channels = []
    for members in together.values():
        buffers = [feed.copy.target.buffer for feed in members]
        slots, by_wgmma = stages if members[0].loop else outer_slots, all(feed.tensor_cores_only for feed in members)
        ring = make_ring(buffers, slots, by_wgmma, blocks if members[0].loop and slots > 1 else 1)
        channels.append(_Channel(members, ring, ir.index_var(f"{ring.name}_slot", ring.stages)))

    producer = _producer(body, frozenset().union(*(feed.needs for feed in feeds)), channels)
    consumer = _consumer(body, channels)
    for channel in channels:
        producer, consumer = (in_slot(block, channel.slotted, channel.slot) for block in (producer, consumer))
    return Roles([channel.ring for channel in channels], producer, consumer)


def _producer(block: ir.Block, needs: frozenset[ir.Stmt], channels: list[_Channel]) -> ir.Block:
    b = ir.Builder()
    for stmt in block:
        b.loc = stmt.loc
        if stmt not in needs:
            continue
        if not isinstance(stmt, ir.Copy):
            kept = ir.map_blocks(stmt, lambda inner: _producer(inner, needs, channels))
            b.emit(replace(kept, unroll=False, stages=0) if isinstance(kept, ir.For) else kept)
            continue
        channel = next(channel for channel in channels if any(feed.copy is stmt for feed in channel.feeds))
        full = channel.ring.full(channel.slot)
        if stmt is channel.feeds[0].copy:
            take_turn(b, channel.ring, channel.slot, producer=True)
        b.emit(replace(stmt, mode="bulk", barrier=full))
        if stmt is channel.feeds[-1].copy:
            b.call("mbarrier_arrive", full)
    return b.finish()


def _consumer(block: ir.Block, channels: list[_Channel]) -> ir.Block:
    loads = {feed.copy for channel in channels for feed in channel.feeds}
    b = ir.Builder()
    for stmt in block:
        b.loc = stmt.loc
        b.emit(*(Acquire(c.ring, c.slot, c.ring.barriers) for c in channels if c.feeds[0].first is stmt))
        if stmt not in loads:
            kept = (
                stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, lambda inner: _consumer(inner, channels))
            )
            b.emit(replace(kept, unroll=False) if isinstance(kept, ir.For) and kept.stages else kept)
        b.emit(*(Release(c.ring, c.slot, c.ring.barriers) for c in channels if c.feeds[0].last is stmt))
    return b.finish()
