"""Whether the GPU that the CPU stands for could run a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from tegula import ir
from tegula.hardware.devices import Gpu

_SCRATCH_BYTES = 32 << 10
"""For what a GPU's code adds whatever the tiles: changes of layout in pieces, the parts of reductions, and padding."""


def surely_fits(kernel: ir.Kernel, gpu: Gpu) -> bool:
    """A quick answer for most kernels. For the rest, only a plan for the GPU can tell, which takes far longer."""
    return kernel.cluster == 1 and most_shared_bytes(kernel) <= gpu.shared_per_block


def most_shared_bytes(kernel: ir.Kernel) -> int:
    """What it would take if every tile lay in shared memory, and each operand of a product had a copy there too."""
    lives: dict[tuple[ir.Buffer, bool], tuple[int, int]] = {}
    steps = list(_steps(kernel.body))
    for time, step in enumerate(steps):
        tiles = [buffer.root for buffer in ir.buffers([step]) if buffer.scope in (ir.Scope.SHARED, ir.Scope.FRAGMENT)]
        for buffer in tiles:
            lives[buffer, False] = lives.get((buffer, False), (time, time))[0], time
        for product in (stmt for stmt in ir.walk([step]) if isinstance(stmt, ir.Matmul)):
            for buffer in (product.a.buffer.root, product.b.buffer.root):
                lives[buffer, True] = lives.get((buffer, False), (time, time))[0], time
    changes = [0] * (len(steps) + 1)
    for (buffer, is_copy), (first, last) in lives.items():
        size = buffer.nbytes * (max(16 // buffer.dtype.bits, 1) if is_copy else 1)  # narrow operands may be widened
        changes[first] += size
        changes[last + 1] -= size
    return max(accumulate(changes)) + _SCRATCH_BYTES


def _steps(block: ir.Block) -> Iterator[ir.Stmt]:
    """The statements in order. A loop counts as one, so all its tiles are live together."""
    for stmt in block:
        if isinstance(stmt, ir.If) and not ir.accesses(stmt):
            yield from _steps((*stmt.then, *stmt.otherwise))
        else:
            yield stmt
