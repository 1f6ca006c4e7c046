"""Branches and loops of the kernel, as rewritten code runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from tegula import ir
from tegula.frontend import observe
from tegula.tilelang.frontend.buffers import Buffer
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import PrimExpr, is_scalar, promoted, truth, wrap
from tegula.tilelang.frontend.vectors import HasLanes, lanewise


class Loop:
    """What `T.serial` and its kin give: a loop of the kernel, for `for` or `with` to enter."""

    def __init__(self, manager: AbstractContextManager[Any]) -> None:
        self.manager = manager

    def __iter__(self) -> Iterator[Any]:
        raise KernelError("a loop of the kernel cannot run in plain Python", "mark this function with @T.macro")

    def __enter__(self) -> Any:
        return self.manager.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self.manager.__exit__(*error)


class ThreadBinding(Loop):
    """A loop over threads, which an assignment may also enter, for the rest of the block."""


def decide(value: Any) -> bool | ir.Expr:
    """A condition: settled now, or left to the kernel."""
    if not isinstance(value, PrimExpr | Buffer | HasLanes):
        return bool(observe.current.get().tested(value))
    condition = truth(value)
    return bool(condition.value) if isinstance(condition, ir.Const) else condition


class Branch(ExitStack):
    """An `if` statement. A condition of the kernel runs both arms, each into its own block."""

    def __init__(self, condition: Any) -> None:
        super().__init__()
        self.condition = decide(condition)

    def _open(self, arm: AbstractContextManager[None], holds: ir.Expr) -> bool:
        self.enter_context(arm)
        self.enter_context(current().nest("branch")).condition = holds
        return True

    def then(self) -> bool:
        if isinstance(self.condition, bool):
            return self.condition
        return self._open(current().if_(self.condition), self.condition)

    def otherwise(self) -> bool:
        if isinstance(self.condition, bool):
            return not self.condition
        self.close()
        return self._open(current().else_(), ~self.condition)


def _captured(compute: Callable[[], Any]) -> tuple[Any, list[ir.Stmt]]:
    trace = current()
    with trace.block() as body, trace.nest("branch"):
        return compute(), body


def choose(condition: ir.Expr, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The value of one of two arms. The other has no effect."""
    (a, a_body), (b, b_body) = _captured(if_true), _captured(if_false)
    if not all(is_scalar(arm) or isinstance(arm, HasLanes) for arm in (a, b)):
        raise KernelError("a condition of the kernel can only choose between numbers", "use an `if` statement")
    if not a_body and not b_body:
        return select(condition, a, b)
    trace, (a, b) = current(), promoted(a, b)
    result = trace.allocate("chosen", a.dtype).at()
    with trace.if_(condition):
        trace.emit(*a_body, ir.Store(result, a))
    with trace.else_():
        trace.emit(*b_body, ir.Store(result, b))
    return wrap(trace.let("chosen", result.load))


@lanewise
def select(condition: Any, if_true: Any, if_false: Any) -> PrimExpr:
    """One of two values. Only the chosen one reads memory."""
    return wrap(ir.select(truth(condition), *promoted(if_true, if_false)))


def logical(op: str, first: ir.Expr, second: Callable[[], Any]) -> PrimExpr:
    """`and` or `or`, which reads its second operand only where the first does not settle it."""

    def operand() -> PrimExpr:
        return wrap(ir.as_expr(decide(second())))

    value, body = _captured(operand)
    if not body and not value.expr.reads_memory:
        return wrap(ir.apply(op, first, value.expr))

    def replayed() -> Any:
        current().emit(*body)
        return value

    result: PrimExpr = choose(first, replayed, lambda: False) if op == "and" else choose(first, lambda: True, replayed)
    return result


def _refuse_else(has_else: bool) -> None:
    if has_else:
        raise KernelError("a loop of the kernel cannot have an `else` clause", "keep a flag in a T.alloc_var")


def for_loop(source: Any, has_else: bool) -> Iterator[Any]:
    """The trips to run while tracing: one for a loop of the kernel, and all of them for a Python iterable."""
    if isinstance(source, Loop):
        _refuse_else(has_else)
        with source.manager as indices:
            yield indices
    elif isinstance(source, PrimExpr):
        raise KernelError(f"cannot loop over the scalar `{source}`", "use T.serial")
    else:
        with current().nest("python loop"):
            yield from current().unrolling.trips(observe.current.get().iterated(source))


def while_loop(test: Callable[[], Any], literal: bool, has_else: bool) -> Iterator[Any]:
    """As `for_loop`. `while True` is a loop of the kernel, since only a `break` can end it."""
    trace = current()
    condition, setup = _captured(lambda: decide(test()))
    if isinstance(condition, bool) and not (literal and condition):
        with trace.nest("python loop"):
            yield from trace.unrolling.trips(iter(lambda: bool(observe.current.get().tested(test())), False))
        return
    _refuse_else(has_else)
    loc = trace.loc
    with trace.block() as body, trace.nest("loop"):
        if setup:
            trace.emit(*setup, ir.If(~ir.as_expr(condition), (ir.Break(loc=loc),)))
        yield None
    going = ir.TRUE if setup else ir.as_expr(condition)
    if not going.reads_memory and not any(isinstance(stmt, ir.Break | ir.Return) for stmt in ir.walk(body)):
        raise KernelError("nothing in this loop can change its condition", "keep its counter in a T.alloc_var")
    trace.emit(ir.While(going, tuple(body), loc=loc))


def jump(kind: str) -> bool:
    """`break` or `continue`. Gives whether Python itself is to jump."""
    trace = current()
    inside: list[str] = []
    for nest in reversed(trace.nests):
        if nest.kind == "python loop":
            if inside:
                hint = "make the loop T.serial or T.unroll"
                raise KernelError(f"`{kind}` under a condition of the kernel cannot leave a Python loop", hint)
            return True
        if nest.kind == "parallel" and kind == "break":
            raise KernelError("the trips of T.Parallel have no order, so `break` cannot end it", "use `if` or T.serial")
        if nest.kind in ("loop", "parallel"):
            trace.emit(ir.Break() if kind == "break" else ir.Continue())
            return False
        inside.append(nest.kind)
    raise KernelError(f"`{kind}` is outside a loop")


def thread_return() -> None:
    """End the threads that get here."""
    current().collective("a return")
    current().emit(ir.Return())
