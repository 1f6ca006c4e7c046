"""Carry alignment through variables: what a loop or a branch assigns, and tiles of offsets.

An expression knows its divisors, but a variable that is assigned in several places knows none. Here each is first
taken to be a multiple of 16, and then lowered until every value that it is given bears that out.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tegula import ir
from tegula.passes.context import Context
from tegula.passes.rebind import substitute_everywhere

_WANTED = 16
"""The most elements that one access moves."""

_Variable = ir.Var | ir.Buffer


def infer_alignment(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    values = _values_behind_addresses(kernel.body)
    if all(isinstance(variable, ir.Var) for variable in values):
        return kernel
    powers = dict.fromkeys(values, _WANTED)
    refined = {variable: _refined(variable, _WANTED) for variable in values}

    def resolved(node: ir.Expr) -> ir.Expr:
        new = refined.get(node.buffer if isinstance(node, ir.Load) else node)  # type: ignore[arg-type]
        return node if new is None else new if isinstance(new, ir.Var) else new[node.args]

    def power_of(value: ir.Expr) -> int:
        value = ir.rewrite(value, resolved)
        known = value.range.multiple & -value.range.multiple
        return _WANTED if context.assume_multiple(value, _WANTED) else known

    changed = True
    while changed:
        changed = False
        for variable, given in values.items():
            if powers[variable] > 1 and (power := min(map(power_of, given))) < powers[variable]:
                powers[variable], refined[variable], changed = power, _refined(variable, power), True
    names = {old: new for old, new in refined.items() if isinstance(new, ir.Var) and new is not old}
    buffers = {old: new for old, new in refined.items() if isinstance(new, ir.Buffer) and new is not old}
    body = substitute_everywhere(ir.replace_buffers(kernel.body, buffers), names)  # type: ignore[arg-type]
    body = ir.transform(body, lambda s: replace(s, var=names.get(s.var, s.var)) if isinstance(s, ir.Let) else s)
    return replace(kernel, body=body)


def _refined(variable: _Variable, power: int) -> _Variable:
    if isinstance(variable, ir.Buffer):
        return replace(variable, multiple=power) if power > variable.multiple else variable
    low, high, multiple = variable.range
    if multiple % power == 0 or low + -low % power > high:
        return variable
    return ir.Var(variable.name, variable.dtype, ir.Range(low + -low % power, high - high % power, power))


def _values_behind_addresses(body: ir.Block) -> dict[_Variable, list[ir.Expr]]:
    """The integer variables on which an access to global memory depends, each with all that is assigned to it."""
    given: dict[_Variable, list[ir.Expr]] = defaultdict(list)
    unknown: set[_Variable] = set(ir.pinned_buffers(body))
    pending: list[ir.Expr] = []
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Let | ir.Store):
            given[stmt.var if isinstance(stmt, ir.Let) else stmt.target.buffer].append(stmt.value)
        else:
            unknown.update(ir.own_effects(stmt).writes, ir.bound_by(stmt))
        for access in ir.accesses(stmt):
            if access.buffer.scope is ir.Scope.GLOBAL:
                pending += [*access.args, *access.buffer.parts]
    found: dict[_Variable, list[ir.Expr]] = {}
    seen: set[ir.Expr] = set()
    while pending:
        for node in list(ir.nodes(pending.pop(), skip=seen.__contains__)):
            seen.add(node)
            own = isinstance(node, ir.Load) and node.buffer.scope in (ir.Scope.LOCAL, ir.Scope.FRAGMENT)
            variable = node.buffer if own and isinstance(node, ir.Load) else node
            if not isinstance(variable, _Variable) or variable in unknown or variable in found:
                continue
            if variable in given and variable.dtype.is_integer and variable.dtype.bits >= 32:
                found[variable] = given[variable]
                pending += given[variable]
    return found
