"""What the passes of one compilation share: options, launch-time guards, and remarks for the user."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tegula import ir, pipeline
from tegula.assumptions import Candidate, Code, Disjoint, Guard, Remark, Witness
from tegula.errors import Loc
from tegula.ir.simplify import linear_form, simplify

_T = TypeVar("_T")
_WIDEST_ACCESS = 16


@dataclass(frozen=True)
class SourceHook:
    """The user's function of a kernel's CUDA C++ and the GPU's compute capability, which gives the text to compile."""

    name: str
    """How the user registered it."""
    rewrite: Callable[[str, int], str] = field(repr=False)


@dataclass(frozen=True)
class Options:
    """Switches for the compiler's transformations. Only the rounding ones and the hook can change a result."""

    tma: bool = True
    wgmma: bool = True
    producer: bool = True
    """Give the loads of pipelined loops to a warp of their own."""
    pipeline: bool = True
    rotate: bool = True
    peel: bool = True
    persist: bool = True
    multicast: bool = True
    recover_regions: bool = True
    contract: bool = True
    """Fuse a multiplication and an addition, which then round once instead of twice."""
    flush_subnormals: bool = False
    """Have float32 arithmetic take, and give, zero in place of a subnormal number."""
    max_registers: int = 0
    schedule: int = 0
    """Take this candidate, as `explain` numbers them, or the last if there are fewer. Zero takes the best."""
    verify: bool = False
    """Check the result of every step by the rules of its stage."""
    fit_gpu: bool = False
    """For the CPU: refuse a kernel that the GPU which it stands for could not run."""
    draft: bool = False
    """For the CPU: have the C compiler optimize a kernel only once it has run for long enough to repay that."""
    hook: SourceHook | None = None

    def in_environment(self) -> Options:
        """These options, less the switches that `TEGULA_DISABLE` names, and with the `TEGULA_SCHEDULE`."""
        names = os.environ.get("TEGULA_DISABLE", "").replace(",", " ").split()
        switches = [name for name, default in vars(Options()).items() if default is True]
        if unknown := [name for name in names if name not in switches]:
            raise ValueError(f"TEGULA_DISABLE takes some of {', '.join(switches)}, not {unknown[0]}")
        changes: dict[str, Any] = dict.fromkeys(names, False)
        if number := os.environ.get("TEGULA_SCHEDULE", ""):
            if not number.isdecimal():
                raise ValueError(f"TEGULA_SCHEDULE takes the number of a candidate, not {number}")
            changes["schedule"] = int(number)
        return replace(self, **changes)


