"""Tiles whose place or bounds only the running kernel knows: a sequence's offset, an expert's weights, a length.

No guard can make a region of these. But the thread that starts a copy can test, for the tile at hand, that no mask
cuts it and no index wraps inside it. Such a tile is a plain rectangle at some address, and one tensor map reaches every
rectangle of a tensor: its two outer axes step through memory by 16 bytes and by 16 GiB.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.schedule.loads import loading_parts
from tegula.ir.simplify import proves, simplify
from tegula.passes.arithmetic import is_shallow
from tegula.passes.bounds import in_bounds
from tegula.passes.context import Context

_STEP_BYTES = 16
_LOW_BITS = 30
_LARGEST_FACTOR = 1 << 40
_TILES = {ir.Scope.FRAGMENT, ir.Scope.SHARED}


class WholeTile(NamedTuple):
    entries: ir.Block
    """Binds what the rest takes from tables. An entry is loaded only if no mask cuts the tile."""
    condition: ir.Expr
    region: ir.Region
    """Where the condition holds, the element that is accessed at each point of the tile."""


def whole_tile(access: ir.Access, mask: ir.Expr, loop: ir.Parallel, context: Context) -> WholeTile:
    """For an access to global memory at each point of a loop. Raises `Unsuited` unless it may be a rectangle."""
    buffer, inside = access.buffer, in_bounds(access)
    steps = zip(access.args, buffer.strides, strict=True)
    offset = ir.sum_of([_wide(buffer.offset), *(_wide(index) * _wide(stride) for index, stride in steps)])
    scopes = {node.buffer.scope for node in ir.nodes(offset, mask) if isinstance(node, ir.Load)}
    if scopes & _TILES or not is_shallow(offset, mask, inside):
        raise Unsuited("not-a-copy", "its address or its mask is computed from loaded values")
    tile = dict(zip(loop.vars, loop.shape, strict=True))
    test = _Test(tile, context, ir.Builder(loop.loc), is_paged=ir.Scope.GLOBAL in scopes)
    for part in (*ir.conjuncts(simplify(mask)), *ir.conjuncts(inside)):
        test.require(part)
    start, strides = test.affine(offset)
    unit = max(_STEP_BYTES * 8 // buffer.dtype.bits, 1)
    condition = simplify(ir.all_of(dict.fromkeys([*test.conditions, start >= 0, ir.equal(start % unit, 0)])))
    if condition is ir.FALSE or set(strides) != set(loop.vars):
        raise Unsuited("not-a-copy", "it is not a plain copy of a rectangle")
    all_strides = (_wide(unit << _LOW_BITS), _wide(unit), *(simplify(strides[var]) for var in loop.vars))
    shape = (ir.UNBOUNDED,) * len(all_strides)
    view = ir.Buffer(buffer.name, buffer.dtype, shape, ir.Scope.GLOBAL, all_strides, origin=buffer.root, loc=buffer.loc)
    high, low = start // (unit << _LOW_BITS), start // unit % (1 << _LOW_BITS)
    corner = view.at(*(simplify(ir.cast(part, ir.INT32)) for part in (high, low)), *[0] * len(loop.vars))
    return WholeTile(test.b.finish(), condition, ir.Region(corner, loop.shape, tuple(range(2, len(shape)))))


class _Affine(NamedTuple):
    """In 64 bits."""

    start: ir.Expr
    factors: dict[ir.Var, ir.Expr]
    """Of the tile's coordinates."""

    def plus(self, other: _Affine, sign: int = 1) -> _Affine:
        factors = {var: self.factors.get(var, _wide(0)) + factor * sign for var, factor in other.factors.items()}
        return _Affine(self.start + other.start * sign, self.factors | factors)

    def times(self, scale: ir.Expr) -> _Affine:
        return _Affine(self.start * scale, {var: factor * scale for var, factor in self.factors.items()})


