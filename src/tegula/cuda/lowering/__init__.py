"""From laid-out tile ops to what each thread does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tegula import ir
from tegula.cuda.frame import Frame
from tegula.cuda.lowering.atomics import with_relaxed_polls
from tegula.cuda.lowering.bulk import lower_bulk_copy
from tegula.cuda.lowering.calls import check_lent_fragments
from tegula.cuda.lowering.comparisons import against_constants
from tegula.cuda.lowering.early import with_loads_first
from tegula.cuda.lowering.lanes import count_present_lanes
from tegula.cuda.lowering.loops import lower_parallel, lower_vectorized
from tegula.cuda.lowering.places import flatten_buffers
from tegula.cuda.lowering.rolling import roll_oversized, unroll_streams
from tegula.cuda.lowering.shifts import with_plain_shifts
from tegula.cuda.lowering.sync import BarrierIds, init_barriers, synchronize
from tegula.cuda.matmul import lower_matmul, lower_wait
from tegula.errors import InternalError
from tegula.hardware.devices import WARP, Gpu
from tegula.passes.bounds import guard_bounds
from tegula.passes.cleanup import clean
from tegula.passes.context import Context
from tegula.passes.facts import Facts
from tegula.passes.groups import Divergence, Group, side_by_side


def to_threads(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """Replace tile ops, thread scopes and fragments with thread-level statements and local arrays."""
    b, thread = ir.Builder(kernel.loc), kernel.thread
    warp = ir.index_var("warp", -(-kernel.threads // WARP))
    frame = Frame(b, gpu, context, Divergence(kernel), Group(0, kernel.threads), thread, warp)
    frame.tensor_maps += kernel.tensor_maps
    lowering = _Lowering(kernel, warp)
    lowering.block(frame, kernel.body, Facts.of(kernel))
    body = roll_oversized(unroll_streams(flatten_buffers(b.finish(), frame, lowering.thread_numbers)), context)
    lowered = against_constants(clean(guard_bounds(replace(kernel, body=with_relaxed_polls(body, gpu)))), context)
    lowered = with_plain_shifts(lowered, context)
    if warp in ir.free_vars(lowered.body):
        # A shuffle tells the C compiler that all lanes agree, so that it may use the warp's uniform registers.
        uniform = ir.Call("shuffle", (ir.Const(-1, ir.UINT32), thread // WARP, ir.ZERO, ir.Const(WARP)), ("idx",), warp)
        start = ir.Let(warp, thread // WARP) if kernel.threads % WARP else uniform
        lowered = replace(lowered, body=(replace(start, loc=kernel.loc), *lowered.body))
    lowered = count_present_lanes(lowered)  # only now, when scopes and padded loops have become branches
    offsets = {frame.flat(buffer): offset for buffer, offset in kernel.shared_offsets.items()}
    return replace(lowered, shared_offsets=offsets, tensor_maps=tuple(frame.tensor_maps))


class _Lowering:
    def __init__(self, kernel: ir.Kernel, warp: ir.Var) -> None:
        self.kernel, self.warp, self.ids = kernel, warp, BarrierIds(kernel)
        self.thread_numbers = [kernel.thread]
        """The variables that number the threads of the block and of each group."""

    def block(self, frame: Frame, block: ir.Block, facts: Facts) -> None:
        waiting: list[ir.InitBarriers] = []  # neighbours share one barrier
        for run in side_by_side(block):
            stmt = run[0]
            if isinstance(stmt, ir.InitBarriers):
                waiting.append(stmt)
                continue
            if waiting and not _is_private(stmt):
                init_barriers(frame, waiting, self.kernel, self.ids)
                waiting = []
            frame.b.loc = stmt.loc
            if isinstance(stmt, ir.Threads):
                self.scopes(frame, [scope for scope in run if isinstance(scope, ir.Threads)], frame.group.count, facts)
            else:
                self.statement(frame, stmt, facts)
        if waiting:
            init_barriers(frame, waiting, self.kernel, self.ids)

    def statement(self, frame: Frame, stmt: ir.Stmt, facts: Facts) -> None:
        match stmt:
            case ir.Parallel(body=body) if any(isinstance(s, ir.For) and s.vectorize for s in ir.walk(body)):
                with frame.b.block() as loops:
                    lower_parallel(frame, stmt, facts)
                self.block(frame, tuple(loops), facts)
            case ir.Parallel():
                lower_parallel(frame, stmt, facts)
            case ir.Matmul():
                lower_matmul(frame, stmt)
            case ir.MatmulWait():
                lower_wait(frame, stmt)
            case ir.Copy(mode="bulk"):
                pinned = facts.pinned()  # a condition may be what aligns the tile
                lower_bulk_copy(frame, ir.map_operands(stmt, lambda expr: ir.substitute(expr, pinned)))
            case ir.Barrier():
                synchronize(frame, self.kernel, self.ids)
            case ir.TileExtern(name, args, result):
                check_lent_fragments(stmt, frame.group)
                frame.b.emit(ir.Extern(name, args, result, loc=stmt.loc))
            case ir.TileOp():
                raise InternalError(f"{stmt.loc}: a {type(stmt).__name__} was left for lowering")
            case ir.For(vectorize=True) if lower_vectorized(frame, stmt, facts):
                pass
            case ir.For() if len(parts := with_loads_first(stmt, frame.context)) > 1:
                frame.b.emit(*parts)
            case _:
                inner = facts.inside(stmt)
                frame.b.emit(ir.map_blocks(stmt, lambda body: self.collected(frame, body, next(inner))))

    def collected(self, frame: Frame, block: ir.Block, facts: Facts) -> ir.Block:
        with frame.b.block() as body:
            self.block(frame, block, facts)
        return tuple(body)

    def scopes(self, frame: Frame, scopes: Sequence[ir.Threads], left: int, facts: Facts) -> None:
        """One chain of branches, so that the C compiler sees that no thread runs two of them."""
        b, (scope, *others) = frame.b, scopes
        group, thread = frame.group.inside(scope), self.kernel.thread
        with b.block() as then:
            own = ir.index_var("thread_in_group", group.count)
            self.thread_numbers.append(own)
            b.emit(ir.Let(own, thread - group.first, loc=scope.loc))
            warp = ir.index_var("warp_in_group", -(-group.count // WARP))
            b.emit(ir.Let(warp, own // WARP if group.first % WARP else self.warp - group.first // WARP, loc=scope.loc))
            body = ir.map_exprs(scope.body, lambda expr: _numbered(expr, thread, own + group.first))
            trades = (s for s in body if isinstance(s, ir.Call) and s.operation.needs == "register_trading")
            cap = min((int(trade.params[0]) for trade in trades), default=frame.register_cap)
            self.block(replace(frame, group=group, thread=own, warp=warp, register_cap=cap), body, facts)
        if group.count == left:
            b.emit(ir.If(ir.TRUE, tuple(then), loc=scope.loc))
            return
        with b.block() as otherwise:
            if others:
                self.scopes(frame, others, left - group.count, facts)
        number, unit = (self.warp, WARP) if group.is_whole_warps else (thread, 1)
        above = [number >= group.first // unit] if group.first > frame.group.first else []
        below = [number < group.stop // unit] if group.stop < frame.group.stop else []
        b.emit(ir.If(ir.all_of(above + below), tuple(then), tuple(otherwise), loc=scope.loc))


def _is_private(stmt: ir.Stmt) -> bool:
    """Whether it is scalar work that no other thread can see or affect."""
    return isinstance(stmt, ir.Let | ir.Store) and all(b.scope is ir.Scope.LOCAL for b in ir.effects(stmt).touches)


def _numbered(expr: ir.Expr, thread: ir.Var, within_group: ir.Expr) -> ir.Expr:
    """Index fragments by the number within the group, which is what their layouts speak of."""
    if thread not in expr.vars:
        return expr
    accesses = (node for node in ir.nodes(expr) if isinstance(node, ir.Access))
    held = [access for access in accesses if access.buffer.scope is ir.Scope.FRAGMENT]
    return ir.substitute(expr, {access: ir.substitute(access, {thread: within_group}) for access in held})
