"""The last resort: a product as ordinary multiply-adds, which takes any shape and type."""

from __future__ import annotations

from math import gcd

from tegula import ir
from tegula.cuda.frame import fragment
from tegula.cuda.layouts.coalescing import wishes_of
from tegula.cuda.matmul.tiling import runs_along_rows
from tegula.layout import Digit, FragmentLayout
from tegula.passes.context import Context
from tegula.passes.tiles import copy_as_parallel

_STEPS = 4
_LONGEST_RUN = 4
_MOST_RESULTS = 128
"""For each thread. Beside more, there are no registers to spare for operands."""
_MOST_UNROLLED = 2048
"""Multiply-adds. In a loop, each step works out its swizzled addresses anew."""


def contiguous_axis(result: ir.Buffer, body: ir.Block, context: Context) -> int:
    """The axis of a result along which the loops that read it run through global memory: the last, if in doubt."""
    stmts = (copy_as_parallel(stmt) if isinstance(stmt, ir.Copy) else stmt for stmt in ir.walk(body))
    loops = (stmt for stmt in stmts if isinstance(stmt, ir.Parallel) and stmt.shape == result.extents)
    readers = [loop for loop in loops if any(result[loop.vars] in ir.accesses(stmt) for stmt in ir.walk(loop.body))]
    axes = {wish.axis for loop in readers for wish in wishes_of(loop, context) if wish.is_global}
    return 0 if axes == {0} else 1


def operand_runs(product: ir.Matmul) -> tuple[bool, bool]:
    """For each axis of the result, whether an operand is contiguous along it.

    Neighbours along such an axis take one wide load. Along the others they would fall into the same banks.
    """
    rows = product.a.buffer.scope is ir.Scope.SHARED and not runs_along_rows(product.a)
    columns = runs_along_rows(product.b)
    return (rows, columns) if runs_along_rows(product.c) else (columns, rows)


def blocked_layout(
    shape: tuple[int, ...], threads: int, along: int = 1, runs: tuple[bool, bool] | None = None
) -> FragmentLayout:
    """Give each thread a block of the result that is as small and square as can be, so that it reuses its loads.

    A thread's elements are neighbours `along` one axis, for wide stores, or else along each axis that `runs` names.
    """
    rows, columns = shape[1 - along], shape[along]
    in_runs = runs or (along == 0, along == 1)

    def block(across: int) -> tuple[int, int]:
        return -(-rows // (threads // across)), -(-columns // across)

    def cost(across: int) -> tuple[int, ...]:
        height, width = block(across)
        return height * width, height + width, -gcd(width, _LONGEST_RUN), -across

    across = min((count for count in range(1, threads + 1) if threads % count == 0), key=cost)
    height, width = block(across)
    down, other = threads // across, 1 - along
    run, rise = (gcd(size, _LONGEST_RUN) if in_runs[axis] else 1 for size, axis in ((width, along), (height, other)))
    lanes = Digit(across, along, run), Digit(down, other, rise)
    registers = Digit(run, along, 1), Digit(width // run, along, run * across)
    others = Digit(rise, other, 1), Digit(height // rise, other, rise * down)
    return FragmentLayout(shape, lanes, (*registers, *others))


def as_loops(product: ir.Matmul, layout: FragmentLayout) -> ir.Block:
    """One outer product for each step along K. A and B are in shared memory, and are read a few steps at a time."""
    b, c, depth = ir.Builder(product.loc), product.c, product.a.shape[1]
    steps = gcd(depth, _STEPS) if layout.register_count <= _MOST_RESULTS else 1

    def part(operand: ir.Region, axis: int, first: ir.Expr) -> ir.Buffer:
        """Each thread's own rows of an (M or N, K) operand, for those steps."""
        own = layout.reduced(1 - axis)
        own = FragmentLayout((*own.shape, steps), own.threads, (Digit(steps, 1, 1), *own.registers))
        held = fragment(operand.buffer.name, c.buffer.dtype, own)
        with b.parallel(held.extents) as (row, k):
            b.store(held.at(row, k), operand.at(row, first + k).load)
        return held

    with b.when(~product.accumulate):
        b.fill(c, 0)
    is_short = layout.register_count * depth <= _MOST_UNROLLED
    with b.for_("k", depth, step=steps, unroll=is_short or None) as first:
        left, right = part(product.a, 0, first), part(product.b.transposed(), 1, first)
        with b.parallel(c.shape) as (i, j):
            b.store(c.at(i, j), sum((left[i, k] * right[j, k] for k in range(steps)), c.at(i, j).load))
    return b.finish()
