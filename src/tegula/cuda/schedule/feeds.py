"""Find the loads that a producer can make ahead of the threads that use them, by TMA or as gathers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.schedule.order import Order, filled_buffer, holds, is_pipelined, jumps_out
from tegula.cuda.schedule.pages import WholeLoad, whole_load
from tegula.cuda.schedule.prefetch import suits_cp_async
from tegula.cuda.schedule.rings import with_slots
from tegula.cuda.schedule.tensor_maps import describe
from tegula.cuda.schedule.waits import is_wgmma
from tegula.hardware.operations import Among
from tegula.passes.context import Context
from tegula.passes.groups import Divergence
from tegula.passes.tiles import copy_as_parallel

_MOST_INDEX_BYTES = 4 << 10
"""In a tile of indices or masks that the producer works out for itself."""
_MOST_AWAITED = 512
"""Elements of a tile that cannot go by `cp.async`. The producer's threads have to wait for those."""


@dataclass(frozen=True, eq=False)
class Feed:
    """A load into a shared buffer that only later statements of the same block use, and only to read."""

    load: ir.Stmt
    buffer: ir.Buffer
    by_tma: bool
    """Otherwise the producer's threads gather it by `cp.async`."""
    when_whole: WholeLoad | None
    """For a gather that TMA can make unless a mask cuts it."""
    block: ir.Block
    needs: frozenset[ir.Stmt]
    """The load, and the control flow, the scalars and the tiles of indices that it depends on."""
    loop: ir.For | None
    """The pipelined loop that repeats it, if any."""
    by_wgmma: frozenset[bool]
    """For each of the buffer's readers, whether it is a wgmma."""

    @property
    def ways(self) -> tuple[str, ...]:
        return ("TMA",) if self.by_tma else ("TMA", "cp.async") if self.when_whole else ("cp.async",)


def schedules_itself(kernel: ir.Kernel) -> bool:
    """Whether the user has taken charge of warp roles, barriers or asynchrony."""

    def manual(stmt: ir.Stmt) -> bool:
        if isinstance(stmt, ir.Call):
            return stmt.operation.is_scheduling
        if isinstance(stmt, ir.Copy):
            return stmt.mode != "sync"
        return isinstance(stmt, ir.InitBarriers | ir.MatmulWait) or (isinstance(stmt, ir.Matmul) and stmt.asynchronous)

    return any(map(manual, ir.walk(kernel.body)))


def nest_returns(block: ir.Block, divergence: Divergence) -> ir.Block:
    """Turn `if done: return` into a branch around the rest of the kernel."""
    for place, stmt in enumerate(block):
        if isinstance(stmt, ir.Return):
            return block[:place]
        if isinstance(stmt, ir.If) and holds((stmt,), ir.Return) and not divergence.splits(stmt):
            rest = block[place + 1 :]
            ends = [bool(arm) and isinstance(arm[-1], ir.Return) for arm in (stmt.then, stmt.otherwise)]
            if any(ends) or not rest:
                then, otherwise = (nest_returns(arm + rest, divergence) for arm in (stmt.then, stmt.otherwise))
                return (*block[:place], replace(stmt, then=then, otherwise=otherwise))
    return block


def find_feeds(kernel: ir.Kernel, context: Context) -> list[Feed]:
    """All feeds of a kernel; none unless one of them is in a pipelined loop around a product."""
    order = Order(kernel.body)
    loops = [stmt for stmt in order.around if is_pipelined(stmt) and holds((stmt,), ir.Matmul)]
    if not loops:
        return []
    if obstacle := _role_obstacle(kernel):
        context.remark(obstacle.code, f"no producer warp: {obstacle}", loops[0].loc, missed=True)
        return []
    feeds = []
    for stmt in order.around:
        effects = order.effects(stmt)
        if any(b.scope is ir.Scope.SHARED for b in effects.writes) and any(
            buffer.scope is ir.Scope.GLOBAL for buffer in effects.reads
        ):
            try:
                feeds.append(_as_feed(stmt, kernel, order, context))
            except Unsuited as reason:
                context.remark(reason.code, f"no producer can make this load: {reason}", stmt.loc, missed=True)
    indices = {stmt for feed in feeds for stmt in feed.needs - {feed.load}}
    feeds = [feed for feed in feeds if feed.load not in indices]
    return feeds if any(feed.loop in loops for feed in feeds) else []


def _role_obstacle(kernel: ir.Kernel) -> Unsuited | None:
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.Extern | ir.Asm) and not stmt.pure:
            return Unsuited(
                "needs-whole-block", f"the code called at line {stmt.loc.line} might wait for the whole block"
            )
        among = stmt.operation.concerns if isinstance(stmt, ir.Call) else Among.THREAD
        if isinstance(stmt, ir.Threads) or among >= Among.BLOCK:
            return Unsuited(
                "needs-whole-block", f"line {stmt.loc.line} relies on the number of threads or on other blocks"
            )
        if isinstance(stmt, ir.Return):
            return Unsuited("jumps", f"of the return at line {stmt.loc.line}")
    return None


