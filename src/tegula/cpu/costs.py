"""What the CPU's passes know of the cost of things."""

from __future__ import annotations

from math import prod

from tegula import ir
from tegula.codegen.memory import flat_index
from tegula.ir.simplify import linear_form

CACHE_LINE = 64
USUAL_TRIPS = 16
"""The guess for a loop whose bounds are not constants."""
_CALLS = {"tg_product": 16384, "tg_transpose": 256}
_ELEMENTARY = ("exp", "log", "sin", "cos", "tan", "erf", "pow")
_ELEMENTARY_WORK = 16


def work(block: ir.Block) -> int:
    """Roughly how many operations on single elements some statements do."""
    return sum(_trips(stmt) * max(map(work, ir.blocks(stmt)), default=_own_work(stmt)) for stmt in block)


def may_be_long(loop: ir.For | ir.While) -> bool:
    """Whether a loop may run for longer than a few milliseconds."""
    if isinstance(loop, ir.While):
        return True
    return (loop.stop.range.high - loop.start.range.low) // max(loop.step.range.low, 1) * work(loop.body) > 1 << 22


def _trips(stmt: ir.Stmt) -> int:
    match stmt:
        case ir.Parallel(_, shape):
            return prod(shape)
        case ir.For(_, start, stop, _, step):
            most = max(stop.range.high - start.range.low, 0) // max(step.range.low, 1)
            return most if isinstance(stop, ir.Const) or most <= 1 << 20 else USUAL_TRIPS
    return USUAL_TRIPS if isinstance(stmt, ir.While) else 1


def _own_work(stmt: ir.Stmt) -> int:
    if isinstance(stmt, ir.Extern):
        return next((cost for name, cost in _CALLS.items() if stmt.name.startswith(name)), 1)
    parts = ir.nodes(*ir.expressions(stmt))
    ops = [node.op for node in parts if isinstance(node, ir.Apply) and node.dtype.is_float]
    return 1 + sum(_ELEMENTARY_WORK if op.removeprefix("fast_").startswith(_ELEMENTARY) else 1 for op in ops)


def is_contiguous(access: ir.Access, var: ir.Var) -> bool:
    """Whether an access usually moves on by one element when a variable goes up by one."""
    return var in access.vars and _steps_by_one(flat_index(access), var)


def _steps_by_one(index: ir.Expr, var: ir.Var) -> bool:
    moving = [(term, factor) for term, factor in linear_form(index).terms.items() if var in term.vars]
    match moving:
        case [(ir.Apply("cast" | "floormod" | "truncmod", (operand, *_)), 1)] if operand.dtype.is_integer:
            return _steps_by_one(operand, var)
    return moving == [(var, 1)]
