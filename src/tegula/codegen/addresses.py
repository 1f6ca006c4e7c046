"""Which masked accesses have their address worked out before their branch.

NVVM moves an address's arithmetic into the branch that uses it, down to reading the block's number again. No branch
dominates the next, so ptxas cannot share that work among a tile's accesses: a loop of 25 masked vectors took 580
instructions, and 232 with the addresses outside.
"""

from __future__ import annotations

from collections.abc import Iterator

from tegula import ir
from tegula.codegen import memory
from tegula.hardware.operations import Unit

_Vars = frozenset[ir.Var]


def early_addresses(body: ir.Block) -> dict[ir.If, ir.Access]:
    """The branches around one access to global memory that differs between the copies of an unrolled loop.

    Beside products the registers that this takes are dear, and only gathers of single elements repay them.
    """
    multiplies = any(isinstance(stmt, ir.Call) and stmt.operation.unit is Unit.TENSOR for stmt in ir.walk(body))
    return {
        branch: access
        for branch, access, copies in _masked_accesses(body, frozenset())
        if not multiplies or (isinstance(branch.then[0], ir.Store) and _moves_by_a_variable(access, copies))
    }


def _masked_accesses(block: ir.Block, unrolled: _Vars) -> Iterator[tuple[ir.If, ir.Access, _Vars]]:
    for stmt in block:
        if isinstance(stmt, ir.If) and (access := _only_access(stmt)) is not None and unrolled & access.vars:
            yield stmt, access, unrolled
        inside = unrolled | {stmt.var} if isinstance(stmt, ir.For) and stmt.unroll else unrolled
        for inner in ir.blocks(stmt):
            yield from _masked_accesses(inner, inside)


def _moves_by_a_variable(access: ir.Access, copies: _Vars) -> bool:
    """Whether the copies' addresses lie a run-time stride apart."""
    products = (node for node in ir.nodes(memory.flat_index(access)) if isinstance(node, ir.Apply) and node.op == "mul")
    return any(copies & node.vars and not any(isinstance(arg, ir.Const) for arg in node.args) for node in products)


def _only_access(branch: ir.If) -> ir.Access | None:
    """If its address can be worked out where the condition fails, too."""
    if branch.otherwise or len(branch.then) != 1 or not isinstance(stmt := branch.then[0], ir.Store | ir.Call):
        return None
    found = {access for access in ir.accesses(stmt) if access.buffer.scope is ir.Scope.GLOBAL}
    if len(found) != 1 or (access := found.pop()).buffer.dtype.bits < 8:
        return None
    loads = (node for node in ir.nodes(*access.args) if isinstance(node, ir.Load))
    return access if all(map(_is_register, loads)) else None


def _is_register(load: ir.Load) -> bool:
    return load.buffer.scope is ir.Scope.LOCAL and memory.flat_index(load).range.within(0, load.buffer.size - 1)
