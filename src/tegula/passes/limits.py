"""Refuse, at once and at the user's line, what is too large for any target to compile or run."""

from __future__ import annotations

from math import prod

from tegula import ir
from tegula.errors import CompileError, Loc, ResourceError

MOST_NESTING = 80
"""Branches and loops inside each other. Each `elif` is inside the one before."""
MOST_UNROLLED_TRIPS = 1 << 16
"""Of a nest of loops that are marked to be unrolled."""
MOST_STAGES = 256
"""Of a pipelined loop. Fewer are tried in turn until they fit."""
MOST_POINTS = (1 << 31) - 1
"""Of a parallel loop."""
MOST_BYTES = {ir.Scope.LOCAL: 512 << 10, ir.Scope.FRAGMENT: 8 << 20, ir.Scope.SHARED: 64 << 20}
"""Of one buffer. A GPU has far less shared memory than this, and says so itself."""


def check_limits(kernel: ir.Kernel) -> ir.Kernel:
    """Give the kernel back as it is, or raise."""
    _check_block(kernel.body, depth=0, unrolled=1)
    for buffer in ir.buffers(kernel.body):
        if (limit := MOST_BYTES.get(buffer.scope)) and buffer.nbytes > limit:
            message = f"the {buffer.scope.value} buffer `{buffer.name}` of shape {list(buffer.extents)} takes"
            raise _too_much(message, buffer.nbytes, "bytes", limit, buffer.loc, "work on smaller tiles, in a loop")
    return kernel


def check_stages(stages: int, loc: Loc) -> None:
    if stages > MOST_STAGES:
        raise _too_much("num_stages asks for", stages, "stages", MOST_STAGES, loc, "2 to 5 are usual")


def _check_block(block: ir.Block, depth: int, unrolled: int) -> None:
    for stmt in block:
        copies = unrolled
        if isinstance(stmt, ir.For):
            check_stages(stmt.stages, stmt.loc)
        match stmt:
            case ir.Parallel(_, shape) if (points := prod(shape)) > MOST_POINTS:
                raise _too_much("this parallel loop has", points, "points", MOST_POINTS, stmt.loc, "use more blocks")
            case ir.For(_, ir.Const(start), ir.Const(stop), _, ir.Const(step), unroll=True):
                if (copies := unrolled * max(-((start - stop) // step), 1)) > MOST_UNROLLED_TRIPS:
                    raise _too_much("this unrolls", copies, "steps", MOST_UNROLLED_TRIPS, stmt.loc, "use a plain loop")
        for inner in ir.blocks(stmt):
            if depth == MOST_NESTING:
                message = f"branches and loops nest more than {MOST_NESTING} deep here"
                raise CompileError(message, stmt.loc, "each `elif` is one level: use separate `if`s, or a table")
            _check_block(inner, depth + 1, copies)


def _too_much(what: str, count: int, unit: str, limit: int, loc: Loc, hint: str) -> ResourceError:
    return ResourceError(f"{what} {count:,} {unit}, and the limit is {limit:,}", loc, hint, required=count, limit=limit)
