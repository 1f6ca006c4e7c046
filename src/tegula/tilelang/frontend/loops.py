"""Building serial and parallel loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import combinations, starmap
from math import prod
from typing import Any

from tegula import ir
from tegula.hardware.operations import Among
from tegula.ir.simplify import linear_form, simplify
from tegula.passes.races import serialized, without_races
from tegula.tilelang.frontend.control import Loop
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import expr_of, index_of, wrap

Arranger = Callable[[ir.Parallel], tuple[ir.Parallel, range]]
"""Lays a loop out as the user asks, and says which threads that leaves work for."""

UNNAMED = "index"
"""The name of a loop's variable until the user's statement binds it."""
_CHUNK = 1024
"""How many trips of a parallel loop of unknown length to run at once."""


@contextmanager
def counted(start: Any, stop: Any, step: Any, **hints: Any) -> Iterator[Any]:
    """A serial loop with the bounds of Python's `range`."""
    trace = current()
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = (start, stop, 1 if step is None else step)
    if any(expr_of(bound).dtype is ir.UINT64 for bound in bounds):
        given = [bound if bound.dtype is ir.UINT64 else index_of(bound) for bound in map(expr_of, bounds)]
        if (signed := ir.signed_bounds(*given)) is None:
            first, last, stride = (trace.snapshot("bound", bound) for bound in given)
            with counted(wrap(ir.unsigned_trip_count(first, last, stride)), None, None, **hints) as trip:
                yield wrap(ir.cast(first, ir.UINT64) + ir.cast(trip.expr, ir.UINT64) * ir.cast(stride, ir.UINT64))
            return
        bounds = signed
    first, last, stride = (trace.snapshot("bound", simplify(index_of(bound))) for bound in bounds)
    if stride is ir.ZERO:
        raise KernelError("the step of a loop cannot be zero")
    trips = simplify(ir.trip_count(first, last, stride))
    is_unrolled = hints.get("unroll") and isinstance(trips, ir.Const)
    with trace.unrolling.repeated(max(trips.range.low, 0)) if is_unrolled else nullcontext():
        if stride is ir.ONE:
            with trace.for_(UNNAMED, last, start=first, **hints) as var, trace.nest("loop", (var,)):
                yield wrap(var)
        else:
            with trace.for_("trip", trips, **hints) as var, trace.nest("loop", (var,)):
                yield wrap(first + ir.cast(var, (first + last + stride).dtype) * stride)


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> Loop:
    """A loop whose trips run in order, with the bounds of Python's `range`."""
    return Loop(counted(start, stop, step))


@contextmanager
def nested(extents: Sequence[ir.Expr], **innermost: Any) -> Iterator[tuple[ir.Var, ...]]:
    """Serial loops over every point of a shape."""
    trace = current()
    with ExitStack() as stack:
        hints = [innermost if axis == len(extents) - 1 else {} for axis in range(len(extents))]
        coords = tuple(stack.enter_context(trace.for_(UNNAMED, n, **h)) for n, h in zip(extents, hints, strict=True))
        stack.enter_context(trace.nest("loop", coords))
        yield coords


@contextmanager
def parallel(
    extents: Sequence[ir.Expr], arrange: Arranger | None = None, asynchronous: bool = False
) -> Iterator[tuple[ir.Var, ...]]:
    """A parallel loop, of any extents and at any depth among other parallel loops."""
    trace = current()
    loc, outermost = trace.loc, not trace.parallel_nests
    sizes = [trace.snapshot("extent", simplify(extent)) for extent in extents]
    coords = tuple(ir.index_var(UNNAMED, size) for size in sizes)
    with trace.block() as statements, trace.nest("parallel", coords) as nest:
        yield coords
    body = _without_continue(tuple(statements))
    if all(isinstance(size, ir.Const) for size in sizes):
        shape = tuple(size.range.low for size in sizes)
        loop = ir.Parallel(coords, shape, body, asynchronous=asynchronous, loc=loc)
        if min(shape, default=1) > 0:
            stmts = [loop] if not outermost else _arranged(loop, arrange) if arrange else _outermost(loop)
            trace.emit(*nest.before, *stmts, *nest.after)
    elif arrange:
        raise KernelError("a loop with a loop_layout needs constant extents", loc=loc)
    elif nest.after:
        raise KernelError("a reducer can only be updated in a T.Parallel loop of constant extents", loc=loc)
    else:
        _emit_in_chunks(ir.Parallel(coords, (), body, loc=loc), sizes, outermost)


