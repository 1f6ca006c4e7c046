"""A kernel's schedule, read from its tile IR: who issues what, what they wait for, and what runs meanwhile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from tegula import ir
from tegula.compiler import Translation
from tegula.cuda.sync.hazards import mbarrier_of
from tegula.errors import Loc
from tegula.explain.wording import expression, names
from tegula.hardware.operations import Among, Queue

Kind = Literal["load", "store", "product", "wait", "release", "barrier", "compute", "loop", "branch"]
_TILES = (ir.Scope.FRAGMENT, ir.Scope.SHARED)


@dataclass(frozen=True)
class Ring:
    """Shared buffers with several slots, which are filled ahead of their use."""

    buffers: tuple[ir.Buffer, ...]
    filled_by: str

    @property
    def name(self) -> str:
        return names(self.buffers)

    @property
    def slots(self) -> int:
        return self.buffers[0].extents[0]

    @property
    def slot_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers) // self.slots


@dataclass(frozen=True)
class Step:
    kind: Kind
    text: str
    locs: tuple[Loc, ...]
    ring: Ring | None = None
    running: tuple[str, ...] = ()
    """The accumulators of the products that are in flight during the step; in a loop, after its first trip."""
    inside: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Role:
    """Threads that run a program of their own."""

    name: str
    first: int
    count: int
    registers: int | None
    """What `setmaxnreg` gives each of them."""
    steps: tuple[Step, ...]

    @property
    def threads(self) -> str:
        return f"threads {self.first}-{self.first + self.count - 1}"


@dataclass(frozen=True)
class Pipeline:
    roles: tuple[Role, ...]
    rings: tuple[Ring, ...]


def flattened(steps: tuple[Step, ...]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from flattened(step.inside)


def asynchronous_lines(translation: Translation) -> set[Loc]:
    """Where a load did become `cp.async`."""
    calls = (stmt for stmt in ir.walk(translation.lowered.body) if isinstance(stmt, ir.Call))
    lines = {call.loc for call in calls if call.operation.completes is Queue.COPIES}
    loops = (stmt for stmt in ir.walk(translation.planned.body) if isinstance(stmt, ir.Parallel))
    return lines | {loop.loc for loop in loops if any(stmt.loc in lines for stmt in loop.body)}


def read_pipeline(translation: Translation) -> Pipeline:
    kernel, lines = translation.planned, asynchronous_lines(translation)
    rings = {} if translation.keeps_own_schedule else _rings(kernel.body, lines)
    groups = [stmt for stmt in kernel.body if isinstance(stmt, ir.Threads)]
    split = any(buffer.dtype is ir.UINT64 and buffer not in ring.buffers for buffer, ring in rings.items())
    if not split and _Reader(rings, lines).block(tuple(stmt for stmt in kernel.body if stmt not in groups)):
        groups = []  # the groups take turns with the whole block, so one program shows their order
    roles = []
    for group in groups or [ir.Threads(0, kernel.threads, kernel.body)]:
        inner = list(ir.walk(group.body))
        loads = split and group is groups[-1]
        name = "producer" if loads else "consumers" if split else "group" if groups else "all"
        trades = {int(s.params[0]) for s in inner if isinstance(s, ir.Call) and s.operation.needs == "register_trading"}
        registers = trades.pop() if len(trades) == 1 else None  # else its branches differ
        roles.append(Role(name, group.first, group.count, registers, _Reader(rings, lines, loads).block(group.body)))
    return Pipeline(tuple(roles), tuple(dict.fromkeys(rings.values())))


def _rings(body: ir.Block, asynchronous: set[Loc]) -> dict[ir.Buffer, Ring]:
    """The compiler's own rings, by each of their buffers and by their barriers."""
    filled: dict[ir.Buffer, set[str]] = defaultdict(set)  # since the last arrival
    rings: dict[ir.Buffer, Ring] = {}
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Copy) and stmt.barrier is not None:
            filled[stmt.target.buffer].add("TMA")
        elif isinstance(stmt, ir.Parallel) and stmt.asynchronous:
            how = "cp.async" if stmt.loc in asynchronous else "plain loads"
            for buffer in (each for each in ir.effects(stmt).writes if each.scope is ir.Scope.SHARED):
                filled[buffer].add(how)
        elif filled and isinstance(stmt, ir.Call) and stmt.operation.arrives and (barriers := mbarrier_of(stmt)):
            ring = Ring(tuple(filled), " and ".join(sorted(set().union(*filled.values()))))
            rings |= dict.fromkeys((barriers, *filled), ring)
            filled.clear()
    return rings | {buffer: Ring((buffer,), min(ways)) for buffer, ways in filled.items()}


