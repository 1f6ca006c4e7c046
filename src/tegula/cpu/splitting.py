"""Splitting a vector loop into the run of trips where its masks hold, and the rest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from tegula import ir
from tegula.ir.simplify import linear_form, proves, simplify

SAFE = 1 << 60
"""Sums of a few 64-bit values of up to this size do not overflow."""


@dataclass(frozen=True)
class _Line:
    """The value `start + slope * counter`, in 64 bits, provided that `exact` holds: that nothing wraps on the way."""

    start: ir.Expr
    slope: int
    exact: tuple[ir.Expr, ...] = ()


class _Counter:
    """Reads the integers in the body of a loop from zero as lines in its counter."""

    def __init__(self, loop: ir.For) -> None:
        self.var, self.trips = loop.var, loop.stop.range.high
        self._varying = {var for stmt in ir.walk([loop]) for var in ir.bound_by(stmt)}

    def is_fixed(self, expr: ir.Expr) -> bool:
        return not expr.reads_memory and expr.vars.isdisjoint(self._varying)

    def line(self, expr: ir.Expr) -> _Line | None:
        if not expr.dtype.is_integer or expr.dtype is ir.UINT64:
            return None
        if self.is_fixed(expr):
            return _Line(ir.cast(expr, ir.INT64), 0)
        slope, exact, form = 0, list[ir.Expr](), linear_form(expr)
        for term, factor in form.terms.items():
            if term is self.var:
                slope += factor
            elif isinstance(term, ir.Apply) and term.op == "cast" and (inner := self.line(term.args[0])):
                slope += factor * inner.slope
                exact += inner.exact
                if not term.args[0].range.within(*term.dtype.limits):
                    exact += self.within(inner, *term.dtype.limits) if inner.slope else ()
            elif not self.is_fixed(term):
                return None
        if abs(slope) * self.trips > SAFE:
            return None
        line = _Line(simplify(ir.cast(ir.substitute(expr, {self.var: ir.Const(0, self.var.dtype)}), ir.INT64)), slope)
        if not form.is_exact and expr.dtype.bits < 64:
            exact += self.within(line, *expr.dtype.limits)
        return replace(line, exact=tuple(exact))

    def within(self, line: _Line, low: int, high: int) -> list[ir.Expr]:
        """The conditions for a line to stay inside some limits."""
        rise = line.slope * (self.trips - 1)
        conditions = line.start >= low - min(rise, 0), line.start <= high - max(rise, 0)
        return [condition for condition in conditions if not proves(condition)]

    def margin(self, condition: ir.Expr) -> _Line | None:
        """A line that is at least zero exactly where an ordering holds."""
        if not (isinstance(condition, ir.Apply) and condition.op in ("lt", "le")):
            return None
        less, more = map(self.line, condition.args)
        if less is None or more is None or less.slope == more.slope:
            return None
        exact = (*less.exact, *more.exact, *self.within(less, -SAFE, SAFE), *self.within(more, -SAFE, SAFE))
        return _Line(more.start - less.start - int(condition.op == "lt"), more.slope - less.slope, exact)


def split(loop: ir.For) -> ir.Block:
    """Loops that together do the work of one that counts from zero, and whose trips are independent."""
    counter, build = _Counter(loop), ir.Builder(loop.loc)
    masks = list(dict.fromkeys(_masks(loop.body)))
    laps = dict(_first_laps(loop.body, counter))
    parts = dict.fromkeys(part for mask in (*masks, *laps.values()) for part in ir.conjuncts(mask))
    fixed = [part for part in parts if counter.is_fixed(part)]
    margins = {part: margin for part in parts if not counter.is_fixed(part) and (margin := counter.margin(part))}
    settled = {*fixed, *margins}
    exact = [condition for margin in margins.values() for condition in margin.exact]

    def over(start: ir.Expr, stop: ir.Expr, body: ir.Block, vectorize: bool) -> None:
        if body:
            build.emit(replace(loop, start=start, stop=stop, body=body, vectorize=vectorize))

    with build.block() as fast:
        start, stop = _run(build, loop, fixed, list(margins.values()))
        inside = _decided(loop.body, dict.fromkeys(settled, ir.TRUE))
        inside = ir.substitute_in(inside, {remainder: remainder.args[0] for remainder in laps})
        over(start, stop, _with_plain_addresses(build, inside, counter, exact), vectorize=True)
        if settled:
            # Outside the run one of the parts fails, and with it every mask that has them all.
            outside = _decided(loop.body, {mask: ir.FALSE for mask in masks if settled <= set(ir.conjuncts(mask))})
            is_unmasked = not any(True for _ in _masks(outside))
            if start is loop.start:
                over(stop, loop.stop, outside, is_unmasked)
            elif outside:
                with build.for_("side", 2) as side:
                    after = ir.equal(side, 1)
                    over(ir.select(after, stop, 0), ir.select(after, loop.stop, start), outside, is_unmasked)
    if not exact:
        return tuple(fast)
    return (ir.If(ir.all_of(dict.fromkeys(exact)), tuple(fast), (loop,), loc=loop.loc),)


def _masks(body: ir.Block) -> Iterator[ir.Expr]:
    """The conditions of branches, and of choices that read global memory."""
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.If):
            yield stmt.condition
        reaching: set[ir.Expr] = set()
        for node in ir.nodes(*ir.expressions(stmt), skip=lambda node: not node.reads_memory):
            is_global_load = isinstance(node, ir.Load) and node.buffer.scope is ir.Scope.GLOBAL
            if is_global_load or not reaching.isdisjoint(node.args):
                reaching.add(node)
            if isinstance(node, ir.Apply) and node.op == "select" and not reaching.isdisjoint(node.args[1:]):
                yield node.args[0]


def _first_laps(body: ir.Block, counter: _Counter) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    """Each remainder that keeps an index inside a tensor, with the condition under which it changes nothing."""
    accesses = (access for stmt in ir.walk(body) for access in ir.accesses(stmt))
    indices = [index for access in accesses if access.buffer.scope is ir.Scope.GLOBAL for index in access.args]
    for node in ir.nodes(*indices, skip=counter.is_fixed):
        if isinstance(node, ir.Apply) and node.op in ("floormod", "truncmod"):
            index, size = node.args
            bounds = index >= 0, index < size
            if size.range.high >= counter.trips and all(map(counter.margin, bounds)):
                yield node, ir.all_of(bound for bound in bounds if not proves(bound))


def _run(build: ir.Builder, loop: ir.For, fixed: list[ir.Expr], margins: list[_Line]) -> tuple[ir.Expr, ir.Expr]:
    """The bounds of the trips for which all the conditions hold."""
    trips = loop.stop.range.high

    def bound(name: str, value: ir.Expr) -> ir.Expr:
        var = ir.Var(name, loop.var.dtype, ir.Range(0, trips))
        build.emit(ir.Let(var, simplify(ir.cast(ir.maximum(ir.minimum(value, trips), 0), var.dtype))))
        return var

    firsts = [-(margin.start // margin.slope) for margin in margins if margin.slope > 0]
    ends = [margin.start // -margin.slope + 1 for margin in margins if margin.slope < 0]
    start = bound("first", reduce(ir.maximum, firsts)) if firsts else loop.start
    if not ends and not fixed:
        return start, loop.stop
    end = ir.select(ir.all_of(fixed), reduce(ir.minimum, ends) if ends else loop.stop, 0)
    return start, bound("end", ir.maximum(end, start) if firsts else end)


def _decided(body: ir.Block, conditions: dict[ir.Expr, ir.Const]) -> ir.Block:
    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.If) and isinstance(stmt.condition, ir.Const):
            return stmt.then if stmt.condition.value else stmt.otherwise
        return (stmt,)

    body = ir.transform(ir.substitute_in(body, conditions), rule)
    return body if ir.effects(*body).writes else ()


def _with_plain_addresses(build: ir.Builder, body: ir.Block, counter: _Counter, exact: list[ir.Expr]) -> ir.Block:
    """Reach global elements from pointers that are set before the loop. Adds to `exact` what that relies on."""
    rows: dict[tuple[ir.Buffer, ir.Expr], ir.Buffer] = {}

    def rule(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Access) or node.buffer.scope is not ir.Scope.GLOBAL or node.buffer.dtype.bits < 8:
            return node
        buffer = node.buffer
        lines = [line for index in node.args if (line := counter.line(index))]
        if len(lines) < len(node.args) or not all(map(counter.is_fixed, buffer.vars)):
            return node
        axes = zip(lines, buffer.strides, strict=True)
        slope = simplify(ir.sum_of(ir.cast(stride, ir.INT64) * line.slope for line, stride in axes))
        exact.extend(condition for line in lines for condition in line.exact)
        start = buffer.at(*(line.start for line in lines))
        if (buffer, start) not in rows:
            base = build.let(f"{buffer.name}_row", start)
            rows[buffer, start] = ir.Buffer(buffer.name, buffer.dtype, (ir.UNBOUNDED,), buffer.scope, base=base)
        return node.moved(rows[buffer, start], [simplify(slope * counter.var)])

    return ir.map_exprs(body, lambda operand: ir.rewrite(operand, rule))