def _arranged(loop: ir.Parallel, arrange: Arranger) -> list[ir.Stmt]:
    """A layout is for a whole nest of loops, and one that does not start at thread zero counts from the block's."""
    loop, threads = arrange(_flattened(loop))
    if threads.start == 0:
        return _outermost(loop)
    thread = current().open_kernel("loop_layout").thread
    return [ir.If((thread >= threads.start) & (thread < threads.stop), tuple(_outermost(loop)), loc=loop.loc)]


def _continues(block: ir.Block) -> bool:
    branches = (stmt for stmt in block if isinstance(stmt, ir.If))
    return any(isinstance(stmt, ir.Continue) for stmt in block) or any(
        _continues(branch.then + branch.otherwise) for branch in branches
    )


def _without_continue(block: ir.Block) -> ir.Block:
    """The body of a parallel loop, with what follows each `continue` moved into the arms that do not take it."""
    for place, stmt in enumerate(block):
        if isinstance(stmt, ir.Continue):
            return block[:place]
        if isinstance(stmt, ir.If) and _continues((stmt,)):
            then, otherwise = (_without_continue(arm + block[place + 1 :]) for arm in (stmt.then, stmt.otherwise))
            return (*block[:place], replace(stmt, then=then, otherwise=otherwise))
    return block


def _tile_bound(var: ir.Var, body: ir.Block) -> int | None:
    """The length of the shortest on-chip axis that a variable indexes on every trip."""
    operands = (expr for stmt in body for expr in ir.expressions(stmt))
    certain = ir.nodes(*operands, skip=lambda node: isinstance(node, ir.Apply) and node.op == "select")
    places = (node for node in certain if isinstance(node, ir.Access) and node.buffer.scope is not ir.Scope.GLOBAL)
    return min((a.buffer.extents[axis] for a in places for axis, i in enumerate(a.args) if i is var), default=None)


