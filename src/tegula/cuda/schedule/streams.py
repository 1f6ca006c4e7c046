"""Results that the copy engine stores, or adds to memory: each warp streams its rows through a little staging."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.frame import fragment
from tegula.cuda.matmul import shapes
from tegula.cuda.matmul.tiling import widest_swizzle
from tegula.cuda.schedule.landing import are_apart, check_lateness, moves_on
from tegula.cuda.schedule.order import Order
from tegula.cuda.schedule.stores import as_store, is_streamed, result_store, storing_from, storing_to
from tegula.cuda.schedule.tensor_maps import describe, staged_piece
from tegula.cuda.schedule.whole_tiles import whole_tile
from tegula.hardware.devices import WARP
from tegula.ir.simplify import simplify
from tegula.passes.context import Context
from tegula.passes.tiles import region_at


def streamed_stores(body: ir.Block, threads: int, slots: int, context: Context) -> dict[ir.Stmt, ir.Block]:
    """What takes the place of the stores of results that suit the copy engine, with `slots` pieces for each warp."""
    return dict(_Streamer(Order(body), threads // WARP, slots, context).replacements())


@dataclass(frozen=True, eq=False)
class _Store:
    """A loop in a result's layout, whose values end in global memory."""

    stmt: ir.Stmt
    loop: ir.Parallel
    """That statement, with a store in place of its atomic."""
    mask: ir.Expr
    store: ir.Store
    atomic: ir.Atomic | None
    target: ir.Region | None
    writer: ir.Stmt
    """The statement itself, or the copy that takes its values on from shared memory."""


