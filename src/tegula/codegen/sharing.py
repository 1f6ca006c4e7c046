"""Printing expressions, which are graphs, as C, which is a tree: parts that are shared or long get a name.

A part that reads no memory keeps its name to the end of the scope. One that does keeps it for one statement, so it
never passes a write, and inside an arm of a `select` it is evaluated only if that arm is chosen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tegula import ir
from tegula.codegen.syntax import Code, choice, infix, prefix

WORTH_A_NAME = 4
"""Operators in a part that is repeated."""
LONGEST = 40
"""Operators in any part."""


class Language(Protocol):
    """What naming needs from a printer."""

    def operands(self, node: ir.Expr) -> Sequence[ir.Expr]: ...

    def spell(self, node: ir.Expr, operands: Sequence[Code]) -> Code: ...

    def temporary(self, dtype: ir.DType, value: Code) -> Code: ...


@dataclass
class _Arm:
    """The conditions under which a part is evaluated."""

    outer: _Arm | None = None
    condition: Code | None = None
    guard: Code | None = None
    """The name of all the conditions together, once something needs it."""
    open: bool = True


class _Part(NamedTuple):
    code: Code
    size: int


_Steps = Generator[tuple[ir.Expr, _Arm], _Part, _Part]


class Sharing:
    """Prints the expressions of one kernel."""

    def __init__(self, language: Language, roots: Iterable[ir.Expr]) -> None:
        self._language = language
        self._uses = self._count(list(roots), memory=False)
        self._pure: dict[ir.Expr, _Part] = {}
        self._history: list[ir.Expr] = []
        self._reading: dict[ir.Expr, tuple[_Part, _Arm]] = {}
        self._reading_uses: Counter[ir.Expr] = Counter()
        self._certain: dict[ir.Expr, int] = {}
        self._numbered: list[ir.Expr] = []

    def mark(self) -> int:
        return len(self._history)

    def release(self, mark: int) -> None:
        """Forget what was printed since `mark`, when its scope ends."""
        while len(self._history) > mark:
            self._pure.pop(self._history.pop(), None)

    def forget(self, var: ir.Var) -> None:
        """Forget what depends on a variable that is bound anew."""
        self._pure = {node: part for node, part in self._pure.items() if var not in node.vars}

    def print(self, roots: Sequence[ir.Expr]) -> list[Code]:
        """The operands of one statement."""
        self._reading, self._reading_uses = {}, self._count(roots, memory=True)
        self._certain, self._numbered = {}, []
        always = _Arm()
        return [self._run(root, always).code for root in roots]

    def _count(self, roots: Sequence[ir.Expr], memory: bool) -> Counter[ir.Expr]:
        uses: Counter[ir.Expr] = Counter()
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node.reads_memory or not memory:
                uses[node] += 1
                if uses[node] == 1:
                    pending += self._language.operands(node)
        return uses

    def _run(self, root: ir.Expr, arm: _Arm) -> _Part:
        """Drive `_steps` on a stack of our own, since expressions may be deeper than Python's."""
        stack: list[_Steps] = []
        request: tuple[ir.Expr, _Arm] | None = root, arm
        part: _Part | None = None
        while request or stack:
            if request and (part := self._known(request[0])) is None:
                stack.append(self._steps(*request))
            request = None
            if stack:
                try:
                    request = next(stack[-1]) if part is None else stack[-1].send(part)
                except StopIteration as finished:
                    stack.pop()
                    part = finished.value
        assert part is not None
        return part

    def _known(self, node: ir.Expr) -> _Part | None:
        if isinstance(node, ir.Const | ir.Var):
            return _Part(self._language.spell(node, ()), 0)
        if not node.reads_memory:
            return self._pure.get(node)
        found = self._reading.get(node)
        return found[0] if found and found[1].open else None

    def _steps(self, node: ir.Expr, arm: _Arm) -> _Steps:
        parts: list[_Part] = []
        if isinstance(node, ir.Apply) and node.op == "select" and node.reads_memory:
            parts.append((yield node.args[0], arm))
            for common in self._in_both(*node.args[1:]):
                yield common, arm
            for operand, condition in zip(node.args[1:], (parts[0].code, prefix("!", parts[0].code)), strict=True):
                inner = _Arm(arm, condition)
                parts.append((yield operand, inner))
                inner.open = False
        else:
            for operand in self._language.operands(node):
                parts.append((yield operand, arm))
        part = _Part(self._language.spell(node, [part.code for part in parts]), 1 + sum(part.size for part in parts))
        if self._needs_name(node, part.size):
            guard = self._guard(arm) if node.reads_memory else None
            value = choice(guard, part.code, Code("0")) if guard else part.code
            part = _Part(self._language.temporary(node.dtype, value), 0)
        if node.reads_memory:
            self._reading[node] = part, arm
        else:
            self._pure[node] = part
            self._history.append(node)
        return part

    def _needs_name(self, node: ir.Expr, size: int) -> bool:
        if isinstance(node, ir.Address):
            return False
        if isinstance(node, ir.Load) and "volatile" in node.hints:  # it must be read exactly once
            return True
        uses = self._reading_uses if node.reads_memory else self._uses
        return size >= (WORTH_A_NAME if uses[node] > 1 else LONGEST)

    def _guard(self, arm: _Arm) -> Code | None:
        unnamed = []
        while arm.outer and arm.guard is None:
            unnamed.append(arm)
            arm = arm.outer
        guard = arm.guard
        for inner in reversed(unnamed):
            assert inner.condition is not None
            both = infix(guard, "&&", inner.condition) if guard else inner.condition
            guard = inner.guard = self._language.temporary(ir.BOOL, both)
        return guard

    def _in_both(self, first: ir.Expr, second: ir.Expr) -> Iterator[ir.Expr]:
        """The reading parts that both arms of a `select` evaluate for certain, outermost first."""
        if not (first.reads_memory and second.reads_memory):
            return
        certain = self._certain  # for each node, a bit for each such part
        for node in ir.nodes(first, second, skip=lambda node: node in certain or not node.reads_memory):
            masks = [certain.get(arg, 0) for arg in node.args]
            if isinstance(node, ir.Apply) and node.op == "select":
                masks = [masks[0], masks[1] & masks[2]]
            certain[node] = 1 << len(self._numbered)
            self._numbered.append(node)
            for mask in masks:
                certain[node] |= mask
        common = certain[first] & certain[second]
        while common:
            yield (node := self._numbered[common.bit_length() - 1])
            common &= ~certain[node]
