"""Where a statement runs: the conditions and loops around it, and the values of their variables that reach it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from tegula import ir
from tegula.deferred import np

if TYPE_CHECKING:
    from tegula.passes.tables import Table

_MOST_POINTS = 1 << 16


@dataclass(frozen=True)
class Guarded:
    """A statement, and what stands around it."""

    stmt: ir.Stmt
    conditions: tuple[ir.Expr, ...] = ()
    """Of the branches around it, and the bounds of the loops."""
    around: tuple[ir.Stmt, ...] = ()

    def inside(self, thread: ir.Var | None = None) -> Iterator[Guarded]:
        """This one and every statement in it, in program order."""
        yield self
        for block, holds in zip(ir.blocks(self.stmt), _conditions(self.stmt, thread), strict=False):
            conditions = (*self.conditions, *ir.conjuncts(holds))
            for stmt in block:
                yield from Guarded(stmt, conditions, (*self.around, self.stmt)).inside(thread)


def _conditions(stmt: ir.Stmt, thread: ir.Var | None) -> tuple[ir.Expr, ...]:
    match stmt:
        case ir.If(condition):
            return condition, ~condition
        case ir.For(var, start, stop, _, step):
            return ((start <= var) & (var < stop) & ir.equal((var - start) % step, 0),)
        case ir.While(condition):
            return (condition,)
        case ir.Threads(first, count) if thread is not None:
            return ((thread >= first) & (thread < first + count),)
    return (ir.TRUE,)


@dataclass(frozen=True)
class Points:
    """Values of some variables, as columns of one length."""

    values: Mapping[ir.Var, Table]
    count: int
    complete: bool
    """Whether none was left out to save time."""

    def knows(self, expr: ir.Expr) -> bool:
        from tegula.passes.tables import can_tabulate

        return can_tabulate(expr, self.values)

    def of(self, expr: ir.Expr) -> Table:
        from tegula.passes.tables import tabulate

        return np.broadcast_to(tabulate(expr, self.values), (self.count,))


def points(variables: Iterable[ir.Var], conditions: Sequence[ir.Expr] = ()) -> Points:
    """The values that pass those conditions which speak of nothing else. Of a long range, only both ends are taken."""
    ranges = {var: _values(var) for var in sorted(variables, key=lambda var: var.order)}
    lengths = {var: len(span[: _MOST_POINTS + 1]) for var, span in ranges.items()}
    complete = prod(lengths.values()) <= _MOST_POINTS
    while prod(lengths.values()) > _MOST_POINTS:
        lengths[max(lengths, key=lengths.__getitem__)] //= 2
    axes = (_ends(span, lengths[var]) for var, span in ranges.items())
    columns = (grid.ravel() for grid in np.meshgrid(*axes, indexing="ij"))
    every = Points(dict(zip(ranges, columns, strict=True)), prod(lengths.values()), complete)
    live = every.of(ir.all_of(filter(every.knows, conditions))) != 0
    return Points({var: column[live] for var, column in every.values.items()}, int(live.sum()), complete)


def _values(var: ir.Var) -> range:
    low, high, multiple = var.range
    return range(low + -low % (multiple or 1), high + 1, multiple or 1)


def _ends(span: range, count: int) -> Table:
    last = span[-(count // 2) :] if count > 1 else ()
    return np.array([*span[: count - len(last)], *last], np.int64)


def numbered(columns: Sequence[Table]) -> Table:
    """For each row of some columns, a small number that equal rows share."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        distinct, digits = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(distinct) + digits, return_inverse=True)[1]
    return numbers
