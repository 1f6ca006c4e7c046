"""Swizzle the shared buffers in which the lanes of thread-level code would meet in the same banks."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.layouts.vectors import VECTOR_BITS
from tegula.cuda.matmul.tiling import fixed_buffers, widest_swizzle
from tegula.cuda.schedule.tensor_maps import describe
from tegula.hardware.devices import WARP
from tegula.layout import SharedLayout
from tegula.passes.context import Context
from tegula.passes.groups import Group, walk_groups
from tegula.passes.tables import can_tabulate, tabulate

_BANKS, _BANK_BITS = 32, 32
_WORTHWHILE = 0.75
"""Of the passes that the plain layout takes. A swizzle costs some arithmetic."""


def spread_over_banks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """For a kernel with no products. One with them has all its buffers swizzled."""
    tilings = {
        b: widest_swizzle(b) for b in ir.buffers(kernel.body) if b.scope is ir.Scope.SHARED and b.dtype.bits >= 8
    }
    if not any(tilings.values()):
        return kernel
    stmts, fixed = list(ir.walk(kernel.body)), fixed_buffers(kernel.body)
    bulk = [stmt for stmt in stmts if isinstance(stmt, ir.Copy) and stmt.mode == "bulk"]
    lanes = {stmt.var for stmt in stmts if isinstance(stmt, ir.For) and stmt.vectorize}
    grouped = walk_groups(kernel.body, Group(0, kernel.threads))
    placed = [(access, group) for stmt, group in grouped for access in ir.accesses(stmt)]
    swizzled = {}
    for buffer, tiling in tilings.items():
        accesses = [(access, group) for access, group in placed if access.buffer is buffer]
        if tiling is None or buffer in fixed or not all(_is_inside(*each, kernel.thread) for each in accesses):
            continue
        own = [access for access, _ in accesses if kernel.thread in access.vars]
        plain, spread = (sum(_passes(a, way, kernel.thread, lanes) for a in own) for way in (None, tiling))
        twin = replace(buffer, tiling=tiling)
        if spread < _WORTHWHILE * plain and all(_engine_can_swizzle(copy, buffer, twin, context) for copy in bulk):
            swizzled[buffer] = twin
    return replace(kernel, body=ir.replace_buffers(kernel.body, swizzled)) if swizzled else kernel


def _engine_can_swizzle(copy: ir.Copy, buffer: ir.Buffer, twin: ir.Buffer, context: Context) -> bool:
    if buffer not in (copy.source.buffer, copy.target.buffer):
        return True
    stores = copy.source.buffer is buffer
    tensor, tile = (copy.target, copy.source) if stores else (copy.source, copy.target)
    try:
        describe(
            tensor, replace(tile, corner=twin.at(*tile.corner.args)), context, stores, copy.multicast, trusting=True
        )
    except Unsuited:
        return False
    return True


def _is_inside(access: ir.Access, group: Group, thread: ir.Var) -> bool:
    own = {thread: ir.Var(thread.name, thread.dtype, ir.Range(group.first, group.stop - 1))}
    indices = (ir.substitute(index, own) for index in access.args)
    return all(index.range.within(0, n - 1) for index, n in zip(indices, access.buffer.extents, strict=True))


def _passes(access: ir.Access, tiling: SharedLayout | None, thread: ir.Var, vectorized: set[ir.Var]) -> int:
    """How often the first lanes of a warp go to one bank, in the first trip of each loop."""
    if not all(can_tabulate(index, access.vars) for index in access.args):
        return 1
    buffer, count = access.buffer, _BANKS * _BANK_BITS // VECTOR_BITS if access.vars & vectorized else WARP
    values = {var: max(var.range.low, 0) for var in access.vars} | {
        thread: np.arange(min(count, thread.range.high + 1))
    }
    indices = np.broadcast_arrays(*(tabulate(index, values) for index in access.args))
    places = tiling.offset(buffer.extents, indices) if tiling else np.ravel_multi_index(indices, buffer.extents, "clip")
    return max(Counter(word % _BANKS for word in set(places * buffer.dtype.bits // _BANK_BITS)).values())
