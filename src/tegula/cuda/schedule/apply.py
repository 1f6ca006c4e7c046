"""The one rewriter: it carries out a schedule, and decides nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tegula import ir
from tegula.assumptions import Code
from tegula.cuda.schedule.choices import Schedule
from tegula.cuda.schedule.clearing import clear_in_first_trip
from tegula.cuda.schedule.exchange import alternate_operands
from tegula.cuda.schedule.grid import PAIR, Residency, plan_residency, reorder_blocks, sharing_band
from tegula.cuda.schedule.halves import without_others_rows
from tegula.cuda.schedule.modulo import Placed, staged
from tegula.cuda.schedule.multicast import share_loads
from tegula.cuda.schedule.prefetch import Prefetcher
from tegula.cuda.schedule.producer import PRODUCER, Channel, in_slots, open_channels, producer_program
from tegula.cuda.schedule.registers import allowance, block_threads, registers_at_launch, registers_needed
from tegula.cuda.schedule.rings import Release, lower_handovers, open_rings
from tegula.cuda.schedule.stores import rearrange_stores
from tegula.cuda.schedule.streams import finish_stores, streamed_stores
from tegula.cuda.schedule.waits import place_waits, wait_as_written
from tegula.hardware.devices import WARP, WARPGROUP, Gpu
from tegula.passes.cleanup import drop_dead
from tegula.passes.context import Context
from tegula.passes.peel import peel_masks
from tegula.passes.products import fold_zero_fills
from tegula.passes.rebind import substitute_everywhere, with_new_bindings
from tegula.passes.uniform import uniform_tiles_as_scalars

_WAYS: dict[tuple[str, ...], tuple[Code, str]] = {
    ("TMA",): ("tma-load", "loaded by TMA from a producer warp"),
    ("TMA", "cp.async"): ("tma-load", "loaded by TMA from a producer warpgroup, or by cp.async if a mask cuts it"),
    ("cp.async",): ("gathered", "gathered by cp.async from a producer warpgroup"),
}


def apply(kernel: ir.Kernel, schedule: Schedule, gpu: Gpu, context: Context) -> ir.Kernel:
    kernel, channels = schedule.formed(kernel), open_channels(schedule)
    _remark(schedule, kernel, context)
    body = _in_order(kernel, schedule, channels, context)
    if schedule.overlaps:
        body = uniform_tiles_as_scalars(peel_masks(replace(kernel, body=body), context)).body
    if schedule.feeds:
        body = clear_in_first_trip(fold_zero_fills(replace(kernel, body=body)).body, context)
    body = place_waits(body) if schedule.overlaps else wait_as_written(body)
    if not schedule.feeds:
        return reorder_blocks(replace(kernel, body=finish_stores(body)), context)
    return _with_producer(kernel, body, schedule, channels, gpu, context)


def sketch(kernel: ir.Kernel, schedule: Schedule, context: Context) -> ir.Block:
    """What the computing threads would do for one tile, in enough detail to tell its cost."""
    return place_waits(_in_order(schedule.formed(kernel), schedule, open_channels(schedule), context))


def _in_order(kernel: ir.Kernel, schedule: Schedule, channels: list[Channel], context: Context) -> ir.Block:
    """The computing threads' statements, each in its stage and its place, with their handovers and their own loads."""
    orders = {order.loop: order for order in schedule.orders}
    replaced: Mapping[ir.Stmt, ir.Block] = {}
    if schedule.staging_slots:
        replaced = streamed_stores(kernel.body, kernel.threads, schedule.staging_slots, context)
    prefetches = {prefetch.loop: prefetch for prefetch in schedule.prefetches}
    replaced, prefetcher = (
        {**replaced, **{feed.load: () for feed in schedule.feeds}},
        Prefetcher(schedule.slots, context),
    )

    def expanded(stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        yield from (channel.acquire for channel in channels if channel.first is stmt)
        if stmt in replaced or isinstance(stmt, ir.TileOp) or not ir.blocks(stmt):
            yield from in_slots(replaced.get(stmt, (stmt,)), channels)
        elif isinstance(stmt, ir.For) and stmt in prefetches:
            rest = orders[stmt].sequence if stmt in orders else prefetches[stmt].rest
            yield from prefetcher.pipelined(replace(prefetches[stmt], rest=visit(rest)))
        elif isinstance(stmt, ir.For) and stmt.stages and channels:
            steps = orders[stmt].steps if stmt in orders else [Placed(stmt.body, 0)]
            yield from staged(replace(stmt, unroll=False), [Placed(visit(each), stage) for each, stage in steps])
        else:
            (header,) = in_slots((ir.map_blocks(stmt, lambda _: ()),), channels)
            blocks = map(visit, ir.blocks(stmt))
            yield ir.map_blocks(header, lambda _: next(blocks))
        yield from (channel.release for channel in channels if channel.last is stmt)

    def visit(block: ir.Block) -> ir.Block:
        return _released_early([part for stmt in block for part in expanded(stmt)])

    body = visit(kernel.body) if channels or prefetches else kernel.body
    body = drop_dead(body) if schedule.gathers else body  # the tiles of indices that only the producer needs
    body = rearrange_stores(body) if schedule.rearranges else body
    return alternate_operands(body, context) if schedule.alternates else body


def _released_early(stmts: list[ir.Stmt]) -> ir.Block:
    """A rotated loop ends in a branch for its last trip's late stage. What that does not read can go back before it."""
    for place, stmt in enumerate(stmts):
        while isinstance(stmt, Release) and place and isinstance(before := stmts[place - 1], ir.If):
            if not ir.effects(before).touches.isdisjoint((stmt.barriers, *stmt.ring.slots)):
                break
            stmts[place - 1 : place + 1] = stmt, before
            place -= 1
    return tuple(stmts)


def _remark(schedule: Schedule, kernel: ir.Kernel, context: Context) -> None:
    for feed in schedule.feeds:
        slots = schedule.slots if feed.loop else schedule.outer_slots
        code, how = _WAYS[feed.ways]
        if feed.when_whole and feed.when_whole.pages > 1:
            how = how.replace("TMA", f"TMA, as {feed.when_whole.pages} pages,")
        context.remark(code, how + f", into a ring of {slots} slots" * (slots > 1), feed.load.loc)
    for order in schedule.orders:
        if late := order.put_off:
            text = f"rotated: the product at line {late[0].loc.line} is issued after the next trip's first"
        else:
            text = "reordered: products are issued early, and the threads compute while they run"
        context.remark("rotated" if late else "reordered", text, order.loop.loc)
    if schedule.persistent:
        text = f"persistent, with {schedule.blocks} block(s) on each multiprocessor"
        context.remark("persistent", text + ", in rounds of ever fewer tiles" * schedule.in_rounds, kernel.loc)
    if schedule.halves:
        context.remark("halved", "two blocks share each tile of a last wave that is at most half full", kernel.loc)


def _uniform(b: ir.Builder, value: ir.Expr) -> ir.Expr:
    """A shuffle tells the C compiler that all lanes agree."""
    return b.call_for(ir.INT32, "shuffle", ir.Const(-1, ir.UINT32), value, 0, WARP, params=("idx",))


def _early_returns(body: ir.Block, thread: ir.Var) -> ir.Block:
    """The tests by which a block finds that it has nothing to do, so that it need not set up its rings and roles."""
    for place, stmt in enumerate(body):
        plain = ir.own_effects(stmt).touches <= {b.root for b in ir.buffers((stmt,)) if b.scope is ir.Scope.GLOBAL}
        if not plain or any(thread in expr.vars for expr in ir.expressions(stmt)):
            break
        if isinstance(stmt, ir.If) and stmt is body[-1] and not (stmt.then and stmt.otherwise):
            leave = ir.If(~stmt.condition if stmt.then else stmt.condition, (ir.Return(loc=stmt.loc),), loc=stmt.loc)
            return *body[:place], leave, *_early_returns(stmt.then or stmt.otherwise, thread)
        if not isinstance(stmt, ir.Let):
            break
    return ()


def _with_producer(
    kernel: ir.Kernel, consumer: ir.Block, schedule: Schedule, channels: list[Channel], gpu: Gpu, context: Context
) -> ir.Kernel:
    """One kernel with both roles. The producer comes last, so that the program's own threads keep their numbers."""
    copies = [feed.load for feed in schedule.feeds if feed.loop and isinstance(feed.load, ir.Copy)]
    kernel, rings = replace(kernel, band=sharing_band(kernel, copies)), list(dict.fromkeys(c.ring for c in channels))
    registers = allowance(gpu, kernel, schedule, registers_needed(consumer), registers_at_launch(consumer))
    producer = producer_program(kernel, channels, schedule.gathers, context)
    residency: Residency | None = None
    if schedule.persistent:
        residency = plan_residency(kernel, schedule, context)
    half = residency.half if residency else None
    producer = without_others_rows(producer, consumer, half, context) if half is not None else producer
    consumer = lower_handovers(
        consumer, kernel.thread, residency.ranks if residency else None, ir.FALSE if half is None else half >= 0
    )
    if residency:
        producer = share_loads(producer, rings, residency, context) if schedule.paired else producer
        b = ir.Builder(kernel.loc)
        warpgroup = _uniform(b, kernel.thread // WARPGROUP) if schedule.halves else None
        consumer, producer = b.finish() + residency.around(consumer, warpgroup), residency.around(producer)

    consumers, loaders = kernel.threads, WARPGROUP if schedule.gathers else 1
    trades = registers.consumer > registers.launch
    thread = ir.index_var(kernel.thread.name, block_threads(consumers, schedule, registers))
    own_thread = ir.index_var("consumer", consumers)
    b = ir.Builder(kernel.loc)
    if not residency:
        b.emit(*with_new_bindings(_early_returns(kernel.body, kernel.thread)))
    open_rings(b, rings, loaders, consumers)
    with b.threads(0, consumers):
        if trades:
            b.call("set_max_registers", params=(registers.consumer, 1))
        b.emit(ir.Let(own_thread, thread), *substitute_everywhere(finish_stores(consumer), {kernel.thread: own_thread}))
    with b.threads(consumers, thread.range.high + 1 - consumers):
        if trades:
            b.call("set_max_registers", params=(registers.producer, 0))
        with b.threads(consumers, loaders):
            b.emit(ir.Let(PRODUCER, thread - consumers), *producer)
            if schedule.gathers:  # a thread must outlive its copies
                b.call("cp_async_commit")
                b.call("cp_async_wait", params=(0,))
    if schedule.paired:
        b.call("cluster_sync")  # a block must outlive the arrivals that its partner sends it
    kernel = replace(kernel, body=b.finish(), thread=thread, threads=thread.range.high + 1)
    kernel = replace(kernel, min_blocks=schedule.blocks)
    if residency is None:
        return reorder_blocks(kernel, context)
    cluster = PAIR if schedule.paired else 1
    return replace(kernel, grid=residency.grid, block_ids=residency.block_ids, cluster=cluster, band=0)
