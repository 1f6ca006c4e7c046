"""The fast paths that a kernel missed, and what to change for each."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from tegula import ir
from tegula.assumptions import Code, Remark
from tegula.compiler import Translation
from tegula.errors import Loc
from tegula.explain.guards import Guards
from tegula.explain.listings import Instruction
from tegula.explain.pipeline import asynchronous_lines
from tegula.hardware.operations import Operation, Queue

WIDEST = 16
"""The most bytes that a thread loads or stores with one instruction."""
_MOST_REASONS = 3


def advice(remark: Remark) -> str:
    """What to change, unless the remark says so itself."""
    return _advice().get(remark.code, "") if remark.missed else ""


@cache
def _advice() -> dict[str, str]:
    return tomllib.loads(Path(__file__).with_name("advice.toml").read_text(encoding="utf-8"))


def unpipelined_loops(translation: Translation) -> Iterator[Remark]:
    """Loops that load the operands of a product, and none of them ahead."""
    if translation.gpu is None or translation.keeps_own_schedule:
        return
    for loop in ir.walk(translation.planned.body):
        if not isinstance(loop, ir.For | ir.While) or any(map(_awaits_loads, ir.walk(loop.body))):
            continue
        operands = {side.buffer.root for s in loop.body if isinstance(s, ir.Matmul) for side in (s.a, s.b)}
        loads = [effects for stmt in loop.body if not (effects := ir.effects(stmt)).writes.isdisjoint(operands)]
        if any(buffer.scope is ir.Scope.GLOBAL for effects in loads for buffer in effects.reads):
            asked = isinstance(loop, ir.For) and loop.stages
            text = "could not be pipelined" if asked else "is not pipelined"
            code: Code = "no-room-to-pipeline" if asked else "not-pipelined"
            yield Remark(code, f"this loop {text}, so each product waits for its own loads", loop.loc, True)


def _awaits_loads(stmt: ir.Stmt) -> bool:
    match stmt:
        case ir.Call(operation=Operation(awaits=Queue.COPIES) | Operation(waits=True, mbarrier=int())):
            return True
    return False


def blocking_loads(translation: Translation) -> Iterator[Remark]:
    """Loads that were scheduled ahead, but that lowering could not give to `cp.async`."""
    lines = asynchronous_lines(translation)
    for stmt in ir.walk(translation.planned.body):
        if isinstance(stmt, ir.Parallel) and stmt.asynchronous and stmt.loc not in lines:
            yield Remark("blocking-load", "this load does not use cp.async, so the threads wait for it", stmt.loc, True)


def narrowed_accesses(actual: Sequence[Instruction], hoped: Sequence[Instruction], guards: Guards) -> Iterator[Remark]:
    """The lines whose global accesses would be wider in the variant for which every guard holds."""
    reasons = ", ".join(guards.failed[:_MOST_REASONS])
    best = _widths(hoped)
    for (loc, verb), width in _widths(actual).items():
        if width < (possible := best.get((loc, verb), 0)):
            yield Remark(
                guards.cause, f"this line {verb} {width} bytes at a time, not {possible}: {reasons}", loc, True
            )


def _widths(instructions: Sequence[Instruction]) -> dict[tuple[Loc, str], int]:
    widths: dict[tuple[Loc, str], int] = {}
    for each in instructions:
        if each.loc and each.global_bytes:
            key = each.loc, "loads" if each.name.startswith("ld") else "stores"
            widths[key] = max(widths.get(key, 0), each.global_bytes)
    return widths
