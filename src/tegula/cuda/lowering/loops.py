"""Parallel loops, and the vectorized loops of thread-level code, as loops over registers."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations
from math import prod

from tegula import ir
from tegula.cuda.frame import Frame
from tegula.cuda.lowering.atomics import with_shared_fences
from tegula.cuda.lowering.nest import Nest
from tegula.cuda.lowering.pairs import unpacks
from tegula.cuda.lowering.shortcuts import ways_through
from tegula.cuda.lowering.steps import Cutter, is_pair_conversion
from tegula.cuda.lowering.stores import on_first_copy, without_shared_bytes
from tegula.cuda.lowering.wide import emit_steps
from tegula.errors import InternalError
from tegula.ir.simplify import simplify
from tegula.layout import Digit, FragmentLayout
from tegula.passes.facts import Facts
from tegula.passes.rebind import substitute_everywhere

_CHUNK_TRIPS = 64
_CHUNK_ACCESSES = 8
"""A thread loads for so many trips, or so many runs of them, before it uses any."""
_MOST_UNROLLED_CHUNKS = 4
_FEW_REGISTERS = 32


def lower_parallel(frame: Frame, loop: ir.Parallel, facts: Facts) -> None:
    """Each thread does the trips that the layout gives it."""
    before, loop, after = with_shared_fences(loop, frame.context)
    frame.b.emit(*before)
    if (layout := loop.layout) is None or layout.thread_count != frame.group.count:
        raise InternalError(f"{loop.loc}: a parallel loop has no layout over its {frame.group.count} threads")
    if _copy_words(frame, loop):
        return
    padded = tuple(ir.index_var(var.name, extent) for var, extent in zip(loop.vars, layout.padded_shape, strict=True))
    body = substitute_everywhere(loop.body, dict(zip(loop.vars, padded, strict=True)))
    origin = dict(zip(padded, replace(layout, registers=()).element(frame.thread, ir.ZERO), strict=True))
    nest = Nest(frame, padded, layout, origin, _in_runs(layout.registers))
    first_copy = ir.equal(layout.copy_number(frame.thread), 0)
    keeps_values = loop.personal or any(buffer.scope is ir.Scope.FRAGMENT for buffer in ir.effects(loop).writes)
    condition = ir.TRUE if keeps_values else first_copy
    while loop.personal and len(body) == 1 and isinstance(own := body[0], ir.If) and _holds_for_all_trips(own, padded):
        condition, body = condition & own.condition, own.then
    with frame.b.when(condition):
        for way in ways_through(nest, body):
            _lower(nest, way, facts, first_copy if keeps_values else ir.TRUE, loop.asynchronous)
    frame.b.emit(*after)


def _in_runs(digits: tuple[Digit, ...]) -> tuple[Digit, ...]:
    """The same trips, with one digit for all of a thread's neighbours along an axis."""
    for first, later in combinations(digits, 2):
        if first.stride == 1 and (later.axis, later.stride) == (first.axis, first.extent):
            joined = first._replace(extent=first.extent * later.extent)
            return _in_runs(tuple(joined if digit == first else digit for digit in digits if digit != later))
    return digits


def _holds_for_all_trips(branch: ir.If, coords: tuple[ir.Var, ...]) -> bool:
    return not branch.otherwise and not branch.condition.reads_memory and branch.condition.vars.isdisjoint(coords)


