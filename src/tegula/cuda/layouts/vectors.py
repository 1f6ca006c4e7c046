"""Whether neighbouring trips of a loop touch neighbouring elements, aligned and under one mask."""

from __future__ import annotations

from dataclasses import dataclass

from tegula import ir
from tegula.ir.simplify import linear_form, simplify
from tegula.passes.context import Context

VECTOR_BITS = 128


@dataclass(frozen=True)
class Run:
    """`width` trips along a variable that can be done at once. In the conditions, the variable is the first trip's."""

    var: ir.Var
    width: int
    guard: ir.Expr
    """Decides for all of the trips."""
    provided: ir.Expr
    """What only the running kernel can tell. Where it is false, the trips must be done one by one."""


def in_memory(access: ir.Access) -> bool:
    return access.buffer.scope in (ir.Scope.GLOBAL, ir.Scope.SHARED)


def runs_along(access: ir.Access, var: ir.Var, context: Context) -> bool:
    """A cheap guess at whether the access mostly moves to the next element when the variable steps."""

    def follows(index: ir.Expr) -> bool:
        match index:
            case ir.Apply("cast" | "floormod" | "truncmod" | "floordiv" | "truncdiv" | "shr", (inner, *_)):
                return follows(inner)
            case ir.Apply("min" | "max" | "select" | "xor", operands):
                return any(map(follows, operands))
            case ir.Apply("add" | "sub" | "neg"):
                return any(abs(factor) == 1 and follows(term) for term, factor in linear_form(index).terms.items())
            case ir.Apply("mul", (a, b)):
                return (follows(a) and _is_one(b, context)) or (follows(b) and _is_one(a, context))
            case ir.Load(buffer, (position,)) if buffer.promise == "contiguous":
                return follows(position)
        return index is var

    pairs = zip(access.args, access.buffer.strides, strict=True)
    return any(var in index.vars and follows(index) and _is_one(stride, context) for index, stride in pairs)


def _may_be_an_address(term: ir.Expr) -> bool:
    """In bytes, or in elements."""
    match term:
        case ir.Apply("shr" | "cast", (inner, *_)):
            return _may_be_an_address(inner)
    return isinstance(term, ir.Var | ir.Load) and term.dtype.bits == 64


def _may_be_loaded(value: ir.Expr) -> bool:
    """Whether it is a scalar of which nothing is known."""
    match value:
        case ir.Apply("cast", (inner,)):
            return _may_be_loaded(inner)
    return isinstance(value, ir.Var) and value.dtype.is_signed and value.range[:2] == value.dtype.limits


def _is_one(factor: ir.Expr, context: Context) -> bool:
    return factor.vars.isdisjoint(context.unspecialized) and context.assume(ir.equal(factor, 1))


