"""Program order, and which memory accesses may be moved past which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property

from tegula import ir
from tegula.hardware.operations import Among
from tegula.ir.simplify import simplify
from tegula.passes.context import Context
from tegula.passes.tiles import sweeps_once


def is_loop(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For | ir.While)


def holds(block: ir.Block, kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(stmt, kinds) for stmt in ir.walk(block))


def is_pipelined(stmt: ir.Stmt) -> bool:
    """Whether it is a loop that asks for a pipeline, and has no such loop inside."""
    if not isinstance(stmt, ir.For) or not stmt.stages:
        return False
    return not any(isinstance(inner, ir.For) and inner.stages for inner in ir.walk(stmt.body))


def filled_buffer(stmt: ir.Stmt) -> ir.Buffer | None:
    """The shared buffer, if the statement only sets each element of one from global memory."""
    match stmt:
        case ir.Copy(_, target, "sync") if target.is_whole:
            buffer = target.buffer
        case ir.Parallel(body=(*lets, ir.Store(element))) if sweeps_once(element, stmt):
            if not all(isinstance(let, ir.Let) for let in lets):
                return None
            buffer = element.buffer
        case _:
            return None
    from_global = any(source.scope is ir.Scope.GLOBAL for source in ir.effects(stmt).reads)
    return buffer if from_global and buffer.scope is ir.Scope.SHARED and buffer.nbytes % 16 == 0 else None


def most_trips(loop: ir.For) -> int:
    return max(simplify(ir.trip_count(loop.start, loop.stop, loop.step)).range.high, 1)


def jumps_out(block: ir.Block) -> bool:
    """Whether control can leave a block other than at its end."""
    return ir.jumps(block) or holds(block, ir.Return)


def _awaits_others(stmt: ir.Stmt, used: set[ir.Var]) -> bool:
    """Whether reads after a statement must see what other blocks or kernels wrote before they signalled to it."""

    def polls(inner: ir.Stmt) -> bool:
        if isinstance(inner, ir.Atomic):
            return inner.result in used and inner.target.buffer.scope is ir.Scope.GLOBAL
        return any(isinstance(access, ir.Load) and "volatile" in access.hints for access in ir.accesses(inner))

    match stmt:
        case ir.Atomic(order="acquire" | "acq_rel" | "seq_cst"):
            return polls(stmt)
        case ir.While():
            return any(map(polls, ir.walk((stmt,))))
    return isinstance(stmt, ir.Call) and stmt.operation.waits and stmt.operation.concerns >= Among.CLUSTER


def _signals_others(stmt: ir.Stmt) -> bool:
    """Whether a statement tells other blocks or kernels that the writes before it have landed."""
    return isinstance(stmt, ir.Atomic) and stmt.order in ("release", "acq_rel", "seq_cst")


class Order:
    """Where each statement of a body stands. A tile op counts as one statement, whatever is inside it."""

    def __init__(self, body: ir.Block) -> None:
        self.around: dict[ir.Stmt, tuple[ir.Stmt, ...]] = {}
        """The control flow around each statement, outermost first; in program order."""
        self.block: dict[ir.Stmt, ir.Block] = {}
        self.users: dict[ir.Buffer, list[ir.Stmt]] = defaultdict(list)
        self._effects: dict[ir.Stmt, ir.Effects] = {}
        self._visit(body, ())
        self._place = {stmt: place for place, stmt in enumerate(self.around)}

    def _those_that(self, test: Callable[[ir.Stmt], bool]) -> list[ir.Stmt]:
        return [s for s in self.around if any(map(test, ir.walk((s,)) if isinstance(s, ir.TileOp) else (s,)))]

    @cached_property
    def waits(self) -> list[ir.Stmt]:
        stmts = ir.walk([stmt for stmt, around in self.around.items() if not around])
        used = {var for stmt in stmts for expr in ir.expressions(stmt) for var in expr.vars}
        return self._those_that(lambda stmt: _awaits_others(stmt, used))

    @property
    def waits_in_loops(self) -> bool:
        return any(map(self.loops, self.waits))

    @cached_property
    def signals(self) -> list[ir.Stmt]:
        return self._those_that(_signals_others)

    def _visit(self, block: ir.Block, around: tuple[ir.Stmt, ...]) -> None:
        for stmt in block:
            self.around[stmt], self.block[stmt] = around, block
            whole = isinstance(stmt, ir.TileOp)
            self._effects[stmt] = ir.effects(stmt) if whole else ir.own_effects(stmt)
            for buffer in self._effects[stmt].touches:
                self.users[buffer].append(stmt)
            for inner in () if whole else ir.blocks(stmt):
                self._visit(inner, (*around, stmt))

    def effects(self, stmt: ir.Stmt) -> ir.Effects:
        return self._effects[stmt]

    def loops(self, stmt: ir.Stmt) -> list[ir.Stmt]:
        return list(filter(is_loop, self.around[stmt]))

    def may_precede(self, first: ir.Stmt, second: ir.Stmt) -> bool:
        return self._place[first] < self._place[second] or not set(self.loops(first)).isdisjoint(self.loops(second))

    def may_read_early(self, stmt: ir.Stmt, context: Context) -> bool:
        """Whether what a statement reads from global memory is the same at any earlier time."""
        earlier = ir.Effects()
        for other, effects in self._effects.items():
            if effects.writes and self.may_precede(other, stmt):
                earlier |= effects
        return context.assume_apart(self.effects(stmt).reads, earlier.writes)


def without_copies(body: ir.Block, originals: Collection[ir.Buffer]) -> ir.Block:
    """Where a fragment only repeats one of some tiles for the rest of a block, read that tile in its place."""
    order, sources, copies = Order(body), dict[ir.Buffer, ir.Buffer](), set[ir.Stmt]()
    for stmt, block in order.block.items():
        match stmt:
            case ir.Parallel(body=(ir.Store(target, ir.Load() as source),)) if source.args == target.args == stmt.vars:
                old, new = sources.get(source.buffer, source.buffer), target.buffer
                is_alike = old in originals and old.dtype is new.dtype and old.extents == stmt.shape
                if not is_alike or new.scope is not ir.Scope.FRAGMENT or new.extents != stmt.shape:
                    continue
                rest = block[block.index(stmt) + 1 :]
                loops = {stmt, *(later for later in ir.walk(rest) if isinstance(later, ir.Parallel))}
                if ir.effects(*rest).writes.isdisjoint((old, new)) and loops.issuperset(order.users[new]):
                    sources[new] = old
                    copies.add(stmt)
    return ir.replace_buffers(ir.transform(body, lambda stmt: () if stmt in copies else stmt), sources)
