"""Variables that a run-time loop changes.

The body is built once, with a stand-in for each. What the body made of the stand-in then decides the variable's form:

- unchanged: the value that it came with;
- an integer or pointer that each trip advances by the same scalar: a closed formula of the trip number;
- one that only ever moves by scalars: its first value plus a mutable scalar;
- anything else: a mutable scalar, or a fragment that is updated in place.

A tile of indices or pointers starts as its first value plus a scalar stand-in, so that it keeps its form through
branches. If the body changes it in another way, the body is built again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import gcd
from typing import Any

from tegula import ir
from tegula.ir.ranges import multiples
from tegula.ir.simplify import simplify
from tegula.triton.frontend import tile
from tegula.triton.frontend.merging import described, is_same, unified, whole_or_unbound
from tegula.triton.frontend.structures import Unbound, map_leaves
from tegula.triton.frontend.tile import tensor
from tegula.triton.frontend.trace import Moment, current

Scope = dict[str, Any]


@dataclass(frozen=True)
class Trips:
    """How far a counted loop has come."""

    done: ir.Expr
    """Inside the body."""
    total: ir.Expr


@dataclass(eq=False)
class _Carried:
    name: str
    first: tensor
    stand_in: tensor
    fragment: ir.Buffer | None
    """What the stand-in of a tile reads. That of a scalar is a variable."""
    ends: list[tensor] = field(default_factory=list)
    """Its value at each end of the body."""
    moves: tensor | None = None
    """The tile, if the variable is the distance by which one has moved."""


class Carry:
    """The variables of one loop, from before its body is built until after."""

    def __init__(self, start: Moment, before: Scope) -> None:
        self._start, self._before = start, before
        self._carried: dict[int, _Carried] = {}
        """By the identity of the stand-in, as is `_finals`. A tensor has no hash."""
        self.inside = {name: self._stand_ins(name, value) for name, value in before.items()}
        """The variables as the body sees them."""
        self.head: list[ir.Stmt] = []
        """What each trip starts with."""
        self.scalars: dict[ir.Var, ir.Expr] = {}
        """The variables that `head` binds, and what it reads for each."""
        self._formulas: dict[ir.Expr | ir.Buffer, tensor] = {}
        self._finals: dict[int, Callable[[], tensor]] = {}
        self._stores: list[tuple[ir.Buffer, list[ir.Expr]]] = []
        self._tiles: list[_Carried] = []

    def _stand_ins(self, name: str, value: Any) -> Any:
        def leaf(first: Any) -> Any:
            if not isinstance(first, tensor):
                return first
            kind, trace = first.expr.dtype, current()
            if kind.is_integer and trace.varies(first.expr) and id(first) not in trace.irregular:
                zero, distance = (tile.from_expr(x) for x in (ir.Const(0, kind), ir.Var(f"{name}_moved", kind)))
                stand_in = first.like(first.expr + distance.expr)
                self._carried[id(stand_in)] = _Carried(name, zero, distance, None, moves=first)
                return stand_in
            fragment = tile.new_fragment(kind, first.shape, name) if first.shape else None
            stand_in = tile.read(fragment, first) if fragment else first.like(ir.Var(name, kind))
            if fragment and not kind.is_float:
                trace.tentative.add(fragment)
            self._carried[id(stand_in)] = _Carried(name, first, stand_in, fragment)
            return stand_in

        return map_leaves(leaf, value)

    def revised(self, ends: Sequence[Scope]) -> Scope | None:
        """Take in the variables at each end of the body. If it must be built again, give what to start it with.

        That is so when a constant turns out to change, a pointer to move to another tensor, or a type to differ.
        """
        revised = dict(self._before)
        for name, inside in self.inside.items():
            for end in ends:
                if (again := self._take(inside, end[name])) is not inside:
                    revised[name] = map_leaves(self._first_value, again)
                    break
        return revised if any(revised[name] is not self._before[name] for name in revised) else None

    def _first_value(self, leaf: Any) -> Any:
        if not isinstance(leaf, tensor) or id(leaf) not in self._carried:
            return leaf
        carried = self._carried[id(leaf)]
        return carried.first if carried.moves is None else carried.moves

    def _take(self, inside: Any, end: Any) -> Any:
        changed = False

        def leaf(old: Any, new: Any) -> Any:
            nonlocal changed
            if isinstance(old, Unbound) or (not isinstance(old, tensor) and is_same(old, new)):
                return old
            pair = unified(self._first_value(old), new)
            if pair and isinstance(old, tensor) and pair[0].buffer is old.buffer:
                carried, end = self._carried[id(old)], pair[1]
                if carried.moves is not None:
                    end = tile.from_expr(simplify(end.expr - carried.moves.expr))
                if carried.moves is None or not current().varies(end.expr):
                    carried.ends.append(end)
                    return old
                changed, first = True, carried.moves.like(carried.moves.expr)
                current().irregular[id(first)] = first
                return first
            changed = True
            if pair or isinstance(new, Unbound):
                return pair[0] if pair else new
            return Unbound(f"is {described(old)} before the loop and {described(new)} after a trip")

        result = whole_or_unbound(map_leaves(leaf, inside, end))
        return result if changed else inside

    def choose_forms(self, trips: Trips | None) -> None:
        """Decide each variable's form, and emit what must come before the loop."""
        changing = []
        for carried in self._carried.values():
            constant = all(end.expr is carried.stand_in.expr for end in carried.ends)
            if constant and (carried.fragment is None or carried.fragment in current().tentative):
                self._define(carried, carried.first.expr, lambda first=carried.first: first)
            else:
                changing.append(carried)
        for carried in changing:
            carried.ends = [end.like(self.resolve(end.expr)) for end in carried.ends]
        for carried in changing:
            if not (carried.first.expr.dtype.is_integer and self._as_formula(carried, trips)):
                self._as_state(carried)

    def _define(self, carried: _Carried, inside: ir.Expr, final: Callable[..., tensor]) -> None:
        self._formulas[carried.fragment or carried.stand_in.expr] = carried.first.like(inside)
        self._finals[id(carried.stand_in)] = final

    def _as_formula(self, carried: _Carried, trips: Trips | None) -> bool:
        trace, first, kind = current(), carried.first, carried.first.expr.dtype
        steps = [simplify(end.expr - carried.stand_in.expr) for end in carried.ends]
        relative = [not trace.varies(step) and step.vars.isdisjoint([carried.stand_in.expr]) for step in steps]
        if trips and relative == [True] and self._start.knows(steps[0]):
            done, total = (first.expr + ir.cast(count, kind) * steps[0] for count in (trips.done, trips.total))
            self._define(carried, done, lambda: first.like(total))
            return True
        if not first.shape and not all(relative):
            return False
        moves = [
            step if is_step else simplify(end.expr - first.expr)
            for step, is_step, end in zip(steps, relative, carried.ends, strict=True)
        ]
        if any(map(trace.varies, moves)):
            return False
        multiple = gcd(*(move.range.multiple for move in moves))
        known = multiples(kind, min(multiple & -multiple, 1 << kind.bits - 1) or 1)
        moved = ir.Var(f"{carried.name}_moved", kind, known)
        values = [moved + move if is_step else move for move, is_step in zip(moves, relative, strict=True)]
        place = self._mutable(moved, ir.Const(0, kind), values)

        def final() -> tensor:
            trace.emit(ir.Let(total := ir.Var(moved.name, kind, known), place[()]))
            return first.like(first.expr + total)

        self._define(carried, first.expr + moved, final)
        return True

    def _as_state(self, carried: _Carried) -> None:
        trace, first, var = current(), carried.first, carried.stand_in.expr
        if carried.fragment:
            trace.tentative.discard(carried.fragment)
            tile.write(carried.fragment, first)
            self._tiles.append(carried)
            self._finals[id(carried.stand_in)] = lambda: carried.stand_in
        else:
            assert isinstance(var, ir.Var)
            place = self._mutable(var, first.expr, [end.expr for end in carried.ends])
            self._finals[id(carried.stand_in)] = lambda: first.like(trace.let(carried.name, place[()]))

    def _mutable(self, var: ir.Var, first: ir.Expr, values: list[ir.Expr]) -> ir.Buffer:
        trace = current()
        place = trace.allocate(var.name, var.dtype)
        trace.store(place.at(), first)
        self.head.append(ir.Let(var, place[()], loc=trace.loc))
        self.scalars[var] = place[()]
        self._stores.append((place, values))
        return place

    def updates(self, end: int) -> list[ir.Stmt]:
        """The statements that hand the values at one end of the body to the next trip."""
        trace = current()
        with trace.block() as stmts:
            for place, values in self._stores:
                trace.store(place.at(), values[end])
            changed = (carried for carried in self._tiles if carried.ends[end].expr is not carried.stand_in.expr)
            _assign_together({carried: carried.ends[end] for carried in changed})
        return stmts

    def resolve(self, expr: ir.Expr) -> ir.Expr:
        """Put formulas in place of the stand-ins that turned out to be such."""

        def rule(node: ir.Expr) -> ir.Expr:
            if (value := self._formulas.get(node.buffer if isinstance(node, ir.Load) else node)) is None:
                return node
            indices = iter(node.args)
            return value.at([ir.ZERO if extent == 1 else next(indices) for extent in value.shape])

        return ir.rewrite(expr, rule) if self._formulas else expr

    def after(self) -> Scope:
        """The variables once the loop is over."""

        def leaf(value: Any) -> Any:
            if not isinstance(value, tensor):
                return value
            carried = self._carried[id(value)]
            final = self._finals[id(carried.stand_in)]()
            return final if carried.moves is None else value.like(carried.moves.expr + final.expr)

        return {name: map_leaves(leaf, value) for name, value in self.inside.items()}


def _assign_together(pending: dict[_Carried, tensor]) -> None:
    """Give fragments new values that may read any of the old ones."""

    def loads(value: tensor) -> set[ir.Load]:
        return {node for node in ir.nodes(value.expr) if isinstance(node, ir.Load)}

    def is_free(target: _Carried) -> bool:
        return all(
            other is target and load is target.stand_in.expr
            for other, value in pending.items()
            for load in loads(value)
            if load.buffer is target.fragment
        )

    saved: set[_Carried] = set()
    while pending:
        if (target := next(filter(is_free, pending), None)) is None:
            target = next(target for target in pending if target not in saved)
            copy = tile.new_fragment(target.stand_in.expr.dtype, target.stand_in.shape, "next")
            tile.write(copy, pending[target])
            pending[target] = tile.read(copy, target.stand_in)
            saved.add(target)
        else:
            assert target.fragment is not None
            tile.write(target.fragment, pending.pop(target))