def _as_feed(load: ir.Stmt, kernel: ir.Kernel, order: Order, context: Context) -> Feed:
    buffer, block = filled_buffer(load), order.block[load]
    viewed = {other.root for other in ir.buffers(kernel.body) if other.origin}
    if not isinstance(load, ir.Copy | ir.Parallel) or buffer is None or buffer.root in viewed:
        raise Unsuited("shares-buffer", "it does not just fill the whole of one shared buffer, or that has a view")
    users = [user for user in order.users[buffer.root] if user is not load]
    later = [stmt for stmt in block[block.index(load) + 1 :] if buffer in ir.effects(stmt).reads]
    inside = all(user in later or any(stmt in later for stmt in order.around[user]) for user in users)
    if not later or not inside or any(buffer in order.effects(user).writes for user in users):
        raise Unsuited(
            "shares-buffer", f"{buffer.name} is written elsewhere too, or read where this copy may not have run"
        )
    needs = _dependencies(load, kernel, order)
    if wait := next((stmt for stmt in order.waits if order.may_precede(stmt, load)), None):
        raise Unsuited(
            "other-blocks", f"it must come after line {wait.loc.line}, which may wait for another block's writes"
        )
    if not all(order.may_read_early(stmt, context) for stmt in order.around if stmt in needs):
        raise Unsuited("may-overlap", "the kernel may have written the memory that it reads")
    loops = order.loops(load)
    loop = loops[-1] if loops and isinstance(loops[-1], ir.For) and is_pipelined(loops[-1]) else None
    whole, obstacle = None, _tma_obstacle(load, context)
    if obstacle:
        elements = load if isinstance(load, ir.Parallel) else copy_as_parallel(load)
        whole = whole_load(elements, block[: block.index(load)], order, context)
        if not (whole := None if whole and _tma_obstacle(whole.copy, context) else whole):
            context.remark(obstacle.code, f"this load does not use TMA: {obstacle}", load.loc, missed=True)
        if buffer.size > _MOST_AWAITED and not whole and not suits_cp_async(load, context):
            raise Unsuited("not-contiguous", "it does not come in aligned pieces of 4 bytes or more")
    return Feed(load, buffer, not obstacle, whole, block, needs, loop, frozenset(map(is_wgmma, users)))


def _tma_obstacle(load: ir.Stmt, context: Context) -> Unsuited | None:
    plain = all(buffer.scope in (ir.Scope.GLOBAL, ir.Scope.LOCAL) for buffer in ir.effects(load).reads)
    if not isinstance(load, ir.Copy) or not plain:
        return Unsuited("not-a-copy", "it is not a plain copy of a rectangle")
    target = load.target
    slotted = with_slots(target.buffer, 2).at(ir.index_var("slot", 2), *target.corner.args)
    try:
        describe(load.source, ir.Region(slotted, target.shape, tuple(axis + 1 for axis in target.axes)), context)
    except Unsuited as reason:
        return reason
    return None


def _dependencies(load: ir.Stmt, kernel: ir.Kernel, order: Order) -> frozenset[ir.Stmt]:
    """The statements that other threads must run to make a load at the right times and places."""
    binders: dict[ir.Var, list[ir.Stmt]] = {}
    for stmt in order.around:
        for var in ir.bound_by(stmt) if not isinstance(stmt, ir.Parallel) else ():
            binders.setdefault(var, []).append(stmt)
    needs: set[ir.Stmt] = set()
    pending = [load]
    while pending:
        if (stmt := pending.pop()) in needs:
            continue
        needs.add(stmt)
        own = stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, lambda _: ())
        used, reads = ir.free_vars((own,)), order.effects(stmt).reads
        if kernel.thread in used or not (stmt is load or _can_be_repeated(own, kernel)) or _is_volatile(own):
            raise Unsuited(
                "needs-consumers", f"it depends on line {stmt.loc.line}, which only the computing threads can run"
            )
        if isinstance(stmt, ir.For | ir.While) and jumps_out(stmt.body):
            raise Unsuited("jumps", "a loop around it has a break or a continue")
        pending += [*order.around[stmt], *(binder for var in used for binder in binders.get(var, ()))]
        for buffer in (buffer for buffer in reads if buffer.scope is not ir.Scope.GLOBAL):
            pending += [user for user in order.users[buffer] if buffer in order.effects(user).writes]
    return frozenset(needs)


def _is_volatile(stmt: ir.Stmt) -> bool:
    return any("volatile" in access.hints for inner in ir.walk((stmt,)) for access in ir.accesses(inner))


def _can_be_repeated(stmt: ir.Stmt, kernel: ir.Kernel) -> bool:
    """Whether it is scalar code, or fills small tiles, so that other threads can run it on copies of their own."""
    effects = ir.effects(stmt)
    tiles = {buffer for buffer in effects.touches if buffer.scope in (ir.Scope.SHARED, ir.Scope.FRAGMENT)}
    if not isinstance(stmt, ir.Parallel | ir.Copy):
        return isinstance(stmt, ir.Let | ir.Store | ir.If | ir.For | ir.While) and not tiles
    plain = all(inner is stmt or isinstance(inner, ir.Let | ir.Store | ir.If) for inner in ir.walk((stmt,)))
    small = all(buffer in tiles and buffer.nbytes <= _MOST_INDEX_BYTES for buffer in effects.writes)
    return plain and small and tiles.isdisjoint(ir.pinned_buffers(kernel.body))
