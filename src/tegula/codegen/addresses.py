"""Which masked accesses have their address worked out before their branch.

NVVM moves an address's arithmetic into the branch that uses it, down to reading the block's number again. No branch
dominates the next, so ptxas cannot share that work among a tile's accesses: a loop of 25 masked vectors took 580
instructions, and 232 with the addresses outside.
"""

from __future__ import annotations

from collections.abc import Iterator

from tegula import ir
from tegula.codegen import memory


def masked_accesses(block: ir.Block, unrolled: frozenset[ir.Var] = frozenset()) -> Iterator[tuple[ir.If, ir.Access]]:
    """The branches around one access to global memory that differs between the copies of an unrolled loop."""
    for stmt in block:
        if isinstance(stmt, ir.If) and (access := _only_access(stmt)) is not None and unrolled & access.vars:
            yield stmt, access
        inside = unrolled | {stmt.var} if isinstance(stmt, ir.For) and stmt.unroll else unrolled
        for inner in ir.blocks(stmt):
            yield from masked_accesses(inner, inside)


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
