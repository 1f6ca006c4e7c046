"""Work out a tree of choices from its leaves up, as in a table of 4-bit codes.

The C compiler makes branches of nested `?:`, in which a warp's lanes go their own ways one after the other.
"""

from __future__ import annotations

from dataclasses import replace

from tegula import ir

_LEAST_NESTED = 3


def without_branching_choices(kernel: ir.Kernel) -> ir.Kernel:
    """For thread-level code, once nothing will put named values back in their places."""
    return replace(kernel, body=ir.transform(kernel.body, _with_named_choices))


def _is_choice(node: ir.Expr) -> bool:
    return isinstance(node, ir.Apply) and node.op == "select"


def _is_register(load: ir.Load) -> bool:
    if load.buffer.scope is not ir.Scope.LOCAL:
        return False
    return all(index.range.within(0, n - 1) for index, n in zip(load.args, load.buffer.extents, strict=True))


def _with_named_choices(stmt: ir.Stmt) -> ir.Block:
    if not isinstance(stmt, ir.Let | ir.Store):
        return (stmt,)
    nodes = list(ir.nodes(stmt.value))
    nested = {arm for node in filter(_is_choice, nodes) for arm in node.args[1:] if _is_choice(arm)}
    if len(nested) < _LEAST_NESTED or not all(_is_register(node) for node in nodes if isinstance(node, ir.Load)):
        return (stmt,)
    if 2 * len({node.args[0] for node in nested}) > len(nested):  # in a search, a branch saves comparisons
        return (stmt,)
    b, named = ir.Builder(stmt.loc), dict[ir.Expr, ir.Expr]()
    for node in (node for node in nodes if node in nested):
        named[node] = b.let("choice", ir.substitute(node, named))
    return *b.finish(), replace(stmt, value=ir.substitute(stmt.value, named))
