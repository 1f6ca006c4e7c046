"""The last resort: a product as ordinary multiply-adds, which takes any shape and type."""

from __future__ import annotations

from tegula import ir
from tegula.layout import Digit, FragmentLayout


def blocked_layout(shape: tuple[int, ...], threads: int) -> FragmentLayout:
    """Give each thread a block of the result that is as small and square as can be, so that it reuses its loads."""
    rows, columns = shape

    def block(across: int) -> tuple[int, int]:
        return -(-rows // (threads // across)), -(-columns // across)

    def cost(across: int) -> tuple[int, int, int]:
        height, width = block(across)
        return height * width, height + width, -across

    across = min((count for count in range(1, threads + 1) if threads % count == 0), key=cost)
    height, width = block(across)
    run = next(length for length in (4, 2, 1) if width % length == 0)
    lanes = Digit(across, 1, run), Digit(threads // across, 0, 1)
    registers = Digit(run, 1, 1), Digit(width // run, 1, run * across), Digit(height, 0, threads // across)
    return FragmentLayout(shape, lanes, registers)


def as_loops(product: ir.Matmul) -> ir.Block:
    """One outer product for each step along K. A and B are in shared memory."""
    b, c = ir.Builder(product.loc), product.c
    with b.when(~product.accumulate):
        b.fill(c, 0)
    with b.for_("k", product.a.shape[1]) as k, b.parallel(c.shape) as (i, j):
        left, right = (ir.cast(place.load, c.buffer.dtype) for place in (product.a.at(i, k), product.b.at(k, j)))
        b.store(c.at(i, j), c.at(i, j).load + left * right)
    return b.finish()
