"""A variant's guards, in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tegula import ir
from tegula.explain.wording import counted, expression
from tegula.ir.simplify import simplify
from tegula.passes.context import Disjoint, Guard

_LONGEST = 400


class Guards(NamedTuple):
    failed: list[str]
    """What the compiler hoped was otherwise."""
    held: list[str]
    """Alignments, equalities, and tensors that do not overlap."""
    bounds: list[str]
    """Inequalities that hold. They are many, and few launches break them."""

    @property
    def bounds_summary(self) -> str:
        return f"{counted(len(self.bounds), 'bound')} on sizes, against overflow and wrapping"


def sort_guards(answers: Mapping[Guard, bool], grid: Sequence[ir.Expr]) -> Guards:
    """Those that follow from others are left out. Whether the grid uses an axis is asked with no hope either way."""
    neutral = {simplify(ir.equal(extent, 1)) for extent in grid}
    guards = Guards([], [], [])
    multiples = {found: answer for guard, answer in answers.items() if (found := _multiple(guard))}
    for guard, answer in answers.items():
        if found := _multiple(guard):
            value, size = found
            others = (n for (other, n), same in multiples.items() if other is value and same == answer and n != size)
            if any((n % size if answer else size % n) == 0 for n in others):
                continue
        is_bound = isinstance(guard, ir.Expr) and not (isinstance(guard, ir.Apply) and guard.op == "eq")
        group = guards.failed if not answer and guard not in neutral else guards.bounds if is_bound else guards.held
        group += [] if (words := _words(guard, answer)) in group else [words]
    return guards


def _multiple(guard: Guard) -> tuple[ir.Expr, int] | None:
    match guard:
        case ir.Apply("eq", (ir.Apply("floormod", (value, ir.Const(size))), ir.Const(0))):
            return value, int(size)
    return None


def _words(guard: Guard, holds: bool) -> str:
    no = "" if holds else "not "
    if isinstance(guard, Disjoint):
        return f"{guard.first.name} and {guard.second.name} {'do not' if holds else 'may'} overlap"
    if found := _multiple(guard):
        value, size = found
        what = f"aligned to {size} bytes" if value.dtype is ir.ADDRESS else f"a multiple of {size}"
        return f"{expression(value, _LONGEST)} is {no}{what}"
    if isinstance(guard, ir.Apply) and guard.op == "eq":
        return f" is {no}".join(expression(side, _LONGEST) for side in guard.args)
    return expression(guard, _LONGEST) if holds else f"not ({expression(guard, _LONGEST)})"