def widest_run(access: ir.Access, guard: ir.Expr, var: ir.Var, most: int, context: Context) -> Run | None:
    """The longest run, of a power of two that divides `most`, that one aligned access of up to 16 bytes serves."""
    width = min(most & -most, VECTOR_BITS // access.buffer.dtype.bits)
    while width > 1:
        if run := run_of(access, guard, var, width, context):
            return run
        width //= 2
    return None


def run_of(access: ir.Access | None, guard: ir.Expr, var: ir.Var, width: int, context: Context) -> Run | None:
    """A run of just this width. With no access, only the guard is looked at."""
    lanes = _Lanes(var, width, context)
    if access is not None and ("volatile" in access.hints or not lanes.is_contiguous(access)):
        return None
    constant = [part for part in ir.conjuncts(guard) if lanes.is_constant(part)]
    return Run(var, width, ir.all_of(constant), ir.all_of(dict.fromkeys(lanes.provided)))


class _Lanes:
    """Follows how expressions change along an aligned run of a variable."""

    def __init__(self, var: ir.Var, width: int, context: Context) -> None:
        self.var, self.width, self.context = var, width, context
        self.lane = ir.index_var("lane", width)
        self.start = ir.Var(var.name, var.dtype, ir.Range(0, var.range.high // width * width, width))
        self.provided: list[ir.Expr] = []
        self._slopes: dict[ir.Expr, int | None] = {}

    def spread(self, expr: ir.Expr) -> ir.Expr:
        return simplify(ir.substitute(expr, {self.var: self.start + self.lane}))

    def first(self, expr: ir.Expr) -> ir.Expr:
        return simplify(ir.substitute(expr, {self.lane: ir.ZERO}))

    def is_contiguous(self, access: ir.Access) -> bool:
        buffer, context = access.buffer, self.context
        indices = [self.spread(index) for index in access.args]
        moving = [axis for axis, index in enumerate(indices) if self.slope(index) != 0]
        if len(moving) != 1 or self.slope(indices[moving[0]]) != 1:
            return False
        base = buffer.root.base
        # An address from memory is nearly always that of an allocation, so it is worth a test at run time.
        likely = base is not None and (isinstance(base, ir.Const) or not context.known_at_launch(base))
        if not self._is_multiple(self.first(indices[moving[0]]), self.width, likely and isinstance(base, ir.Const)):
            return False
        if buffer.tiling is not None:
            return moving[0] == len(indices) - 1 and context.assume_multiple(buffer.offset, self.width)
        starts = [
            ir.cast(self.first(index), ir.INT64) * ir.cast(stride, ir.INT64)
            for axis, (index, stride) in enumerate(zip(indices, buffer.strides, strict=True))
            if axis != moving[0]
        ]
        return (
            _is_one(buffer.strides[moving[0]], context)
            and all(self._is_multiple(start, self.width) for start in starts)
            and self._is_multiple(buffer.offset, self.width, isinstance(base, ir.Const))
            and (
                context.assume_aligned(buffer, self.width)
                or (base is not None and likely and self._is_multiple(base, buffer.dtype.bytes_for(self.width), True))
            )
        )

    def _is_multiple(self, expr: ir.Expr, power: int, likely: bool = False) -> bool:
        """At least as a proviso, if the user has promised it, or if only `_doubtful_parts` stand in the way."""
        if self.context.assume_multiple(expr, power):
            return True
        if self.context.known_at_launch(expr):
            return False
        promised = any(isinstance(node, ir.Load) and node.buffer.promise for node in ir.nodes(expr))
        if (tested := [expr] if promised else self._doubtful_parts(expr, power, likely)) is None:
            return False
        for part in tested:
            self._require(ir.equal(part % power, 0))
        return True

    def _doubtful_parts(self, expr: ir.Expr, power: int, addresses: bool) -> list[ir.Expr] | None:
        """Strides from memory, and perhaps addresses, that make it a multiple if they are. They nearly always are."""
        if self.context.assume_multiple(expr, power):
            return []
        if addresses and _may_be_an_address(expr):
            return [expr]
        match expr:
            case ir.Apply("add" | "sub" | "neg"):
                form = linear_form(simplify(expr))
                parts = [self._doubtful_parts(term * abs(n), power, addresses) for term, n in form.terms.items()]
                if form.constant % power == 0 and None not in parts:
                    return [part for own in parts for part in own or ()]
            case ir.Apply("cast", (operand,)) if operand.dtype.is_integer:
                return self._doubtful_parts(operand, power, addresses)
            case ir.Apply("mul", factors):
                if not any(map(self.context.known_at_launch, factors)):
                    strides = [factor for factor in factors if _may_be_loaded(factor)]
                    return strides if len(strides) == 1 else None
                if isinstance(factors[1], ir.Const):
                    return self._doubtful_parts(factors[0], power, False)
        return None

    def is_constant(self, condition: ir.Expr) -> bool:
        """If it is not, that it holds in every lane becomes a proviso."""
        if self.var not in condition.vars or self.slope(self.spread(condition)) == 0:
            return True
        lanes = range(self.width)
        match condition:
            case ir.Apply("lt" | "le", sides) if all(
                self.var not in side.vars or self.is_aligned_run(self.spread(side)) for side in sides
            ):
                lanes = range(0, self.width, self.width - 1)
        self.provided += [ir.substitute(condition, {self.var: self.var + lane}) for lane in lanes]
        return False

    def is_aligned_run(self, expr: ir.Expr) -> bool:
        """Whether it counts up by one from a multiple of the width. Such a run cannot wrap."""
        return self.slope(expr) == 1 and self._is_multiple(self.first(expr), self.width)

    def slope(self, expr: ir.Expr) -> int | None:
        """What each lane adds to the value, if that is a constant."""
        if self.lane not in expr.vars:
            return 0
        if expr not in self._slopes:
            for node in ir.nodes(expr, skip=lambda node: self.lane not in node.vars or node in self._slopes):
                self._slopes[node] = self._slope(node)
        return self._slopes[expr]

    def _slope(self, expr: ir.Expr) -> int | None:
        if expr is self.lane:
            return 1
        slopes = [slope for arg in expr.args if (slope := self.slope(arg)) is not None]
        if len(slopes) < len(expr.args):
            return None
        if not any(slopes):
            return 0
        match expr:
            case ir.Load(buffer) if buffer.promise == "contiguous" and slopes == [1]:
                for lane in range(1, self.width):
                    self._require(ir.equal(ir.substitute(expr, {self.lane: ir.Const(lane)}), self.first(expr) + lane))
                return 1
            case ir.Apply("add"):
                return sum(slopes)
            case ir.Apply("sub"):
                return slopes[0] - slopes[1]
            case ir.Apply("neg"):
                return -slopes[0]
            case ir.Apply("mul", (ir.Const(factor), _) | (_, ir.Const(factor))):
                return sum(slopes) * int(factor)
            case ir.Apply("mul", factors) if 0 in slopes and _is_one(factors[slopes.index(0)], self.context):
                return sum(slopes)
            case ir.Apply("cast", (operand,)) if expr.dtype.is_integer and self.is_aligned_run(operand):
                return 1
            case ir.Apply("select") if slopes[0] == 0 and slopes[1] == slopes[2]:
                return slopes[1]
            case ir.Apply("floordiv" | "floormod" | "truncdiv" | "truncmod" as op, (top, bottom)) if slopes[
                1
            ] == 0 and self._never_crosses(top, bottom):
                self._require(self.first(bottom) > 0)
                if op.startswith("trunc"):
                    self._require(self.first(top) >= 0)
                return int(op.endswith("mod"))
            case ir.Apply("lt" | "le" as op, (a, b)) if 0 in slopes:
                run, bound = (a, b) if slopes[0] else (b, a)
                if self._never_crosses(run, bound if (op == "lt") == (run is a) else bound + 1):
                    return 0
        return None

    def _never_crosses(self, run: ir.Expr, bound: ir.Expr) -> bool:
        return self.is_aligned_run(run) and self.context.assume_multiple(self.first(bound), self.width)

    def _require(self, condition: ir.Expr) -> None:
        if not self.context.assume(condition):
            self.provided.append(ir.substitute(condition, {self.start: self.var}))
