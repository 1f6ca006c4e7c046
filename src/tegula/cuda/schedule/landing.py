"""The copy engine's stores land late and in any order. These are the proofs that a kernel cannot tell."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.schedule.order import Order
from tegula.ir.simplify import simplify
from tegula.passes.context import Context
from tegula.passes.facts import exact_form


def check_lateness(
    writer: ir.Stmt, atomic: ir.Atomic | None, beside: Collection[ir.Stmt], order: Order, context: Context
) -> None:
    """Raises `Unsuited`. The stores `beside` it are known to reach other elements."""
    if signal := next((s for s in order.signals if s is not writer and order.may_precede(writer, s)), None):
        raise Unsuited("other-blocks", f"it must have landed by line {signal.loc.line}, whose atomic has release order")
    if atomic and atomic.order != "relaxed":  # the engine's additions have no memory order
        earlier = (order.effects(s).writes for s in order.around if s is not writer and order.may_precede(s, writer))
        publishes = any(buffer.scope is ir.Scope.GLOBAL for buffers in earlier for buffer in buffers)
        if publishes or order.waits or atomic.reach == "sys":
            raise Unsuited("other-blocks", "their memory order may publish other writes, unless it is relaxed")
    later = ir.Effects()
    for other in order.around:
        if other is not writer and order.may_precede(writer, other):
            later |= ir.Effects(order.effects(other).reads) if other in beside else order.effects(other)
    for tensor in order.effects(writer).writes:
        if not context.assume_apart([tensor], later.touches):
            raise Unsuited("may-overlap", f"the kernel may use {tensor.name} again afterwards")


def distance(first: ir.Region, second: ir.Region, context: Context) -> ir.Expr | None:
    """In elements, between the corners of two tiles of one form in one tensor. None unless the launch knows it."""
    a, b = first.buffer, second.buffer
    if (a.root, a.dtype, a.strides, first.axes, first.shape) != (b.root, b.dtype, b.strides, second.axes, second.shape):
        return None
    total: ir.Expr = ir.Const(0, ir.INT64)
    places = (a.offset, *first.corner.args), (b.offset, *second.corner.args), (ir.ONE, *a.strides)
    for own, other, stride in zip(*places, strict=True):
        start, end = exact_form(own), exact_form(other)
        steps = {term: end.terms.get(term, 0) - start.terms.get(term, 0) for term in start.terms | end.terms}
        moved = [ir.cast(term, ir.INT64) * step for term, step in steps.items() if step]
        total += ir.sum_of([ir.Const(end.constant - start.constant, ir.INT64), *moved]) * ir.cast(stride, ir.INT64)
    total = simplify(ir.apply("abs", total))
    return total if context.known_at_launch(total) else None


def _span(tile: ir.Region) -> ir.Expr:
    """From its first element to its last."""
    strides = (ir.apply("abs", ir.cast(tile.buffer.strides[axis], ir.INT64)) for axis in tile.axes)
    return ir.sum_of(stride * (side - 1) for stride, side in zip(strides, tile.shape, strict=True))


def are_apart(first: ir.Region, second: ir.Region, context: Context) -> bool:
    """Whether two matrices lie one after the other, or side by side in the same rows."""
    if (gap := distance(first, second, context)) is None:
        return False
    down, across = (ir.cast(first.buffer.strides[axis], ir.INT64) for axis in first.axes)
    in_same_rows = ir.equal(across, 1) & (gap >= first.shape[1]) & (gap + first.shape[1] <= down)
    return context.assume((gap > _span(first)) | in_same_rows)


def moves_on(tiles: Sequence[ir.Region], loops: list[ir.Stmt], context: Context) -> bool:
    """Whether each trip stores past all that the trips before it stored. The tiles keep their distances."""
    (loop, *others), target = loops, tiles[0]
    if others or not isinstance(loop, ir.For) or not isinstance(loop.step, ir.Const):
        return False
    changing = {var for stmt in ir.walk((loop,)) for var in ir.bound_by(stmt)}
    step: ir.Expr = ir.Const(0, ir.INT64)
    for index, stride in zip(target.corner.args, target.buffer.strides, strict=True):
        terms = exact_form(index).terms
        if any(term is not loop.var and (term.reads_memory or term.vars & changing) for term in terms):
            return False
        step += ir.cast(stride, ir.INT64) * (terms.get(loop.var, 0) * loop.step.value)
    gaps = [distance(one, other, context) for one in tiles for other in tiles]
    reaches = [ir.apply("abs", step) > _span(target) + gap for gap in dict.fromkeys(gaps) if gap is not None]
    return None not in gaps and context.assume(ir.all_of(reaches))