@dataclass
class _Streamer:
    order: Order
    warps: int
    slots: int
    context: Context
    stagings: dict[tuple[ir.DType, tuple[int, ...]], ir.Buffer] = field(default_factory=dict)

    def replacements(self) -> Iterator[tuple[ir.Stmt, ir.Block]]:
        """The parts of a tile, such as its two halves, are a group. Once one is streamed, so must the later ones be."""
        groups: list[list[_Store]] = []
        for store in self.stores():
            if group := next((each for each in groups if all(self.is_beside(store, other) for other in each)), None):
                group.append(store)
            else:
                groups.append([store])
        while groups:
            group = groups.pop(0)
            try:
                streamed = [self.streamed(store, group) for store in group]
            except Unsuited as reason:
                first = group[0]
                what = "these atomics do" if first.atomic else "this store does"
                self.context.remark(reason.code, f"{what} not use TMA: {reason}", first.writer.loc, missed=True)
                groups[:0] = [group[1:]] if group[1:] else []
                continue
            for store, block in zip(group, streamed, strict=True):
                how = "added by TMA, as bulk reductions" if store.atomic else "stored by TMA"
                self.context.remark("tma-store", how, store.writer.loc)
                yield store.writer, ()
                yield store.stmt, block

    def stores(self) -> Iterator[_Store]:
        for stmt, block in self.order.block.items():
            loop, atomic = as_store(stmt)
            if not (found := result_store(loop)) or not isinstance(loop, ir.Parallel) or found[1].target.hints:
                continue
            (mask, store), writer = found, stmt
            target = region_at(store.target, loop) if mask is ir.TRUE else None
            if store.target.buffer.scope is not ir.Scope.GLOBAL:
                following = next(iter(block[block.index(stmt) + 1 :]), None)
                if atomic or not isinstance(following, ir.Copy) or not self.only_passes_on(loop, target, following):
                    continue
                target, writer = following.target, following
            yield _Store(stmt, loop, mask, store, atomic, target, writer)

    def is_beside(self, one: _Store, other: _Store) -> bool:
        """Whether they always run together, and store to different elements of one tensor."""
        if one.atomic or other.atomic or one.target is None or other.target is None:
            return False
        together = self.order.block[one.writer] is self.order.block[other.writer]
        return together and are_apart(one.target, other.target, self.context)

    def only_passes_on(self, loop: ir.Parallel, filled: ir.Region | None, copy: ir.Copy) -> bool:
        """Whether a shared tile serves only to take a loop's values to global memory."""
        buffer = copy.source.buffer
        leaves = copy.source == filled and copy.target.buffer.scope is ir.Scope.GLOBAL
        return leaves and self.order.users[buffer] == [loop, copy] and buffer not in ir.effects(loop).reads

    def streamed(self, own: _Store, group: list[_Store]) -> ir.Block:
        loop, mask, store, atomic, target, writer = own.loop, own.mask, own.store, own.atomic, own.target, own.writer
        assert loop.layout
        is_whole: ir.Expr
        entries: ir.Block
        loops, entries, is_whole = self.order.loops(writer), (), ir.TRUE
        try:
            staging = self.checked_staging(loop, target)
        except Unsuited:
            if store.target.buffer.scope is not ir.Scope.GLOBAL or (loops and not atomic) or len(group) > 1:
                raise
            entries, is_whole, target = whole_tile(store.target, mask, loop, self.context)
            staging = self.checked_staging(loop, target)
        assert target is not None
        writers = [each.writer for each in group]
        check_lateness(writer, atomic, writers, self.order, self.context)
        tile = fragment(f"{target.buffer.root.name}_values", target.buffer.dtype, loop.layout)
        b = ir.Builder(writer.loc)
        b.emit(storing_to(loop, replace(store, value=ir.cast(store.value, tile.dtype)), tile))
        tiles = [each.target for each in group if each.target]
        if loops and not atomic and own is group[0] and not moves_on(tiles, loops, self.context):
            b.call("tma_store_wait", params=(0, 0))
            b.emit(ir.Barrier())
        others = (self.order.effects(other) for other in self.order.around if other not in writers)
        written = {root for effects in others for root in effects.writes}
        if not self.context.assume_apart(written, [target.buffer.root]):
            b.call("fence_proxy_async_global")  # or the engine may overtake the threads' earlier stores
        copy = ir.Copy(tile.region, target, "bulk", staging=staging, adds=atomic is not None, loc=writer.loc)
        by_threads = storing_from(tile, loop, mask, atomic or store)
        b.emit(*entries, copy if is_whole is ir.TRUE else ir.If(is_whole, (copy,), (by_threads,), loc=writer.loc))
        return b.finish()

    def checked_staging(self, loop: ir.Parallel, target: ir.Region | None) -> ir.Buffer:
        if target is None:
            raise Unsuited("not-a-copy", "it is not a plain copy of a rectangle")
        staging = self.staging(loop, target)
        piece = staged_piece(target, staging, (ir.ZERO, ir.ZERO), (ir.ZERO, ir.ZERO))
        for axis, side in zip(target.axes, piece[0].shape, strict=True):
            start = simplify(target.corner.args[axis]).range
            if start.low < 0 and start.multiple % side and target.buffer.shape[axis] is not ir.UNBOUNDED:
                raise Unsuited("out-of-range", f"the tile may start before the beginning of {target.buffer.root.name}")
        describe(*piece, self.context, store=True)
        return staging

    def staging(self, loop: ir.Parallel, target: ir.Region) -> ir.Buffer:
        warps = loop.layout and shapes.warps_of(loop.layout)
        if not loop.layout or not warps:
            raise Unsuited("transposed", "the product is transposed")
        dtype, columns = target.buffer.dtype, loop.shape[1] // warps[1]
        tiling = widest_swizzle(ir.allocate("rows", dtype, (shapes.ROWS, columns), ir.Scope.SHARED))
        if tiling is None or loop.layout.copy_count > 1 or dtype.bits > 32:
            raise Unsuited("narrow-part", "a warp's part of the tile is too narrow")
        pieces = loop.shape[0] // (shapes.ROWS * warps[0]) * (columns // tiling.panel_width)
        shape = (self.warps, min(self.slots, pieces), shapes.ROWS, tiling.panel_width)
        fresh = replace(ir.allocate("staging", dtype, shape, ir.Scope.SHARED, loop.loc), tiling=tiling, managed=True)
        # Each warp waits for its own earlier stores first, so results of any type can pass through its bytes.
        alike = (other for other in self.stagings.values() if other.extents[:-1] == shape[:-1])
        origin = next((other for other in alike if other.nbytes == fresh.nbytes), None)
        return self.stagings.setdefault((dtype, shape), replace(fresh, origin=origin))


def finish_stores(body: ir.Block) -> ir.Block:
    """Shared memory must outlive the copy engine's reading of it."""
    streamed = [stmt for stmt in ir.walk(body) if is_streamed(stmt)]
    return (*body, ir.Call("tma_store_wait", params=(0, 1), loc=streamed[-1].loc)) if streamed else body
