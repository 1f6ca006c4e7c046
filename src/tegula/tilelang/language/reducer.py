"""Reducers: fragments into whose elements many trips of a parallel loop may combine values.

Each trip combines into an element of its own in a larger fragment, which is reduced when the loop ends.
"""

from __future__ import annotations

from math import prod
from typing import Any, cast

from tegula import ir
from tegula.tilelang.frontend import tiles
from tegula.tilelang.frontend.buffers import Buffer, BufferLoad, Indices
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import Nest, current
from tegula.tilelang.frontend.values import describe, expr_of
from tegula.tilelang.language.allocate import alloc_fragment
from tegula.tilelang.language.copy_op import fill
from tegula.tilelang.language.reduce_op import Monoid

__all__ = ["alloc_reducer", "finalize_reducer", "reducer_init", "reducer_update"]

_MOST_CHOICES = 8
"""If a trip may update any of more elements than this, it does so by an atomic in shared memory."""


class Reducer(Buffer):
    """A fragment that gathers updates from the time when it is set until `finalize_reducer`."""

    def __init__(self, fragment: Buffer, monoid: Monoid) -> None:
        super().__init__(fragment.storage, fragment.dtype, fragment.scope())
        self.monoid = monoid
        self.is_gathering = False

    def filled(self) -> None:
        self.is_gathering = True

    def _increment(self, value: ir.Expr, own: ir.Expr) -> ir.Expr | None:
        """What an assignment such as `total[i] += x` or `peak[i] = T.max(peak[i], x)` brings in."""
        match value:
            case ir.Apply("cast", (inner,)):
                return self._increment(inner, own)
            case ir.Apply(op, (a, b)) if op == self.monoid.op or (op, self.monoid.op) == ("sub", "add"):
                for kept, other in ((a, b), (b, a)) if op != "sub" else ((a, -b),):
                    if kept is ir.cast(own, kept.dtype):
                        return other
                    if (rest := self._increment(kept, own)) is not None:
                        return ir.apply(self.monoid.op, ir.cast(rest, other.dtype), other)
        return None

    def store(self, indices: Indices, value: Any) -> None:
        new, old = expr_of(value), self.load(indices)
        if self.is_gathering and (increment := self._increment(new, old)) is not None:
            self.update(indices, increment)
        else:
            self.is_gathering |= old not in set(ir.nodes(new))
            super().store(indices, value)

    def update(self, indices: Indices, value: ir.Expr) -> None:
        trace, monoid = current(), self.monoid.widened
        if not trace.parallel_nests:
            raise KernelError(f"the reducer {self.name} can only be updated inside a T.Parallel loop")
        outermost = trace.parallel_nests[0]
        trips = [var for nest in trace.parallel_nests for var in nest.vars]
        outside = {var for nest in trace.nests[: trace.nests.index(outermost)] for var in nest.vars}
        # An index is a trip's own coordinate, or the same for the whole loop, or else takes an axis of its own.
        axes: list[int | None] = []
        coords: list[ir.Expr] = list(trips)
        shape = [var.range.high + 1 for var in trips]
        for index, extent in zip(indices, self.storage.extents, strict=True):
            if isinstance(index, ir.Var) and index in trips and trips.index(index) not in axes:
                axes.append(trips.index(index))
            elif index.vars <= outside and not index.reads_memory:
                axes.append(None)
            else:
                axes.append(len(coords))
                coords.append(index)
                shape.append(extent)
        if prod(shape[len(trips) :]) > _MOST_CHOICES:
            self._update_in_shared_memory(indices, ir.cast(value, monoid.dtype), outermost)
            return
        partial = trace.allocate(f"{self.name}_partial", monoid.dtype, shape, ir.Scope.FRAGMENT)
        trace.store(partial.at(*coords), monoid(partial[tuple(coords)], ir.cast(value, monoid.dtype)))
        with trace.block() as before:
            # Adding to a negative zero changes nothing, so that the C compiler drops the addition.
            trace.fill(partial.region, -0.0 if monoid.op == "add" else monoid.identity)
        with trace.block() as after:
            self._gather(partial, indices, axes)
        outermost.before += before
        outermost.after += after

    def _update_in_shared_memory(self, indices: Indices, value: ir.Expr, loop: Nest) -> None:
        trace, monoid, extents = current(), self.monoid.widened, self.storage.extents
        gathered = trace.allocate(f"{self.name}_gathered", monoid.dtype, extents, ir.Scope.SHARED)
        counts = ~ir.apply("isnan", value) if monoid.op == "max" and value.dtype.is_float else ir.TRUE
        trace.emit(ir.Atomic(cast(ir.AtomicOp, monoid.op), gathered.at(*indices), (value,), mask=counts, reach="cta"))
        with trace.block() as before:
            trace.fill(gathered.region, monoid.identity)
        with trace.block() as after, trace.parallel(extents) as coords:
            self._join(coords, gathered[coords])
        loop.before += before
        loop.after += after

    def _gather(self, partial: ir.Buffer, indices: Indices, axes: list[int | None]) -> None:
        trace, kept = current(), sorted(axis for axis in axes if axis is not None)
        for axis in reversed(range(len(partial.shape))):
            if axis not in kept:
                shape = partial.extents[:axis] + partial.extents[axis + 1 :]
                smaller = trace.allocate(partial.name, partial.dtype, shape, ir.Scope.FRAGMENT)
                trace.emit(ir.Reduce((partial,), (smaller,), axis, self.monoid.widened.combiner))
                partial = smaller
        with trace.parallel(partial.extents) as coords:
            place = [
                index if axis is None else coords[kept.index(axis)] for index, axis in zip(indices, axes, strict=True)
            ]
            self._join(tuple(place), partial[coords])

    def _join(self, place: Indices, total: ir.Expr) -> None:
        current().store(self.storage.at(*place), self.monoid.widened(ir.cast(self.storage[place], total.dtype), total))


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Reducer:
    """A fragment that gathers sums, maxima, minima or bitwise combinations from parallel loops."""
    fragment = alloc_fragment(shape, dtype)
    return Reducer(fragment, Monoid.named(op, fragment.dtype.element))


def _reducer(operand: Any) -> Reducer:
    buffer = getattr(operand, "buffer", operand)
    if not isinstance(buffer, Reducer):
        raise KernelError(f"expected a reducer, not {describe(operand)}", "allocate it with T.alloc_reducer")
    return buffer


def reducer_init(reducer: Any, init: Any = None) -> None:
    """Start gathering, from `init` or from nothing."""
    fill(reducer, _reducer(reducer).monoid.identity if init is None else init)


def reducer_update(target: BufferLoad, value: Any) -> None:
    """Combine a value into an element of a reducer."""
    reducer = _reducer(target)
    if not reducer.is_gathering:
        raise KernelError(f"{reducer.name} is updated before T.reducer_init")
    reducer.update(target.place, expr_of(value, reducer.monoid.dtype))


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None) -> None:
    """Make the results readable: in `dst`, or else in the reducer itself."""
    _reducer(reducer).is_gathering = False
    if dst is not None:
        tiles.move(*tiles.paired(reducer, dst, "T.finalize_reducer"))
