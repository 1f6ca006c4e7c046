"""What one statement asks of each unit of a multiprocessor. These are counts; `cost.py` turns them into time."""

from __future__ import annotations

from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tegula import ir
from tegula.cuda.matmul import shapes
from tegula.hardware.devices import SCHEDULERS, WARP

_LANES = SCHEDULERS * WARP
"""Threads' instructions that a multiprocessor issues in a cycle."""
_SPECIAL_LANES = 16
_SHARED_BYTES = 128
_VECTOR_BYTES = 16
_INSTRUCTIONS_FOR_AN_ACCESS = 3
"""With its address and its mask."""
_SHORT_FUNCTIONS = frozenset({"exp", "exp2", "div", "sqrt", "rsqrt", "tanh"})
_LONG_FUNCTIONS = frozenset({"exp10", "expm1", "log", "log2", "log1p", "erf", "sin", "cos", "pow"})
_DIVISIONS = frozenset({"floordiv", "floormod", "truncdiv", "truncmod"})


class Work(NamedTuple):
    """A whole block's share of each unit: in cycles, but for the products' FLOPs and the bytes of global memory."""

    flops: float = 0
    """As of float16, by the fastest instruction."""
    issue: float = 0
    special: float = 0
    """On the unit for exponentials, reciprocals and conversions."""
    shared: float = 0
    loaded: float = 0
    stored: float = 0

    def plus(self, other: Work, times: float = 1) -> Work:
        return Work(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))


_KNOWN: WeakKeyDictionary[ir.Stmt, dict[int, Work]] = WeakKeyDictionary()
"""A kernel's candidates have most of their statements in common."""


def work_of(stmt: ir.Stmt, threads: int) -> Work:
    """Without the statements inside control flow."""
    known = _KNOWN.setdefault(stmt, {})
    if threads not in known:
        known[threads] = _counted(stmt, threads)
    return known[threads]


def _counted(stmt: ir.Stmt, threads: int) -> Work:
    match stmt:
        case ir.Matmul():
            return _product(stmt)
        case ir.Parallel(body=body):
            return _trips(body, stmt, threads)
        case ir.Reduce(sources) | ir.Scan(sources):
            held = sum(source.layout.register_count for source in sources if source.layout)
            return Work(issue=(held + 8) * (1 + isinstance(stmt, ir.Scan)) * threads / _LANES)
        case ir.Copy(source, target):
            moved = (_access(side.buffer, side.size, side is target) for side in (source, target))
            work = next(moved).plus(next(moved))
            return work._replace(issue=0) if stmt.mode == "bulk" else work
    return Work(issue=threads / _LANES)


def _product(product: ir.Matmul) -> Work:
    (rows, depth), columns, (down, across) = product.a.shape, product.c.shape[1], product.warps
    dtype, passes = product.a.buffer.dtype, product.bf16 / 2 or max(product.tf32, 1)
    flops = 2 * rows * columns * depth * dtype.bits / 16 * passes
    left = rows * across if product.a.buffer.scope is ir.Scope.SHARED else 0
    if product.unit == "wgmma":  # each instruction reads all of its columns of B for 64 rows
        return Work(flops, shared=dtype.bytes_for((left + rows // 64 * columns) * depth) / _SHARED_BYTES)
    read = dtype.bytes_for((left + down * columns) * depth)
    instructions = rows * columns * depth / (shapes.ROWS * shapes.COLUMNS * shapes.step_depth(dtype)) * passes
    return Work(flops, (instructions + read / (WARP * _VECTOR_BYTES)) / SCHEDULERS, shared=read / _SHARED_BYTES)


def _access(buffer: ir.Buffer, elements: float, writes: bool) -> Work:
    size = elements * buffer.dtype.bits / 8
    issue = size / _VECTOR_BYTES * _INSTRUCTIONS_FOR_AN_ACCESS / _LANES
    if buffer.scope is ir.Scope.GLOBAL:
        return Work(issue=issue, stored=size) if writes else Work(issue=issue, loaded=size)
    return Work(issue=issue, shared=size / _SHARED_BYTES) if buffer.scope is ir.Scope.SHARED else Work()


def _trips(body: ir.Block, loop: ir.Parallel, threads: int) -> Work:
    """A value is worked out once for each combination of the coordinates that it depends on."""
    inner = {var for stmt in ir.walk(body) for var in ir.bound_by(stmt)}

    def axes(node: ir.Expr) -> list[int]:
        return [axis for axis, var in enumerate(loop.vars) if var in node.vars or not inner.isdisjoint(node.vars)]

    def evaluations(node: ir.Expr) -> float:
        if loop.layout is None:
            return max(prod(loop.shape[axis] for axis in axes(node)), threads)
        varying = axes(node)
        return threads * prod(digit.extent for digit in loop.layout.registers if digit.axis in varying)

    work = Work()
    plain = [stmt for stmt in body if not ir.blocks(stmt)]
    values = [expr for stmt in body for expr in ir.expressions(stmt)]
    for node in ir.nodes(*values, skip=lambda node: isinstance(node, ir.Access)):
        if isinstance(node, ir.Apply):
            instructions, special = _instructions(node)
            work = work.plus(Work(issue=instructions / _LANES, special=special / _SPECIAL_LANES), evaluations(node))
    for access in dict.fromkeys(access for stmt in plain for access in ir.accesses(stmt)):
        elements = prod(loop.shape[axis] for axis in axes(access))
        work = work.plus(_access(access.buffer, elements, isinstance(access, ir.Address)))
    for stmt in body:
        for block in ir.blocks(stmt):
            work = work.plus(
                _trips(block, loop, threads), likely(trip_range(stmt), 1) if isinstance(stmt, ir.For) else 1
            )
    return work


def _instructions(node: ir.Apply) -> tuple[float, float]:
    """How many an operator takes, and how many of them run on the special unit."""
    if node.op.startswith("fast_"):
        return 1.5, 1
    if node.op in _SHORT_FUNCTIONS:
        return 7, 1
    if node.op in _LONG_FUNCTIONS:
        return 18, 2
    if node.op in _DIVISIONS and not isinstance(node.args[1], ir.Const):
        return 20, 2
    return (0.5 if node.op in ("cast", "mul") else 1), 0  # conversions come in pairs, and products fuse with sums


def trip_range(loop: ir.For) -> tuple[float, float]:
    low, high = ir.trip_count(loop.start, loop.stop, loop.step).range[:2]
    return max(low, 0), max(high, 0)


def likely(counts: tuple[float, float], usual: float) -> float:
    """A count of trips, if it is a constant. Otherwise the middle of its range, and at most the `usual` count."""
    low, high = counts
    return low if low == high else min((low + high) / 2, usual)
