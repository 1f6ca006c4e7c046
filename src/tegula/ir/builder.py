"""Building blocks of statements in program order. Front ends and lowering passes share it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import gcd
from typing import Any

from tegula.errors import NOWHERE, InternalError, Loc
from tegula.ir.buffer import Buffer, Region, Scope, allocate
from tegula.ir.evaluate import Number
from tegula.ir.expr import FALSE, TRUE, Address, Const, Expr, Var, as_expr, cast
from tegula.ir.ranges import Range
from tegula.ir.stmt import Block, Call, For, If, Let, Parallel, Stmt, Store, Threads, While
from tegula.ir.types import INT32, DType


def index_var(name: str, extent: Expr | int) -> Var:
    """A variable that runs from zero to just below `extent`."""
    stop = as_expr(extent)
    return Var(name, stop.dtype, Range(0, max(stop.range.high - 1, 0)))


def loop_var(name: str, start: Expr, stop: Expr, step: Expr) -> Var:
    """A variable that knows what a loop's bounds say about it."""
    low, multiple = start.range.low, gcd(start.range.multiple, step.range.multiple) or 1
    high = (stop.range.high - 1) // multiple * multiple
    return Var(name, start.dtype, Range(low, max(low, high), multiple))


class Builder:
    """Collects statements, and gives each the current location."""

    def __init__(self, loc: Loc = NOWHERE) -> None:
        self.loc = loc
        self._open: list[list[Stmt]] = [[]]

    def finish(self) -> Block:
        return tuple(self._open[0])

    def emit(self, *stmts: Stmt) -> None:
        self._open[-1] += [replace(stmt, loc=self.loc) if stmt.loc is NOWHERE else stmt for stmt in stmts]

    @contextmanager
    def block(self) -> Iterator[list[Stmt]]:
        """Divert what is emitted into a list, for the caller to place."""
        self._open.append([])
        try:
            yield self._open[-1]
        finally:
            self._open.pop()

    def allocate(self, name: str, dtype: DType, shape: Sequence[int] = (), scope: Scope = Scope.LOCAL) -> Buffer:
        return allocate(name, dtype, shape, scope, self.loc)

    def let(self, name: str, value: Expr) -> Var:
        var = Var(name, value.dtype, value.range)
        self.emit(Let(var, value))
        return var

    def snapshot(self, name: str, value: Expr) -> Expr:
        """An expression that keeps the value which this one has now, whatever is written later."""
        return self.let(name, value) if value.reads_memory else value

    def store(self, target: Address, value: Expr | Number) -> None:
        self.emit(Store(target, cast(value, target.buffer.dtype)))

    def call(self, name: str, *args: Expr | int, params: Sequence[int | str] = ()) -> None:
        self.emit(Call(name, tuple(map(as_expr, args)), tuple(params)))

    def call_for(self, dtype: DType, name: str, *args: Expr | int, params: Sequence[int | str] = ()) -> Var:
        """Call an intrinsic that gives a value."""
        result = Var(name, dtype)
        self.emit(Call(name, tuple(map(as_expr, args)), tuple(params), result))
        return result

    def fill(self, region: Region, value: Expr | Number) -> None:
        with self.parallel(region.shape) as coords:
            self.store(region.at(*coords), value)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """An `If` with no other branch, left out where the condition is a constant."""
        loc = self.loc
        with self.block() as body:
            yield
        if condition is TRUE:
            self.emit(*body)
        elif condition is not FALSE and body:
            self.emit(If(condition, tuple(body), loc=loc))

    @contextmanager
    def if_(self, condition: Expr) -> Iterator[None]:
        """An `If` that `else_` may follow."""
        loc = self.loc
        with self.block() as body:
            yield
        self.emit(If(condition, tuple(body), loc=loc))

    @contextmanager
    def else_(self) -> Iterator[None]:
        branch = self._open[-1].pop()
        if not isinstance(branch, If):
            raise InternalError("else_ must directly follow if_")
        with self.block() as body:
            yield
        self.emit(replace(branch, otherwise=tuple(body)))

    @contextmanager
    def for_(
        self, name: str, stop: Expr | int, *, start: Expr | int = 0, step: Expr | int = 1, **hints: Any
    ) -> Iterator[Var]:
        """A `For`, with the given hints. Its bounds are evaluated once, and its step must be positive."""
        loc, bounds = self.loc, [as_expr(bound) for bound in (start, stop, step)]
        dtype = max([INT32, *(bound.dtype for bound in bounds)], key=lambda dtype: dtype.bits)
        first, last, stride = (self.snapshot(f"{name}_bound", cast(bound, dtype)) for bound in bounds)
        var = loop_var(name, first, last, stride)
        with self.block() as body:
            yield var
        self.emit(For(var, first, last, tuple(body), stride, **hints, loc=loc))

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[Expr]:
        """A loop for the C compiler to unroll, so that it can index registers. A single trip needs no loop."""
        if count == 1:
            yield Const(0)
        else:
            with self.for_(name, count, unroll=True) as var:
                yield var

    @contextmanager
    def while_(self, condition: Expr) -> Iterator[None]:
        loc = self.loc
        with self.block() as body:
            yield
        self.emit(While(condition, tuple(body), loc=loc))

    @contextmanager
    def threads(self, first: int, count: int) -> Iterator[None]:
        loc = self.loc
        with self.block() as body:
            yield
        self.emit(Threads(first, count, tuple(body), loc=loc))

    @contextmanager
    def parallel(self, shape: Sequence[int], names: Sequence[str] = "ijklmnopq") -> Iterator[tuple[Var, ...]]:
        loc = self.loc
        coords = tuple(index_var(name, extent) for name, extent in zip(names, shape, strict=False))
        with self.block() as body:
            yield coords
        if all(shape):
            self.emit(Parallel(coords, tuple(shape), tuple(body), loc=loc))