@dataclass
class _Test:
    """Collects the conditions under which integers are affine in a tile's coordinates."""

    tile: dict[ir.Var, int]
    context: Context
    b: ir.Builder
    is_paged: bool
    """Whether a table names the rows. Any other quotient, such as an image's row, changes inside most tiles."""
    conditions: list[ir.Expr] = field(default_factory=list)
    entries: dict[ir.Expr, ir.Expr] = field(default_factory=dict)

    def affine(self, expr: ir.Expr) -> _Affine:
        """Equal to an expression up to the wrapping of its type."""
        if expr.vars.isdisjoint(self.tile):
            return _Affine(_wide(self.at_corner(expr)), {})
        match expr:
            case ir.Load() if not any(self.affine(index).factors for index in expr.args):
                return _Affine(_wide(self.at_corner(expr)), {})
            case ir.Apply("select", (condition, chosen, _)) if chosen.reads_memory:
                for part in ir.conjuncts(condition):
                    self.require(part)
                return self.affine(chosen)
            case ir.Apply("floordiv" | "truncdiv", (a, ir.Const(size))) if size > 0 and self.is_paged:
                return _Affine(self.quotient(self.exact(a), int(size)), {})
            case ir.Apply("floormod" | "truncmod", (a, ir.Const(size))) if size > 0 and self.is_paged:
                value = self.exact(a)
                return _Affine(value.start - self.quotient(value, int(size)) * size, value.factors)
            case ir.Var():
                return _Affine(_wide(0), {expr: _wide(1)})
            case ir.Apply("add" | "sub" as op, (a, b)):
                return self.affine(a).plus(self.affine(b), 1 if op == "add" else -1)
            case ir.Apply("mul", (a, b)) if a.vars.isdisjoint(self.tile) or b.vars.isdisjoint(self.tile):
                scale, rest = (a, b) if a.vars.isdisjoint(self.tile) else (b, a)
                return self.affine(rest).times(self.affine(scale).start)
            case ir.Apply("cast", (a,)) if a.dtype.is_integer:
                return self.exact(a) if a.dtype.bits < expr.dtype.bits else self.affine(a)
            case ir.Apply("floormod" | "truncmod", (a, modulus)) if modulus.vars.isdisjoint(self.tile):
                self.require_between(value := self.exact(a), _wide(0), self.exact(modulus).start - 1)
                return value
        raise Unsuited("not-affine", "its address or its mask is not affine in the tile's coordinates")

    def at_corner(self, expr: ir.Expr) -> ir.Expr:
        """For a value that is the same throughout the tile. It is loaded only if the conditions so far hold."""
        expr = simplify(ir.substitute(expr, {var: ir.Const(0, var.dtype) for var in self.tile}))
        for load in (load for load in loading_parts(expr) if load not in self.entries):
            self.conditions[:] = [self.b.let("whole", simplify(ir.all_of(dict.fromkeys(self.conditions))))]
            self.entries[load] = self.b.let("entry", ir.select(self.conditions[0], load, ir.Const(0, load.dtype)))
        return ir.substitute(expr, self.entries)

    def quotient(self, value: _Affine, size: int) -> ir.Expr:
        """Of a value that stays between two multiples of the size, and is not negative."""
        quotient = simplify(value.start // size)
        self.require_between(value, quotient * size, quotient * size + (size - 1))
        self.conditions.append(value.start >= 0)
        return quotient

    def exact(self, expr: ir.Expr) -> _Affine:
        """Equal to an expression. A value of 64 bits is held to a range in which its sums cannot wrap."""
        value, (low, high) = self.affine(expr), expr.dtype.limits
        self.require_between(value, _wide(max(low, -(1 << 61))), _wide(min(high, 1 << 61)))
        return value

    def require_between(self, value: _Affine, low: ir.Expr, high: ir.Expr) -> None:
        below, above = self.reach(value)
        if proves(high - above < low - below):
            raise Unsuited("may-wrap", "a `%` or a `//` in its address wraps around inside each tile")
        self.conditions += [value.start >= low - below, value.start <= high - above]

    def reach(self, value: _Affine) -> tuple[ir.Expr, ir.Expr]:
        """The least and the most that the coordinates add."""
        below = above = _wide(0)
        for var, factor in value.factors.items():
            if not self.context.assume((factor > -_LARGEST_FACTOR) & (factor < _LARGEST_FACTOR)):
                raise Unsuited("varying-geometry", "its strides are not the same for the whole launch")
            below += ir.minimum(factor, 0) * (self.tile[var] - 1)
            above += ir.maximum(factor, 0) * (self.tile[var] - 1)
        return below, above

    def require(self, part: ir.Expr) -> None:
        """That a part of the mask holds throughout the tile."""
        match part:
            case _ if part.vars.isdisjoint(self.tile):
                self.conditions.append(self.at_corner(part))
            case ir.Apply("lt" | "le" as op, (a, b)) if a.dtype.is_integer:
                slack = self.exact(b).plus(self.exact(a), -1)
                self.conditions.append(slack.start + self.reach(slack)[0] >= int(op == "lt"))
            case _:
                raise Unsuited("not-affine", "its mask is not a set of bounds joined by `&`")


def _wide(value: ir.Expr | int) -> ir.Expr:
    return ir.cast(value, ir.INT64)
