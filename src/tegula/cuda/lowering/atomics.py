"""An atomic with an order costs a fence, so those of a tile, or of a wait, are made relaxed and share their fences."""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.cuda.layouts.vectors import in_memory
from tegula.hardware.devices import Gpu
from tegula.passes.context import Context

_RELEASING = ("release", "acq_rel", "seq_cst")
_ACQUIRING = ("acquire", "acq_rel", "seq_cst")


def with_shared_fences(loop: ir.Parallel, context: Context) -> tuple[ir.Block, ir.Parallel, ir.Block]:
    """What each thread does before the loop, the loop, and what it does after.

    The trips are in no order among themselves, so this holds wherever the atomic is a trip's only access to memory.
    """
    stmts = [stmt for stmt in ir.walk(loop.body) if any(map(in_memory, ir.accesses(stmt))) or not _is_plain(stmt)]
    atomic = next((stmt for stmt in stmts if isinstance(stmt, ir.Atomic) and stmt.order != "relaxed"), None)
    if atomic is None or loop.layout is None or loop.layout.register_count == 1:
        return (), loop, ()
    if len(stmts) > 1 or sum(map(in_memory, ir.accesses(atomic))) > 1:
        context.remark(
            "fenced-atomics",
            "each of these atomics has a fence of its own: its loop touches other memory",
            atomic.loc,
            True,
        )
        return (), loop, ()
    sequential = atomic.order == "seq_cst"
    before, after = (_fence(atomic, "sc" if sequential else order) for order in ("acq_rel", "acquire"))
    return (
        (before,) if atomic.order in _RELEASING else (),
        replace(loop, body=_relaxed(loop.body, atomic)),
        (after,) if sequential or (atomic.order in _ACQUIRING and atomic.result is not None) else (),
    )


def with_relaxed_polls(body: ir.Block, gpu: Gpu) -> ir.Block:
    """A loop that only polls a flag acquires once, at its end. Each acquire empties the multiprocessor's L1 cache."""

    def rule(loop: ir.Stmt) -> ir.Stmt | ir.Block:
        if not isinstance(loop, ir.While):
            return loop
        stmts = list(ir.walk(loop.body))
        places = [access for stmt in (loop, *stmts) for access in ir.accesses(stmt) if in_memory(access)]
        match [stmt for stmt in stmts if not _only_waits(stmt)]:
            case [ir.Atomic("load", order="acquire") as poll] if places == [poll.target]:
                return replace(loop, body=_relaxed(loop.body, poll)), _fence(poll, "acquire")
        return loop

    return ir.transform(body, rule) if gpu.one_way_fences else body


def _fence(atomic: ir.Atomic, order: str) -> ir.Call:
    return ir.Call("memory_fence", params=(atomic.reach, order), loc=atomic.loc)


def _relaxed(body: ir.Block, atomic: ir.Atomic) -> ir.Block:
    return ir.transform(body, lambda stmt: replace(atomic, order="relaxed") if stmt is atomic else stmt)


def _only_waits(stmt: ir.Stmt) -> bool:
    return _is_plain(stmt) or isinstance(stmt, ir.Break) or (isinstance(stmt, ir.Call) and stmt.operation.tells_time)


def _is_plain(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Let | ir.Store | ir.If)
