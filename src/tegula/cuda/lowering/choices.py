"""Work out the arms of a choice before it is made, as in a masked update or a table of 4-bit codes.

The C compiler makes a branch of a `?:` with a long arm. A warp's lanes then go their own ways one after the other,
and a thread's elements can no longer hide each other's latencies.
"""

from __future__ import annotations

from dataclasses import replace

from tegula import ir

_LEAST_NESTED = 3
_SHORT, _LONGEST = 7, 48
"""Instructions. The C compiler keeps a short arm inline by itself, and one past the longest is worth skipping."""
_APPROXIMATED = 4
_SINGLE = "add sub mul neg abs min max shl shr and or xor not lt le eq ne select cast bitcast fma copysign isnan"
_FEW = "div fast_div sqrt rsqrt exp exp2 floor ceil trunc rint isinf isfinite floordiv floormod truncdiv truncmod"
_SOME = "log log2 log10 log1p expm1 exp10 erf tanh"
_INSTRUCTIONS = {op: count for ops, count in ((_SINGLE, 1), (_FEW, 8), (_SOME, 24)) for op in ops.split()}


def without_branching_choices(kernel: ir.Kernel) -> ir.Kernel:
    """For thread-level code, once nothing will put named values back in their places."""
    return replace(kernel, body=ir.transform(kernel.body, _with_named_arms))


def _with_named_arms(stmt: ir.Stmt) -> ir.Block:
    if not isinstance(stmt, ir.Let | ir.Store | ir.Call):
        return (stmt,)
    nodes = list(ir.nodes(*(value for value in ir.expressions(stmt) if not isinstance(value, ir.Address))))
    choices = list(filter(_is_choice, nodes))
    arms = _in_a_tree(choices, nodes) | _long_arms(choices)
    b, named = ir.Builder(stmt.loc), dict[ir.Expr, ir.Expr]()
    for node in (node for node in nodes if node in arms):
        named[node] = b.let("choice", ir.substitute(node, named))
    return (*b.finish(), *ir.substitute_in((stmt,), named)) if named else (stmt,)


def _is_choice(node: ir.Expr) -> bool:
    return isinstance(node, ir.Apply) and node.op == "select"


def _is_register(load: ir.Load) -> bool:
    if load.buffer.scope is not ir.Scope.LOCAL:
        return False
    return all(index.range.within(0, n - 1) for index, n in zip(load.args, load.buffer.extents, strict=True))


def _in_a_tree(choices: list[ir.Expr], nodes: list[ir.Expr]) -> set[ir.Expr]:
    """The inner choices of a tree, unless it is a search, in which a branch saves comparisons."""
    nested = {arm for choice in choices for arm in choice.args[1:] if _is_choice(arm)}
    if len(nested) < _LEAST_NESTED or not all(_is_register(node) for node in nodes if isinstance(node, ir.Load)):
        return set()
    return set() if 2 * len({node.args[0] for node in nested}) > len(nested) else nested


def _long_arms(choices: list[ir.Expr]) -> set[ir.Expr]:
    """Between two long arms a test of integers keeps its branch: it tells places apart, so most warps take one way."""
    found, skipped = set[ir.Expr](), list[ir.Expr]()
    for choice in choices:
        condition, *arms = choice.args
        long = {arm: count for arm in arms if arm.dtype.is_float and (count := _instructions(arm)) > _SHORT}
        by_place = len(long) == 2 and not any(node.dtype.is_float for node in ir.nodes(condition))
        found.update(long)
        skipped += [arm for arm, count in long.items() if by_place or count > _LONGEST]
    return found.difference(ir.nodes(*skipped))


def _instructions(arm: ir.Expr) -> int:
    """Roughly, and only up to just past the longest. An arm that goes to memory has to wait for its choice."""
    total = 0
    for node in ir.nodes(arm, skip=lambda node: isinstance(node, ir.Load) and _is_register(node)):
        if isinstance(node, ir.Apply):
            total += _INSTRUCTIONS.get(node.op, _APPROXIMATED if node.op.startswith("fast_") else _LONGEST + 1)
        if isinstance(node, ir.Load) or total > _LONGEST:
            return _LONGEST + 1
    return total