def _copy_words(frame: Frame, loop: ir.Parallel) -> bool:
    """Copy a fragment of narrow elements whole. Around a loop, the C compiler would give each element a register."""
    match loop.body:
        case (ir.Store(ir.Address(target, indices), ir.Load(source, others)),) if indices == others == loop.vars:
            if target.layout != loop.layout or source.layout != loop.layout or target.dtype.bits not in (8, 16):
                return False
            to, registers = frame.registers(target), frame.registers(source)
            if to.nbytes % 4:
                return False
            frame.b.call("pin", registers.at(0), params=(to.nbytes // 4,))
            with frame.b.unrolled("word", to.nbytes // 4) as word:
                place = word * (32 // to.dtype.bits)
                # ptxas 13.0 would merge the two sides of a plain move, and then serialize a product that reads one.
                both = frame.b.allocate("both", ir.UINT32, (1,)).at(0)
                frame.b.call("move", both, registers.at(place), params=(4,))
                same = (both.load, ir.Const(0, ir.UINT32), ir.Const(0x3210, ir.UINT32))
                frame.b.store(both, frame.b.call_for(ir.UINT32, "byte_permute", *same))
                frame.b.call("move", to.at(place), both, params=(4,))
            return True
    return False


def lower_vectorized(frame: Frame, loop: ir.For, facts: Facts) -> bool:
    """Lower a loop of independent trips with wide accesses. False if its form does not allow that."""
    trips = ir.cast(loop.stop - loop.start, ir.INT32)
    count = simplify(trips).range
    inner = list(ir.walk(loop.body))
    if count.low != count.high or count.low < 2 or loop.step is not ir.Const(1, loop.step.dtype) or ir.jumps(loop.body):
        return False
    if any(isinstance(stmt, ir.TileOp | ir.Threads | ir.Return) for stmt in inner):
        return False
    accesses = [access for stmt in inner for access in ir.accesses(stmt)]
    written = ir.effects(loop).writes
    if any(loop.var not in access.vars and access.buffer.root in written for access in accesses):
        return False
    lane = ir.index_var(loop.var.name, count.low)
    body = substitute_everywhere(loop.body, {loop.var: loop.start + ir.cast(lane, loop.var.dtype)})
    if _binds_a_buffer(body, (lane,)):
        return False
    layout = FragmentLayout((count.low,), (), (Digit(count.low, 0, 1),))
    chunks, digits = Nest(frame, (lane,), layout, {lane: ir.ZERO}, layout.registers).in_chunks(_CHUNK_TRIPS)
    with chunks.points() as point:
        cutter = Cutter(replace(chunks, origin=point, digits=digits), facts, written, False, ir.TRUE, {})
        cutter.cut(body, ir.TRUE)
        emit_steps(cutter.steps)
    return True


def _lower(nest: Nest, body: ir.Block, facts: Facts, first_copy: ir.Expr, asynchronous: bool) -> None:
    inside = {var: var < n for var, n in zip(nest.vars, nest.layout.shape, strict=True) if var.range.high >= n}
    guard, effects = ir.all_of(inside.values()), ir.effects(*body)
    body = _with_reciprocals(body, nest)
    cut = bool(nest.digits or asynchronous) and _gains_from_cutting(body, nest)
    if any(buffer.scope is ir.Scope.FRAGMENT for buffer in effects.touches):
        chunks, digits = nest.in_chunks(_CHUNK_TRIPS if cut else nest.layout.register_count)
        unroll = True
    else:
        has_loops = any(isinstance(stmt, ir.For | ir.While) for stmt in ir.walk(body))
        run = prod(digit.extent for digit in nest.digits if digit.stride == 1)
        one_by_one = has_loops or (nest.frame.register_cap <= _FEW_REGISTERS and not asynchronous)
        most = min(_CHUNK_TRIPS, run if one_by_one else run * _CHUNK_ACCESSES)
        chunks, digits = nest.in_chunks(most)
        if not one_by_one and 4 * prod(digit.extent for digit in digits) <= most:
            # A count such as 11 or 26 has only tiny divisors below the limit, which would leave few loads in flight.
            chunks, digits = nest.in_chunks(3 * most)
        unroll = not one_by_one and prod(digit.extent for digit in chunks.digits) <= _MOST_UNROLLED_CHUNKS
    with chunks.points(unroll) as point:
        chunk = replace(nest, origin=point, digits=digits)
        if cut:
            cutter = Cutter(chunk, facts, effects.writes, asynchronous, first_copy, inside)
            cutter.cut(body, guard)
            emit_steps(cutter.steps)
        else:
            chunk.emit(on_first_copy(without_shared_bytes(body), first_copy), guard)


def _gains_from_cutting(body: ir.Block, nest: Nest) -> bool:
    """A trip that uses scratch space, or a buffer of its own, must be done in one piece."""
    effects = ir.effects(*body)
    if any(buffer.scope is ir.Scope.LOCAL for buffer in effects.writes) or _binds_a_buffer(body, nest.vars):
        return False
    return any(buffer.scope in (ir.Scope.GLOBAL, ir.Scope.SHARED) for buffer in effects.touches) or any(
        isinstance(stmt, ir.Store | ir.Let) and (is_pair_conversion(stmt.value) or unpacks(stmt.value))
        for stmt in ir.walk(body)
    )


def _binds_a_buffer(body: ir.Block, coords: tuple[ir.Var, ...]) -> bool:
    """Whether some buffer's address differs from trip to trip, as with a pointer that is loaded."""
    bound = {*coords, *(var for stmt in ir.walk(body) for var in ir.bound_by(stmt))}
    return any(not bound.isdisjoint(buffer.vars) for buffer in ir.buffers(body))


def _with_reciprocals(body: ir.Block, nest: Nest) -> ir.Block:
    """Multiply by a reciprocal, which the C compiler then takes once, where several trips divide by one value.

    The reciprocal of one plus a power needs none of a division's care for tiny divisors.
    """
    varying = {nest.var_of(digit) for digit in nest.digits}
    bound = {var for stmt in ir.walk(body) for var in ir.bound_by(stmt)}

    def rule(node: ir.Expr) -> ir.Expr:
        match node:
            case ir.Apply("fast_div", (ir.Const(1.0), ir.Apply("add", terms) as divisor)) if _one_plus_power(terms):
                return ir.apply("fast_rcp", divisor)
            case ir.Apply("fast_div", (a, b)) if not varying <= b.vars and bound.isdisjoint(b.vars):
                return a * ir.apply("fast_div", 1.0, b)
        return node

    def change(expr: ir.Expr) -> ir.Expr:
        return ir.rewrite(expr, rule) if expr.dtype.is_float and any(rule(n) is not n for n in ir.nodes(expr)) else expr

    return ir.map_exprs(body, change)


def _one_plus_power(terms: tuple[ir.Expr, ...]) -> bool:
    powers = [term for term in terms if isinstance(term, ir.Apply) and term.op in ("fast_exp", "fast_exp2")]
    return bool(powers) and ir.Const(1.0, powers[0].dtype) in terms
