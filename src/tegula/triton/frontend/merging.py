"""Joining the values that a variable has at the ends of two branches."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from numbers import Real
from typing import Any

from tegula import ir
from tegula.ir.simplify import LinearForm, linear_form
from tegula.triton.frontend import tile
from tegula.triton.frontend.arithmetic import convert, promoted, with_one_origin
from tegula.triton.frontend.structures import Unbound, leaves, map_leaves
from tegula.triton.frontend.tile import tensor, to_tensor
from tegula.triton.frontend.trace import Moment, current


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, tensor) and isinstance(b, tensor):
        return a.expr is b.expr and a.buffer is b.buffer and a.type == b.type
    return a is b or (type(a) is type(b) and repr(a) == repr(b) and bool(a == b))


def unified(a: Any, b: Any) -> tuple[tensor, tensor] | None:
    """Two leaves as tensors of one type, shape and origin, if they can be. Only a Python number changes type."""
    if not (isinstance(a, tensor | Real) and isinstance(b, tensor | Real)):
        return None
    x, y = to_tensor(a), to_tensor(b)
    if not (x.buffer or y.buffer):
        if isinstance(a, Real) and isinstance(b, Real):
            x, y = promoted(a, b)
        elif isinstance(a, Real) and x.dtype.kind().value <= y.dtype.kind().value:
            x = tile.expanded(convert(a, y.dtype), y.shape)
        elif isinstance(b, Real) and y.dtype.kind().value <= x.dtype.kind().value:
            y = tile.expanded(convert(b, x.dtype), x.shape)
    return with_one_origin(x, y) if x.type == y.type else None


def described(value: Any) -> str:
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else repr(value)


def whole_or_unbound(value: Any) -> Any:
    """A structure, unless part of it is unbound."""
    return next((leaf for leaf in leaves(value) if isinstance(leaf, Unbound)), value)


@dataclass
class Join:
    """The two branches of an `if` that has been built but not yet emitted."""

    condition: ir.Expr
    start: Moment
    branches: tuple[list[ir.Stmt], list[ir.Stmt]]
    afterwards: list[ir.Stmt]

    def merge(self, name: str, a: Any, b: Any) -> Any:
        """The value that is `a` after the first branch and `b` after the second."""

        def leaf(x: Any, y: Any) -> Any:
            if is_same(x, y) or isinstance(x, Unbound):
                return x
            if isinstance(y, Unbound):
                return y
            if (pair := unified(x, y)) is None:
                return Unbound(f"is {described(x)} in one branch and {described(y)} in the other")
            return self._merge_tensors(name, *pair)

        return whole_or_unbound(map_leaves(leaf, a, b))

    def export(self, name: str, value: Any, side: int) -> Any:
        """A value from one branch, for code that is skipped after the other."""

        def leaf(x: Any) -> Any:
            return x if not isinstance(x, tensor) or self.start.knows(x.expr) else self._stored(name, {side: x})

        return map_leaves(leaf, value)

    def _merge_tensors(self, name: str, a: tensor, b: tensor) -> tensor:
        if a.expr.dtype.is_integer:
            # Keep what the two have in common as a formula: a pointer that one branch advances stays affine.
            first, second = linear_form(a.expr), linear_form(b.expr)
            shared, only_a = first.split(lambda term, factor: second.terms.get(term) == factor)
            only_b = second.split(lambda term, _: term in shared.terms)[1]
            if shared.terms and self._are_scalars(only_a, only_b):
                scalars = tile.from_expr(only_a.expr()), tile.from_expr(only_b.expr())
                return a.like(shared.expr() + self._chosen(name, *scalars).expr)
        return self._chosen(name, a, b)

    @staticmethod
    def _are_scalars(*forms: LinearForm) -> bool:
        return not any(current().varies(term) for form in forms for term in form.terms)

    def _chosen(self, name: str, a: tensor, b: tensor) -> tensor:
        if all(self.start.knows(side.expr) and not side.expr.reads_memory for side in (a, b)):
            return a.like(ir.select(self.condition, a.expr, b.expr))
        return self._stored(name, {0: a, 1: b})

    def _stored(self, name: str, values: dict[int, tensor]) -> tensor:
        trace, like = current(), next(iter(values.values()))
        kind = like.expr.dtype
        if any(trace.varies(value.expr) for value in values.values()):
            fragment = tile.new_fragment(kind, like.shape, name)
            for side, value in values.items():
                with trace.appending_to(self.branches[side]):
                    tile.write(fragment, value)
            return tile.read(fragment, like)
        place = trace.allocate(name, kind)
        for side, value in values.items():
            with trace.appending_to(self.branches[side]):
                trace.store(place.at(), value.expr)
        lows, highs, multiples = zip(*(value.expr.range for value in values.values()), strict=True)
        known = ir.Range(min(lows), max(highs), gcd(*multiples)) if len(values) == 2 else None
        var = ir.Var(name, kind, known)
        self.afterwards.append(ir.Let(var, place[()]))
        return like.like(var)
