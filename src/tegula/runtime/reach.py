"""How far a bare pointer reaches in one launch.

A kernel may index a pointer past the view that was passed for it, into the rest of the same allocation. So two views of
one allocation count as disjoint only if the bounds of the kernel's own indices keep them apart.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tegula import compiler, ir
from tegula.ir import ranges
from tegula.ir.ranges import Range
from tegula.passes.bounds import selected_when
from tegula.runtime.arrays import allocation, span
from tegula.runtime.binding import is_bare

_Known = dict[ir.Expr, Range]
_EVERYWHERE = (-(1 << 64), 1 << 64)
_REMEMBERED_LAUNCHES = 256


class Reaches:
    """The bytes that a program may touch through each of its tensors."""

    def __init__(self, program: ir.Program) -> None:
        self._program = program
        self._bare = {param.base for param in program.params if isinstance(param, ir.Buffer) and is_bare(param)}
        addresses = {p.base for p in (*program.params, *program.allocated) if isinstance(p, ir.Buffer)}
        self.scalars = [var for var in compiler.host_vars(program) if var not in addresses and var.dtype.is_integer]
        """The variables that the answers depend on."""
        self._offsets = lru_cache(_REMEMBERED_LAUNCHES)(self._offsets_for)

    def of(self, address: ir.Var, tensor: Any, scalars: tuple[Any, ...]) -> tuple[int, int]:
        """The first byte and the one after the last, of the tensor itself and of what the kernels reach beyond it."""
        first, end = span(tensor)
        if address not in self._bare or (whole := allocation(tensor)) == (first, end):
            return first, end
        start = tensor.data_ptr()
        low, high = self._offsets(scalars).get(address, (0, 0))
        return min(first, max(start + low, whole[0])), max(end, min(start + high, whole[1]))

    def are_apart(self, first: ir.Var, second: ir.Var, one: Any, other: Any, scalars: tuple[Any, ...]) -> bool:
        """Whether the two results of `of` would be apart, with no more work than it takes to tell."""
        if not _apart(a := span(one), b := span(other)):
            return False
        offsets = self._offsets(scalars)
        if _holds(a, one.data_ptr(), offsets.get(first)) and _holds(b, other.data_ptr(), offsets.get(second)):
            return True
        return _apart(self.of(first, one, scalars), self.of(second, other, scalars))

    def _offsets_for(self, scalars: tuple[int, ...]) -> dict[ir.Expr, tuple[int, int]]:
        survey = _Survey({})
        for kernel in self._program.kernels:
            known: _Known = {var: Range(n, n, abs(n)) for var, n in zip(self.scalars, scalars, strict=True)}
            for block, count in zip(kernel.block_ids, kernel.grid, strict=True):
                known[block] = Range(0, _range(count, known).high - 1)
            survey.block(kernel.body, known)
        return survey.offsets


def _holds(view: tuple[int, int], start: int, offsets: tuple[int, int] | None) -> bool:
    return offsets is not None and view[0] <= start + offsets[0] and start + offsets[1] <= view[1]


def _apart(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return a[1] <= b[0] or b[1] <= a[0]


@dataclass
class _Survey:
    offsets: dict[ir.Expr, tuple[int, int]]
    """For each address variable, in bytes."""

    def block(self, block: ir.Block, known: _Known) -> None:
        for stmt in block:
            self._operands(stmt, known)
            match stmt:
                case ir.Let(var, value) if value.dtype.is_integer:
                    known[var] = _range(value, known)
                case ir.For(var, start, stop, body, step):
                    first, last, stride = (_range(bound, known) for bound in (start, stop, step))
                    high = last.high - 1
                    if first.low == first.high and stride.low == stride.high > 0:
                        high -= (high - first.low) % stride.low
                    if first.low <= high:
                        self.block(body, known | {var: Range(first.low, high)})
                case ir.If(condition, then, otherwise):
                    self.block(then, _given(ir.conjuncts(condition), known))
                    self.block(otherwise, known)
                case _:
                    for inner in ir.blocks(stmt):
                        self.block(inner, known)

    def _operands(self, stmt: ir.Stmt, known: _Known) -> None:
        for root in ir.expressions(stmt):
            for node, conditions in selected_when(list(ir.nodes(root))).items():
                if isinstance(node, ir.Var) and node.dtype is ir.ADDRESS:  # handled as a number
                    self.offsets[node] = _EVERYWHERE
                elif isinstance(node, ir.Access) and (base := node.buffer.root.base) is not None:
                    mask = ir.conjuncts(stmt.mask) if isinstance(stmt, ir.Atomic) and node is stmt.target else ()
                    is_element = isinstance(node, ir.Load) or (isinstance(stmt, ir.Store | ir.Atomic) and node is root)
                    low, high = _bytes(node, _given((*conditions, *mask), known)) if is_element else _EVERYWHERE
                    before = self.offsets.get(base, (low, high))
                    self.offsets[base] = min(before[0], low), max(before[1], high)


def _bytes(access: ir.Access, known: _Known) -> tuple[int, int]:
    buffer = access.buffer
    low, high, _ = _range(buffer.offset, known)
    for index, stride in zip(access.args, buffer.strides, strict=True):
        ends = [at * step for at in _range(index, known)[:2] for step in _range(stride, known)[:2]]
        low, high = low + min(ends), high + max(ends)
    return low * buffer.dtype.bits // 8, buffer.dtype.bytes_for(high + 1)


def _range(root: ir.Expr, known: Mapping[ir.Expr, Range]) -> Range:
    done: _Known = {}
    for node in ir.nodes(root):
        if node in known:
            done[node] = known[node]
        elif isinstance(node, ir.Apply) and node.dtype.is_integer and not node.args[-1].dtype.is_float:
            done[node] = ranges.of_operator(node.op, node.dtype, [done[arg] for arg in node.args])
        else:
            done[node] = node.range
    return done[root]


def _given(conditions: Sequence[ir.Expr], known: _Known) -> _Known:
    """What is known where some conditions hold. A mask bounds the very expression that an index is made of."""
    known = dict(known)
    for condition in conditions:
        if isinstance(condition, ir.Apply) and condition.op in ("lt", "le") and not condition.reads_memory:
            small, large = condition.args
            if small.dtype.is_integer:
                below, above, gap = _range(small, known), _range(large, known), condition.op == "lt"
                if below.low + gap <= above.high:
                    known[small] = Range(below.low, min(below.high, above.high - gap))
                    known[large] = Range(max(above.low, below.low + gap), above.high)
    return known
