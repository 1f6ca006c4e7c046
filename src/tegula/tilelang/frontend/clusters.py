"""Clusters of any shape. The IR's run along the grid's first axis, so the others are folded into that one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from tegula import ir
from tegula.ir.simplify import proves, simplify
from tegula.tilelang.frontend.loops import UNNAMED
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import OpenKernel


def block_id(extent: ir.Expr, name: str = UNNAMED) -> ir.Var:
    return ir.Var(name, ir.INT32, ir.Range(0, max(min(extent.range.high, ir.INT32.limits[1]) - 1, 0)))


def place_of(rank: Any, shape: Sequence[int]) -> list[Any]:
    """Where the block of a rank lies in its cluster. The first axis counts fastest."""
    return [rank // prod(shape[:axis]) % side for axis, side in enumerate(shape)]


def rank_in(kernel: OpenKernel) -> ir.Expr:
    """The number of a block within its cluster."""
    shape = kernel.cluster_shape
    return simplify(ir.sum_of([kernel.block_ids[axis] % side * prod(shape[:axis]) for axis, side in enumerate(shape)]))


def folded(kernel: ir.Kernel, shape: Sequence[int], sources: Sequence[str]) -> ir.Kernel:
    """The kernel with the blocks of each cluster side by side, in the order of their ranks."""
    size = prod(shape)
    if size == shape[0]:
        return replace(kernel, cluster=size)
    if any(re.search(r"\b(blockIdx|gridDim|n?ctaid|n?clusterid|cluster_n?ctaid)\b", source) for source in sources):
        hint = "put the clustered axis first, or pass the indices as arguments"
        raise KernelError("C++ that reads its block's place needs clusters along the first axis", hint, kernel.loc)
    for extent, side in zip(kernel.grid[1:], shape[1:], strict=True):
        if not proves(ir.apply("eq", extent % side, ir.ZERO)):
            message = f"the grid's extent {extent} is not known to be a multiple of the cluster's {side}"
            raise KernelError(message, f"write it as T.ceildiv(blocks, {side}) * {side}", kernel.loc)
    x, y, z = map(
        simplify, (kernel.grid[0] * (size // shape[0]), kernel.grid[1] // shape[1], kernel.grid[2] // shape[2])
    )
    i, j, k = (block_id(extent, f"launched_{axis}") for extent, axis in zip((x, y, z), "xyz", strict=True))
    parts = zip(kernel.block_ids, (i // size, j, k), shape, place_of(i % size, shape), strict=True)
    ids = [ir.Let(var, simplify(cluster * side + place), loc=kernel.loc) for var, cluster, side, place in parts]
    return replace(kernel, grid=(x, y, z), block_ids=(i, j, k), cluster=size, body=(*ids, *kernel.body))
