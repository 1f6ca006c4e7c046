"""Visiting and replacing a function's calls of C++, which libraries use as markers.

Of TVM's statements, these calls alone have a counterpart here. A visitor that tests for another kind is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tegula import ir
from tegula.tilelang.frontend.functions import Body
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.values import PrimExpr, describe, wrap

__all__ = ["Call", "Evaluate", "StringImm", "ir_transform", "post_order_visit"]

Visitor = Callable[[Any], Any]


@dataclass(frozen=True)
class StringImm:
    """The name in a call."""

    value: str


@dataclass(frozen=True, eq=False)
class Call:
    """A call of C++: its name, and then its arguments."""

    args: tuple[Any, ...]
    stmt: ir.Extern


@dataclass(frozen=True, eq=False)
class Evaluate:
    """A statement that makes a call or, given any other value, does nothing."""

    value: Any


def _node(call: ir.Extern) -> Call:
    return Call((StringImm(call.name), *map(wrap, call.args)), call)


def _program(body: Any) -> ir.Program:
    if not isinstance(body, Body):
        raise KernelError(f"only a function's whole body can be visited, not {describe(body)}")
    return body.program


def post_order_visit(stmt: Body, fvisit: Visitor) -> None:
    """Show a function each call, and then the statement that makes it if its result is not used."""
    for inner in ir.walk(each for kernel in _program(stmt).kernels for each in kernel.body):
        if isinstance(inner, ir.Extern):
            fvisit(call := _node(inner))
            if inner.result is None:
                fvisit(Evaluate(call))


def ir_transform(
    stmt: Body, preorder: Visitor | None, postorder: Visitor | None, only_enable: Sequence[str] | None = None
) -> Body:
    """The body without the calls for which a function gives a statement that does nothing."""
    kinds = {name.rpartition(".")[2] for name in only_enable or ("Call", "Evaluate")}
    if others := kinds - {"Call", "Evaluate"}:
        raise KernelError(f"ir_transform cannot visit {min(others)}, which is one of TVM's internals")

    def visited(node: Any, function: Visitor | None) -> Any:
        return function(node) if function and type(node).__name__ in kinds else None

    def rule(old: ir.Stmt) -> ir.Stmt | ir.Block:
        if not isinstance(old, ir.Extern):
            return old
        call = _node(old)
        steps: list[tuple[Any, Visitor | None]] = [(call, preorder), (call, postorder)]
        if old.result is None:
            steps = [(whole := Evaluate(call), preorder), *steps, (whole, postorder)]
        for node, function in steps:
            if (new := visited(node, function)) is None or new is node:
                continue
            if isinstance(node, Evaluate) and isinstance(new, Evaluate) and isinstance(new.value, PrimExpr | int):
                return ()
            raise KernelError(f"ir_transform can drop the call of {old.name}, but cannot replace it", loc=old.loc)
        return old

    program = _program(stmt)
    return Body(replace(program, kernels=tuple(replace(k, body=ir.transform(k.body, rule)) for k in program.kernels)))
