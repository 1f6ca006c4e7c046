"""A copy reads all of its source before it writes. Where the two may overlap, the elements wait in a fragment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tegula import ir
from tegula.ir.simplify import proves, simplify
from tegula.passes.context import Context


def stage_overlapping_copies(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def rule(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
        if not isinstance(stmt, ir.Copy) or not _may_overlap(stmt.source, stmt.target, context):
            return stmt
        source = stmt.source.buffer
        staged = ir.allocate(f"{source.name}_staged", source.dtype, stmt.source.shape, ir.Scope.FRAGMENT, stmt.loc)
        return replace(stmt, target=staged.region), replace(stmt, source=staged.region)

    return replace(kernel, body=ir.transform(kernel.body, rule))


def _may_overlap(source: ir.Region, target: ir.Region, context: Context) -> bool:
    a, b = source.buffer, target.buffer
    if a.root is not b.root:
        return a.scope is b.scope is ir.Scope.GLOBAL and not context.assume_disjoint(a, b)
    if a is not b or source.axes != target.axes:
        return True
    return slides_over_itself(source.corner.args, target.corner.args, source.axes, source.shape)


def slides_over_itself(
    source: Sequence[ir.Expr], target: Sequence[ir.Expr], axes: Sequence[int], extents: Sequence[ir.Expr | int]
) -> bool:
    """Whether a tile, copied between two corners of one buffer, may overwrite an element that it has yet to read."""
    sizes = dict(zip(axes, extents, strict=True))
    shifts = [simplify(to - start) for start, to in zip(source, target, strict=True)]
    if any(proves(gap >= sizes.get(axis, 1)) for axis, shift in enumerate(shifts) for gap in (shift, -shift)):
        return False
    return any(shifts[axis].range[:2] != (0, 0) for axis in axes)