@dataclass
class Context:
    """The state of one compilation of one kernel.

    A fact that only the launch can tell is never taken on trust. A pass asks `assume`, and the answer becomes a
    guard: the launcher uses the compiled variant only for arguments that give the same answers, and compiles
    another for the rest.
    """

    options: Options = Options()
    launch_vars: frozenset[ir.Var] = frozenset()
    """The variables that the host knows at launch."""
    unspecialized: frozenset[ir.Var] = frozenset()
    witness: Witness | None = None
    """Without one, as when compiling ahead of time, every question gets the hopeful answer."""
    guards: dict[Guard, bool] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    dump: pipeline.Dump | None = None

    def run(self, stage: pipeline.Stage, steps: Iterable[pipeline.Step], kernel: ir.Kernel) -> ir.Kernel:
        """Take a kernel through some steps, which are verified and dumped if that was asked for."""
        return pipeline.run(stage, steps, kernel, self.options.verify, self.dump)

    def record(self, name: str, work: Callable[[], _T], text: Callable[[_T], str], suffix: str) -> _T:
        """The same for a step whose result is no kernel."""
        return self.dump.record(name, work, text, suffix) if self.dump else work()

    def remark(self, code: Code, text: str, loc: Loc, missed: bool = False) -> None:
        if (remark := Remark(code, text, loc, missed)) not in self.remarks:
            self.remarks.append(remark)

    def known_at_launch(self, expr: ir.Expr) -> bool:
        return not expr.reads_memory and expr.vars <= self.launch_vars

    def assume(self, condition: ir.Expr) -> bool:
        """Whether the compiled code may rely on a condition: it is proved, or it is now a guard."""
        condition = simplify(condition)
        if isinstance(condition, ir.Const):
            return bool(condition.value)
        return self.known_at_launch(condition) and self._ask(condition)

    def assume_disjoint(self, a: ir.Buffer, b: ir.Buffer) -> bool:
        """Whether two global buffers may be taken to share no memory."""
        first, second = a.root.base, b.root.base
        if not (isinstance(first, ir.Var) and isinstance(second, ir.Var)) or first is second:
            return False
        pair = sorted((first, second), key=lambda var: var.order)
        return self.launch_vars.issuperset(pair) and self._ask(Disjoint(*pair))

    def has_asked_about(self, a: ir.Buffer, b: ir.Buffer) -> bool:
        """Whether a guard says already if two global buffers share memory."""
        pair = {a.root.base, b.root.base}
        return any(isinstance(guard, Disjoint) and {guard.first, guard.second} == pair for guard in self.guards)

    def assume_apart(self, some: Iterable[ir.Buffer], others: Iterable[ir.Buffer]) -> bool:
        """Whether the global buffers in two collections may be taken to share no memory."""
        first, second = (
            sorted((buffer for buffer in side if buffer.scope is ir.Scope.GLOBAL), key=lambda buffer: buffer.name)
            for side in (some, others)
        )
        pairs = [(a, b) for a in first for b in second]
        return all(a is not b for a, b in pairs) and all(self.assume_disjoint(a, b) for a, b in pairs)

    def assume_aligned(self, buffer: ir.Buffer, width: int) -> bool:
        """Whether a buffer's memory may be taken to start where an access of so many elements may.

        A launch is only asked about the widest access. Each finer answer would multiply the variants of a kernel.
        """
        address, size = buffer.root.base, buffer.dtype.bytes_for(width)
        if address is None or size == 1:
            return True
        return self.assume_multiple(address, max(size, _WIDEST_ACCESS) if self.known_at_launch(address) else size)

    def assume_multiple(self, expr: ir.Expr, power: int) -> bool:
        """Whether an integer may be taken as a multiple of a power of two, given guards on its launch-time factors."""
        expr = simplify(expr)
        missing = power // min(expr.range.multiple & -expr.range.multiple or power, power)
        if missing == 1:
            return True
        if self.known_at_launch(expr):
            return not expr.vars & self.unspecialized and self.assume(ir.equal(expr % power, 0))
        match expr:
            case ir.Apply("add" | "sub" | "neg"):
                form = linear_form(expr)
                terms = (term * abs(factor) for term, factor in form.terms.items())
                return form.constant % power == 0 and all(self.assume_multiple(term, power) for term in terms)
            case ir.Apply("mul", factors):
                own = [min(factor.range.multiple & -factor.range.multiple, power) for factor in factors]
                return any(self.assume_multiple(f, known * missing) for f, known in zip(factors, own, strict=True))
            case ir.Apply("cast", (operand,)) if operand.dtype.is_integer:
                return self.assume_multiple(operand, power)
            case ir.Apply("min" | "max" | "floormod" | "truncmod", operands) | ir.Apply("select", (_, *operands)):
                return all(self.assume_multiple(operand, power) for operand in operands)
        return False

    def known_multiple(self, expr: ir.Expr, most: int) -> int:
        """The largest power of two, up to `most`, that divides an integer by its range or by the guards so far."""
        if isinstance(expr, ir.Apply) and expr.op == "cast" and expr.args[0].dtype.is_integer:
            return self.known_multiple(expr.args[0], most)
        power = most
        while expr.range.multiple % power and not self.guards.get(simplify(ir.equal(expr % power, 0))):
            power //= 2
        return power

    def _ask(self, guard: Guard) -> bool:
        if guard not in self.guards:
            self.guards[guard] = self.witness is None or self.witness.satisfies(guard)
        return self.guards[guard]
