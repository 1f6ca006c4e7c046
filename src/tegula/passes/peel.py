"""Split a loop so that the trips in which its masks keep everything do not evaluate them.

The split points are computed in 64 bits when the loop is reached, and the middle part is empty if a mask's own
arithmetic might wrap. So peeling needs no guard, and works as well with lengths that are loaded from memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tegula import ir
from tegula.ir.simplify import LinearForm, linear_form, proves, simplify
from tegula.passes.context import Context
from tegula.passes.facts import combined, exact_form
from tegula.passes.rebind import with_new_bindings

_ROOM = 1 << 62


@dataclass
class _Window:
    """The values of a loop's variable for which some comparisons are settled at every point of their tiles."""

    settled: dict[ir.Expr, ir.Expr] = field(default_factory=dict)
    starts: list[ir.Expr] = field(default_factory=list)
    stops: list[ir.Expr] = field(default_factory=list)
    exact: ir.Expr = ir.TRUE
    """That none of the comparisons wraps, in any trip."""


def peel_masks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn each loop with masks into up to three in a row: masked, unmasked, masked."""

    def peel(stmt: ir.Stmt) -> list[ir.Stmt]:
        if not isinstance(stmt, ir.For) or ir.jumps(stmt.body) or not _gains(stmt):
            return [stmt]
        window = _window(stmt)
        if not window.settled or not (loops := _split(stmt, window)):
            return [stmt]
        context.remark(
            "peeled", "the trips that no mask affects run in a loop of their own, without the masks", stmt.loc
        )
        return loops

    return replace(kernel, body=ir.transform(kernel.body, peel)) if context.options.peel else kernel


def _gains(loop: ir.For) -> bool:
    """A loop with no product and no ring often has a single trip, unless its bounds say otherwise."""
    inside = list(ir.walk(loop.body))
    if any(isinstance(inner, ir.For) and inner.stages for inner in inside):
        return False
    if loop.stages > 1 or (loop.stages and any(isinstance(inner, ir.Matmul) for inner in inside)):
        return True
    is_plain = not any(isinstance(inner, ir.For | ir.While | ir.Matmul | ir.Call) for inner in inside)
    return is_plain and not loop.unroll and simplify(ir.trip_count(loop.start, loop.stop, loop.step)).range.low > 1


def _window(loop: ir.For) -> _Window:
    window = _Window()
    inner = {var for stmt in ir.walk(loop.body) for var in ir.bound_by(stmt)}
    for tile in ir.walk(loop.body):
        if isinstance(tile, ir.Parallel):
            for condition, truth in _masks(tile.body):
                if condition not in window.settled and loop.var in condition.vars and condition.vars & {*tile.vars}:
                    _settle(window, condition, truth, loop, inner)
    return window


def _masks(block: ir.Block) -> Iterator[tuple[ir.Apply, bool]]:
    """The integer comparisons that decide between a value and its mask, each with the truth that keeps the value."""
    pending: list[tuple[ir.Expr, bool]] = []
    for stmt in ir.walk(block):
        if isinstance(stmt, ir.If):
            pending.append((stmt.condition, _keeps(_stored(stmt.then), _stored(stmt.otherwise))))
        for node in ir.nodes(*ir.expressions(stmt)):
            match node:
                case ir.Apply("select", (condition, a, b)):
                    pending.append((condition, _keeps(a, b)))
    for condition, truth in pending:
        match condition:
            case ir.Apply("not", (operand,)):
                pending.append((operand, not truth))
            case ir.Apply("and" | "or" as op, operands) if (op == "and") == truth:
                pending += [(operand, truth) for operand in operands]
            case ir.Apply("lt" | "le", (a, _)) if a.dtype.is_signed and not condition.reads_memory:
                yield condition, truth


def _stored(block: ir.Block) -> ir.Expr | None:
    return block[0].value if len(block) == 1 and isinstance(block[0], ir.Store) else None


def _keeps(if_true: ir.Expr | None, if_false: ir.Expr | None) -> bool:
    """Whether the first choice is the unmasked one. A mask is a constant, and of two constants the lesser."""
    if isinstance(if_true, ir.Const):
        return isinstance(if_false, ir.Const) and bool(if_true.value > if_false.value)
    return True


def _settle(window: _Window, condition: ir.Apply, truth: bool, loop: ir.For, inner: set[ir.Var]) -> None:
    """Narrow the window to where a comparison has the given truth, if it is affine in the loop's variable."""
    lesser, greater = map(_unwrapped, condition.args if truth else condition.args[::-1])
    slack = combined(greater, lesser, -1)
    slack.constant -= (condition.op == "lt") == truth
    low, high = condition.args[0].dtype.limits
    # With `lesser <= greater`, these two keep both sides inside their type.
    margins = [combined(LinearForm(ir.INT64, constant=-low), lesser, 1)]
    margins += [combined(LinearForm(ir.INT64, constant=high), greater, -1)]
    parts = [_worst_case(form, loop.var, inner) for form in (slack, *(m for m in margins if m.range.low < 0))]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts) or not known[0][0]:
        return
    (rate, rest), *limits = known
    window.settled[condition] = ir.as_expr(truth)
    if rate > 0:
        window.starts.append(ir.ceildiv(-rest, rate))
    else:
        window.stops.append(rest // -rate + 1)
    for rate, rest in limits:
        worst = _wide(loop.start) if rate > 0 else _wide(loop.stop) - 1
        window.exact &= worst * rate + rest >= 0


def _unwrapped(expr: ir.Expr) -> LinearForm:
    """A sum as it would be if its own type were wide enough."""
    form = linear_form(expr)
    total = LinearForm(ir.INT64, constant=form.constant)
    for term, factor in form.terms.items():
        total = combined(total, exact_form(term), factor)
    return total


def _worst_case(form: LinearForm, var: ir.Var, inner: set[ir.Var]) -> tuple[int, ir.Expr] | None:
    """A lower bound of a sum throughout a trip, as `rate * var + rest`."""
    if not form.range.within(-_ROOM, _ROOM):
        return None
    rest: ir.Expr = _wide(form.constant)
    for term, factor in form.terms.items():
        if term.vars <= inner:
            rest += _wide(min(term.range.low * factor, term.range.high * factor))
        elif var not in term.vars and term.vars.isdisjoint(inner):
            rest += _wide(term) * factor
        elif term is not var:
            return None
    return form.terms.get(var, 0), rest


def _split(loop: ir.For, window: _Window) -> list[ir.Stmt]:
    start, stop, step = map(_wide, (loop.start, loop.stop, loop.step))

    def first_trip_from(value: ir.Expr) -> ir.Expr:
        trips = ir.ceildiv(ir.maximum(value - start, 0), step)
        return simplify(ir.cast(ir.minimum(start + trips * step, stop), loop.var.dtype))

    enter, leave = start, stop
    for value in window.starts:
        enter = ir.maximum(enter, value)
    for value in window.stops:
        leave = ir.minimum(leave, value)
    if window.stops:
        leave = ir.select(simplify(window.exact), ir.maximum(leave, enter), enter)
    else:
        enter = ir.select(simplify(window.exact), enter, stop)
    first = first_trip_from(enter) if window.starts else loop.start
    last = first_trip_from(leave) if window.stops else loop.stop
    if proves(last <= first):
        return []
    unmasked = ir.map_exprs(loop.body, lambda expr: simplify(ir.substitute(expr, window.settled)))
    parts = [(loop.start, first, loop.body), (first, last, unmasked), (last, loop.stop, loop.body)]
    return [
        replace(loop, start=begin, stop=end, body=ir.transform(body, _own_copy))
        for begin, end, body in parts
        if not proves(end <= begin)
    ]


def _own_copy(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
    """A statement that is distinct from those in the other loops, without its settled branch."""
    if isinstance(stmt, ir.If) and isinstance(stmt.condition, ir.Const):
        return with_new_bindings(stmt.then if stmt.condition.value else stmt.otherwise)
    return replace(stmt)


def _wide(value: ir.Expr | int) -> ir.Expr:
    return ir.cast(value, ir.INT64)