@dataclass
class _Reader:
    rings: dict[ir.Buffer, Ring]
    asynchronous: set[Loc]
    is_producer: bool = False
    running: list[str] = field(default_factory=list)

    def block(self, block: ir.Block) -> tuple[Step, ...]:
        steps: list[Step] = []
        for step in (step for stmt in block for step in self.statement(stmt)):
            if steps and step.kind == steps[-1].kind == "compute":
                text = ", ".join(dict.fromkeys(f"{steps[-1].text}, {step.text}".split(", ")))
                steps[-1] = replace(step, text=text, locs=tuple(dict.fromkeys(steps[-1].locs + step.locs)))
            else:
                steps.append(step)
        return tuple(steps)

    def step(self, kind: Kind, text: str, stmt: ir.Stmt, buffer: ir.Buffer | None = None) -> Step:
        ring = self.rings.get(buffer) if buffer else None
        return Step(kind, text, (Loc(stmt.loc.file, stmt.loc.line),), ring, tuple(self.running))

    def nest(self, kind: Kind, text: str, stmt: ir.Stmt, inside: tuple[Step, ...]) -> tuple[Step, ...]:
        """Control flow is shown only around what matters to the schedule."""
        if all(step.kind in ("compute", "release") for step in inside):
            return inside
        return (replace(self.step(kind, text, stmt), inside=inside),)

    def statement(self, stmt: ir.Stmt) -> tuple[Step, ...]:
        match stmt:
            case ir.For() | ir.While():
                if any(isinstance(inner, ir.Matmul) and inner.asynchronous for inner in ir.walk(stmt.body)):
                    self.block(stmt.body)  # a trip starts with what the one before left running
                return self.nest("loop", _heading(stmt), stmt, self.block(stmt.body))
            case ir.If(ir.Const(1), then):
                return self.block(then)
            case ir.If(_, (ir.Copy(mode="bulk"),) as whole, (ir.Copy(mode="bulk"), *_)) if self.is_producer:
                return self.block(whole)
            case ir.If(condition, then, otherwise):
                before = list(self.running)
                second = self.nest("branch", "else", stmt, self.block(otherwise))
                self.running = before
                return self.nest("branch", f"if {expression(condition, 48)}", stmt, self.block(then)) + second
            case ir.Threads(first, count, body) if not self.is_producer:
                return self.nest("branch", f"threads {first}-{first + count - 1}", stmt, self.block(body))
            case ir.Threads(body=body):
                return self.block(body)
        step = self.call(stmt) if isinstance(stmt, ir.Call) else self.operation(stmt)
        return (step,) if step else ()

    def operation(self, stmt: ir.Stmt) -> Step | None:
        match stmt:
            case ir.Matmul(a, b, c):
                self.running += [c.buffer.name] if stmt.asynchronous else []
                unit = "wgmma" if stmt.unit == "wgmma" else "mma.sync"
                sign = "=" if stmt.accumulate is ir.FALSE else "+="
                return self.step("product", f"{unit}  {c.buffer.name} {sign} {_operand(a)} @ {_operand(b)}", stmt)
            case ir.MatmulWait(pending):
                done = self.running[: max(len(self.running) - pending, 0)]
                earlier = " of the trip before" if done and done[-1] in self.running[len(done) :] else ""
                step = self.step("wait", f"for {', '.join(dict.fromkeys(done)) or 'products'}{earlier}", stmt)
                del self.running[: len(done)]
                return step
            case ir.Copy(source, target):
                text = f"TMA  {source.buffer.root.name} → {target.buffer.root.name}"
                text += ", multicast" * (stmt.multicast > 1) + ", page by page" * (stmt.issuer is not None)
                return self.step("store" if stmt.barrier is None else "load", text, stmt, target.buffer)
            case ir.Barrier():
                return self.step("barrier", "", stmt)
        effects = ir.effects(stmt)
        written = [b for b in ir.buffers([stmt]) if b in effects.writes and b.scope is not ir.Scope.LOCAL]
        sources = [b for b in ir.buffers([stmt]) if b in effects.reads and b.scope is ir.Scope.GLOBAL]
        if outputs := [buffer for buffer in written if buffer.scope is ir.Scope.GLOBAL]:
            held = [b for b in ir.buffers([stmt]) if b in effects.reads and b.scope in _TILES]
            inputs = [buffer for buffer in sources if buffer not in outputs]
            return self.step("store", f"{names(inputs or held)} → {names(outputs)}".strip(), stmt)
        if sources and not isinstance(stmt, ir.Let):
            how = "cp.async  " if written and stmt.loc in self.asynchronous else ""
            return self.step("load", f"{how}{names(sources)} → {names(written) or 'registers'}", stmt, *written[:1])
        return self.step("compute", names(written), stmt) if written and not isinstance(stmt, ir.InitBarriers) else None

    def call(self, stmt: ir.Call) -> Step | None:
        operation = stmt.operation
        if operation.mbarrier is not None and isinstance(barrier := stmt.args[operation.mbarrier], ir.Address):
            ring, waits = self.rings.get(barrier.buffer), operation.waits
            if ring is None:
                own = expression(barrier, 40).removeprefix("&")
                return self.step("wait", f"on {own}", stmt) if waits else self.step("release", own, stmt)
            if waits:
                state = "an empty" if self.is_producer else "a full"
                return self.step("wait", f"for {state} slot of {ring.name}", stmt, barrier.buffer)
            return None if self.is_producer else self.step("release", f"a slot of {ring.name}", stmt, barrier.buffer)
        if operation.awaits and operation.awaits is not Queue.PRODUCTS:
            spared = f", but the last {stmt.params[0]}" * bool(stmt.params[0])
            return self.step("wait", f"for {operation.awaits.value}{spared}", stmt)
        meets = operation.together is Among.COUNTED or (operation.waits and operation.together >= Among.BLOCK)
        return self.step("barrier", stmt.name, stmt) if meets else None


def _operand(region: ir.Region) -> str:
    return region.buffer.name + ".T" * (region.axes[0] > region.axes[1])


def _heading(loop: ir.For | ir.While) -> str:
    if isinstance(loop, ir.While):
        return f"while {expression(loop.condition, 48)}"
    if loop.var.name == "turn" and isinstance(loop.body[0], ir.Let) and loop.body[0].var.name == "tile":
        return "for each tile of this block"
    bounds = [loop.start, loop.stop, loop.step]
    if loop.step.range.high == 1:
        bounds = [loop.stop] if loop.start.range[:2] == (0, 0) else bounds[:2]
    return f"for {loop.var.name} in range({', '.join(expression(bound, 28) for bound in bounds)})"