def _emit_in_chunks(loop: ir.Parallel, sizes: list[ir.Expr], outermost: bool) -> None:
    """Cover extents known only at run time with loops of constant ones, and skip the trips past the end."""
    trace = current()
    room = max(_CHUNK // prod(size.range.low for size in sizes if isinstance(size, ir.Const) and size.range.low > 0), 1)
    shape: list[int] = []
    coords: list[ir.Var] = []
    points: dict[ir.Var, ir.Expr] = {}
    with ExitStack() as stack:
        for var, size in reversed(list(zip(loop.vars, sizes, strict=True))):
            most = max(size.range.high, 1)
            width = most if isinstance(size, ir.Const) else min(most, _tile_bound(var, loop.body) or room)
            room = room if isinstance(size, ir.Const) else max(room // width, 1)
            shape.insert(0, width)
            coords.insert(0, ir.index_var(var.name, width))
            points[var] = ir.cast(coords[0], var.dtype)
            if width < most and _tile_bound(var, loop.body) != width:
                points[var] += stack.enter_context(trace.for_("chunk", ir.ceildiv(size, width))) * width
        inside = simplify(ir.all_of(points[var] < size for var, size in zip(loop.vars, sizes, strict=True)))
        body = (ir.If(inside, ir.substitute_in(loop.body, points), loc=loop.loc),)
        chunk = replace(loop, vars=tuple(coords), shape=tuple(shape), body=body)
        trace.emit(*_outermost(chunk) if outermost else [chunk])


def _lift(body: ir.Block) -> tuple[ir.Parallel, ir.Block] | None:
    """A parallel loop that is all that a body does, and the body with that loop's own in its place."""
    if not body or not all(isinstance(stmt, ir.Let) for stmt in body[:-1]):
        return None
    *lets, last = body
    if ir.effects(*lets).conflicts(ir.effects(last)):
        return None
    if isinstance(last, ir.Parallel):
        return last, (*lets, *last.body)
    if not isinstance(last, ir.If) or last.otherwise or ir.own_effects(last).conflicts(ir.effects(*last.then)):
        return None
    found = _lift(last.then)
    return found and (found[0], (*lets, replace(last, then=found[1])))


def _flattened(loop: ir.Parallel) -> ir.Parallel:
    """Merge the parallel loops nested in one with it where that is possible, and run the others in order."""
    while found := _lift(loop.body):
        inner, body = found
        loop = replace(loop, vars=loop.vars + inner.vars, shape=loop.shape + inner.shape, body=body, layout=None)
    return replace(loop, body=ir.transform(loop.body, serialized))


def _is_barrier(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Barrier) or (isinstance(stmt, ir.Call) and stmt.operation.together is Among.GRID)


def _outermost(loop: ir.Parallel) -> list[ir.Stmt]:
    """A parallel loop as the IR wants it: flat, and cut in two wherever its body has a barrier."""
    loop = _flattened(loop)
    barrier = next(filter(_is_barrier, ir.walk(loop.body)), None)
    if barrier is None:
        return [without_races(loop)]
    if barrier in loop.body:
        place = loop.body.index(barrier)
        before, after = loop.body[:place], loop.body[place + 1 :]
        carried = {var for stmt in before for var in ir.bound_by(stmt)} & ir.free_vars(after)
        scratch = ir.effects(*before).writes & ir.effects(*after).reads
        if not carried and all(buffer.scope is not ir.Scope.LOCAL for buffer in scratch):
            return [*_outermost(replace(loop, body=before)), barrier, *_outermost(replace(loop, body=after))]
    raise KernelError(
        "this barrier cannot be inside T.Parallel", "end the loop before it, and start another", barrier.loc
    )


def vectorized_if_independent(loop: ir.Stmt) -> ir.Stmt:
    """Mark a loop's trips as independent where they are: each touches elements of its own in what the loop writes."""
    if not isinstance(loop, ir.For):
        return loop
    written = ir.effects(loop).writes
    places: dict[ir.Buffer, set[ir.Access]] = {}
    for stmt in ir.walk(loop.body):
        for access in ir.accesses(stmt):
            if access.buffer.root in written:
                places.setdefault(access.buffer.root, set()).add(access.buffer.at(*access.args))

    def moves_with_the_loop(index: ir.Expr) -> bool:
        terms = linear_form(simplify(index)).terms
        moving = [term for term in terms if loop.var in term.vars]
        return len(moving) == 1 and (moving[0] is loop.var or moving[0] is ir.cast(loop.var, ir.INT64))

    def never_meet(one: ir.Access, other: ir.Access) -> bool:
        """In any two trips, as the two halves of a row do not."""
        twins = {var: ir.Var(var.name, var.dtype, var.range) for stmt in ir.walk((loop,)) for var in ir.bound_by(stmt)}
        pairs = zip(one.args, other.args, strict=True) if one.buffer is other.buffer else ()
        gaps = (simplify(a - ir.substitute(b, twins)) for a, b in pairs if not _reads_any(a, b, buffers=written))
        return any(gap.range.low > 0 or gap.range.high < 0 for gap in gaps)

    own = all(
        all(any(map(moves_with_the_loop, place.args)) for place in seen)
        and all(starmap(never_meet, combinations(seen, 2)))
        for seen in places.values()
    )
    return replace(loop, vectorize=True) if own else replace(loop, unroll=True if _is_short(loop) else None)


def _reads_any(*indices: ir.Expr, buffers: frozenset[ir.Buffer]) -> bool:
    return any(isinstance(node, ir.Load) and node.buffer.root in buffers for node in ir.nodes(*indices))


def _is_short(loop: ir.For) -> bool:
    return loop.stop.range.high - loop.start.range.low <= 64
