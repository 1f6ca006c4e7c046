"""What holds at a place in a kernel, beyond the variables' own ranges: enclosing conditions, loop bounds, the grid."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tegula import ir
from tegula.ir.simplify import LinearForm, linear_form, simplify

_MOST_FACTS = 32
"""Only the innermost facts are kept, so that a proof takes bounded time."""


def exact_form(expr: ir.Expr) -> LinearForm:
    """An integer's value as a sum that does not wrap. A part that might wrap stays whole, as one term."""
    total = LinearForm(ir.INT64)
    pending = [(simplify(expr), 1)]
    while pending:
        node, scale = pending.pop()
        form = linear_form(node)
        if isinstance(node, ir.Apply) and node.op == "cast" and _keeps_value(node):
            pending.append((node.args[0], scale))
        elif node in form.terms or not form.is_exact:
            _add_term(total, node, scale)
        else:
            total.constant += form.constant * scale
            pending += [(term, factor * scale) for term, factor in form.terms.items()]
    return total


def _keeps_value(cast: ir.Apply) -> bool:
    return cast.args[0].dtype.is_integer and cast.args[0].range.within(*cast.dtype.limits)


def _add_term(form: LinearForm, term: ir.Expr, factor: int) -> None:
    if total := form.terms.pop(term, 0) + factor:
        form.terms[term] = total


def combined(a: LinearForm, b: LinearForm, factor: int) -> LinearForm:
    """`a + b * factor`."""
    total = LinearForm(a.dtype, dict(a.terms), a.constant + b.constant * factor)
    for term, scale in b.terms.items():
        _add_term(total, term, scale * factor)
    return total


def slack(condition: ir.Expr) -> LinearForm | None:
    """For an ordering of integers, the sum that is at least zero exactly where it holds."""
    match condition:
        case ir.Apply("lt" | "le" as op, (a, b)) if a.dtype.is_integer:
            form = combined(exact_form(b), exact_form(a), -1)
            form.constant -= op == "lt"
            return form
    return None


@dataclass(frozen=True)
class Facts:
    """Conditions that are known to hold."""

    conditions: tuple[ir.Expr, ...] = ()

    @staticmethod
    def of(kernel: ir.Kernel) -> Facts:
        """What holds throughout a kernel."""
        rebound = {var for stmt in ir.walk(kernel.body) for var in ir.bound_by(stmt)}
        axes = zip(kernel.block_ids, kernel.grid, strict=True)
        return Facts().given(block < ir.cast(count, block.dtype) for block, count in axes if block not in rebound)

    def given(self, conditions: Iterable[ir.Expr]) -> Facts:
        parts = (part for condition in conditions for part in ir.conjuncts(simplify(condition)))
        return Facts((*self.conditions, *parts)[-_MOST_FACTS:])

    def inside(self, stmt: ir.Stmt) -> Iterator[Facts]:
        """What holds throughout each of a statement's blocks."""
        match stmt:
            case ir.If(condition):
                for side in (condition, ~condition):
                    yield self.given(part for part in ir.conjuncts(side) if not part.reads_memory)
            case ir.For(var, start, stop):
                yield self.given((start <= var, var < stop))
            case _:
                yield from [self] * len(ir.blocks(stmt))

    def pinned(self) -> dict[ir.Var, ir.Expr]:
        """The integer variables that a condition holds to one value."""
        values: dict[ir.Var, ir.Expr] = {}
        for condition in self.conditions:
            match condition:
                case ir.Apply("eq", (ir.Var() as var, ir.Const() as value) | (ir.Const() as value, ir.Var() as var)):
                    if var.dtype.is_integer:
                        values[var] = value
        return values

    def prove(self, condition: ir.Expr) -> bool:
        return all(map(self._prove_one, ir.conjuncts(simplify(condition))))

    def _prove_one(self, condition: ir.Expr) -> bool:
        if condition in self.conditions:
            return True
        if (goal := slack(condition)) is None:
            return False
        known = [form for fact in self.conditions if fact.vars & condition.vars and (form := slack(fact))]
        return _follows(goal, known, depth=2)


def _follows(goal: LinearForm, known: list[LinearForm], depth: int) -> bool:
    """Whether the goal is at least zero, given sums that are: it is, once multiples of a few are taken away."""
    if goal.range.low >= 0:
        return True
    for fact in known if depth else ():
        shared = [(goal.terms[term], factor) for term, factor in fact.terms.items() if term in goal.terms]
        for times in {wanted // factor for wanted, factor in shared if wanted % factor == 0}:
            if times > 0 and _follows(combined(goal, fact, -times), known, depth - 1):
                return True
    return False
