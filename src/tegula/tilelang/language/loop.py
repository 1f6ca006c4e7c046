"""Loops, and the other control flow that has a name in the language."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import prod
from typing import Any

from tegula import ir
from tegula.ir.simplify import simplify
from tegula.tilelang.frontend import control, loops
from tegula.tilelang.frontend.buffers import unflatten
from tegula.tilelang.frontend.control import Loop, thread_return
from tegula.tilelang.frontend.loops import serial
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import constant, index_of, truth, wrap
from tegula.tilelang.layout.fragment import arranger

__all__ = [
    "Else", "If", "Parallel", "Persistent", "Pipelined", "Serial", "Then", "Unroll", "Vectorized", "While", "grid",
    "loop_break", "parallel", "serial", "thread_return", "unroll", "vectorized",
]  # fmt: skip


@contextmanager
def _indices(manager: AbstractContextManager[Sequence[ir.Expr]]) -> Iterator[Any]:
    with manager as coords:
        yield wrap(coords[0]) if len(coords) == 1 else list(map(wrap, coords))


def Parallel(
    *extents: Any,
    coalesced_width: Any = None,
    loop_layout: Any = None,
    prefer_async: Any = None,
    annotations: Any = None,
) -> Loop:
    """A loop over a shape whose trips are independent, and are shared among the block's threads."""
    sizes = [simplify(index_of(extent)) for extent in extents]
    return Loop(_indices(loops.parallel(sizes, arranger(loop_layout, annotations))))


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: Any = 0,
    order: Any = None,
    stage: Sequence[int] | None = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
) -> Loop:
    """A serial loop that keeps the loads of `num_stages` trips in flight. The compiler chooses the order."""
    stages = constant(num_stages or 0, "num_stages") or max(stage or [-1]) + 1
    return Loop(loops.counted(start, stop, None, stages=max(stages, 0)))


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> Loop:
    """A serial loop to unroll. With `unroll_factor`, how far is left to the C compiler."""
    return Loop(loops.counted(start, stop, step, unroll=None if unroll_factor else True))


@contextmanager
def _vectorized(start: Any, stop: Any) -> Iterator[Any]:
    trace = current()
    with trace.block() as body, loops.counted(start, stop, None) as index:
        yield index
    trace.emit(*map(loops.vectorized_if_independent, body))


def vectorized(start: Any, stop: Any = None, *, annotations: Any = None) -> Loop:
    """A loop of one thread that uses wide accesses where it can."""
    return Loop(_vectorized(start, stop))


def grid(*extents: Any) -> Loop:
    """Nested serial loops."""
    return Loop(_indices(loops.nested(list(map(index_of, extents)))))


Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, serial


@contextmanager
def _persistent(
    domain: list[ir.Expr], workers: ir.Expr, worker: ir.Expr, group_size: ir.Expr
) -> Iterator[list[ir.Expr]]:
    trace = current()
    *outer, last = domain
    width = simplify(ir.maximum(ir.minimum(group_size, last), 1))
    shape = [simplify(ir.ceildiv(last, width)), *outer, width]
    with loops.counted(0, ir.ceildiv(prod(shape[1:], start=shape[0]) - worker, workers), None) as wave:
        wave.expr.name = "wave"
        band, *coords, within = unflatten(wave.expr * workers + worker, shape)
        column = band * width + within
        with trace.when(ir.TRUE if simplify(last % width) is ir.ZERO else column < last):
            yield [*coords, column]


def Persistent(domain: Sequence[Any], wave_size: Any, index: Any, group_size: Any = 8) -> Loop:
    """The points of a domain that fall to worker `index` of `wave_size`, in bands along the last axis."""
    extents = list(map(index_of, domain))
    return Loop(_indices(_persistent(extents, index_of(wave_size), index_of(index), index_of(group_size))))


def loop_break() -> None:
    """`break`, for code that is not rewritten."""
    if control.jump("break"):
        raise KernelError("T.loop_break cannot leave a Python loop", "use `break`")


@contextmanager
def If(condition: Any) -> Iterator[None]:
    """A branch whose arms are `with T.Then()` and `with T.Else()`."""
    conditions = current().conditions
    conditions.append(truth(condition))
    yield
    conditions.pop()


@contextmanager
def Then() -> Iterator[None]:
    """The arm of `T.If` for a true condition."""
    with current().if_(current().conditions[-1]), current().nest("branch"):
        yield


@contextmanager
def Else() -> Iterator[None]:
    """The arm of `T.If` for a false condition. It follows `T.Then`."""
    with current().else_(), current().nest("branch"):
        yield


@contextmanager
def While(condition: Any) -> Iterator[None]:
    """`while`, for code that is not rewritten."""
    with current().while_(truth(condition)), current().nest("loop"):
        yield
