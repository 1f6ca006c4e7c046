"""The rules that every kernel keeps, before and after each pass. A breach is a fault in Tegula, not in the kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tegula.errors import InternalError, describe
from tegula.ir import stmt as ops
from tegula.ir.buffer import Buffer, Region, Scope
from tegula.ir.expr import Access, Address, Apply, Const, Expr, Var, nodes
from tegula.ir.kernel import Kernel
from tegula.ir.operators import OPERATORS
from tegula.ir.stmt import Block, Stmt
from tegula.ir.text import block_text
from tegula.ir.types import BOOL
from tegula.ir.visit import blocks, bound_by, expressions, map_blocks, walk

_KINDS = {
    "any": ("bool", "int", "uint", "float"),
    "number": ("int", "uint", "float"),
    "integer": ("int", "uint"),
    "bits": ("bool", "int", "uint"),
    "float": ("float",),
}
_ATOMIC_OPERANDS = {"load": 0, "cas": 2}


@dataclass(frozen=True)
class _Place:
    """What surrounds a statement."""

    threads: range
    in_loop: bool = False
    in_parallel: bool = False


def verify(kernel: Kernel) -> None:
    """Raise `InternalError` at the first statement that breaks a rule of the IR."""
    local = {var for stmt in walk(kernel.body) for var in bound_by(stmt)}
    local -= {*kernel.block_ids, kernel.thread}  # a persistent kernel binds its own block ids
    checked: set[Expr] = set()

    def check(block: Block, visible: set[Var], place: _Place) -> None:
        visible = set(visible)
        for stmt in block:
            operands = expressions(stmt)
            unbound = {var for operand in operands for var in operand.vars if var in local and var not in visible}
            faults = [f"{var.name} is used outside its scope" for var in unbound]
            faults += [f"{var.name} is bound again inside its own scope" for var in bound_by(stmt) if var in visible]
            for node in nodes(*operands, skip=checked.__contains__):
                checked.add(node)
                faults += _node_faults(node)
            faults += (*_scalar_faults(stmt), *_control_faults(stmt, place), *_tile_faults(stmt))
            if faults:
                text = block_text((map_blocks(stmt, lambda _: ()),))
                raise InternalError(describe(f"invalid IR in {kernel.name}: {faults[0]}, in `{text}`", stmt.loc))
            for inner in blocks(stmt):
                check(inner, visible.union(bound_by(stmt)), _inside(stmt, place))
            if not blocks(stmt):
                visible.update(bound_by(stmt))

    check(kernel.body, set(), _Place(range(kernel.threads)))


def _inside(stmt: Stmt, place: _Place) -> _Place:
    match stmt:
        case ops.For() | ops.While():
            return replace(place, in_loop=True)
        case ops.Parallel():
            return replace(place, in_loop=False, in_parallel=True)
        case ops.Threads(first, count):
            return replace(place, threads=range(first, first + count))
    return place


def _node_faults(node: Expr) -> Iterator[str]:
    match node:
        case Access(buffer, indices):
            if not all(index.dtype.is_integer for index in indices):
                yield f"an index of {buffer.name} is no integer"
            yield from _buffer_faults(buffer)
        case Apply("select", (condition, a, b)):
            if condition.dtype is not BOOL or not a.dtype is b.dtype is node.dtype:
                yield "select takes a bool and two values of its own type"
        case Apply("bitcast", (a,)) if a.dtype.bits != node.dtype.bits:
            yield f"a bitcast from {a.dtype} to {node.dtype} changes the size"
        case Apply(op, args):
            operator, dtype = OPERATORS[op], args[0].dtype
            if len(args) != operator.arity or any(arg.dtype is not dtype for arg in args):
                yield f"{op} takes {operator.arity} operands of one type"
            if dtype.kind not in _KINDS[operator.takes]:
                yield f"{op} does not take {dtype}"
            if "cast" not in op and node.dtype is not (BOOL if operator.predicate else dtype):
                yield f"{op} of {dtype} does not give {node.dtype}"


def _buffer_faults(buffer: Buffer) -> Iterator[str]:
    if buffer.origin and (buffer.origin.origin or buffer.origin.scope is not buffer.scope):
        yield f"the origin of {buffer.name} is a view, or has another scope"
    if buffer.origin and buffer.scope is Scope.FRAGMENT:
        yield f"the fragment {buffer.name} is a view"
    if buffer.fill is not None and buffer.fill.dtype is not buffer.dtype:
        yield f"the fill of {buffer.name} has another type"
    if buffer.scope is not Scope.GLOBAL:
        if not all(isinstance(extent, Const) for extent in buffer.shape):
            yield f"{buffer.name} has no constant shape"
    elif (base := buffer.root.base) is None:
        yield f"{buffer.name} has no address"
    elif any(part.reads_memory for part in (base, buffer.offset, *buffer.shape, *buffer.strides)):
        yield f"the place or the shape of {buffer.name} reads memory"


def _scalar_faults(stmt: Stmt) -> Iterator[str]:
    match stmt:
        case ops.Let(var, value) if var.dtype is not value.dtype:
            yield f"a {var.dtype} variable is bound to a {value.dtype}"
        case ops.Store(target) | ops.Atomic(_, target) if not isinstance(target, Address):
            yield "the target is no address"
        case ops.Store(target, value) if value.dtype is not target.buffer.dtype:
            yield f"a {value.dtype} is stored to a {target.buffer.dtype} buffer"
        case ops.Atomic(op, target, operands, result, mask):
            if len(operands) != _ATOMIC_OPERANDS.get(op, 1) or mask.dtype is not BOOL:
                yield f"wrong operands for an atomic {op}"
            if any(value is not None and value.dtype is not target.buffer.dtype for value in (*operands, result)):
                yield "an atomic's values have another type than its buffer"
            if target.buffer.scope not in (Scope.GLOBAL, Scope.SHARED):
                yield "an atomic is on neither global nor shared memory"
        case ops.If(condition) | ops.While(condition) | ops.Assert(condition) if condition.dtype is not BOOL:
            yield "the condition is no bool"


def _control_faults(stmt: Stmt, place: _Place) -> Iterator[str]:
    match stmt:
        case ops.For(var, start, stop, _, step):
            if any(bound.reads_memory or bound.dtype is not var.dtype for bound in (start, stop, step)):
                yield "a loop's bounds read memory, or have another type than its variable"
            if step.range.high <= 0:
                yield "a loop's step is not positive"
        case ops.Break() | ops.Continue() if not place.in_loop:
            yield "there is no loop to leave"
        case ops.Return() | ops.TileOp() | ops.Threads() if place.in_parallel:
            yield "this cannot be inside a parallel loop"
        case ops.Threads(first, count) if not place.threads.start <= first < first + count <= place.threads.stop:
            yield "the threads are not among those that reach here"


def _tile_faults(stmt: Stmt) -> Iterator[str]:
    match stmt:
        case ops.Parallel(coords, shape):
            if len(coords) != len(shape) or min(shape, default=1) <= 0:
                yield "a parallel loop needs one variable for each positive extent"
            elif any(var.range.low > 0 or var.range.high < n - 1 for var, n in zip(coords, shape, strict=True)):
                yield "a parallel loop runs outside its variable's range"
        case ops.Copy(source, target):
            yield from (*_region_faults(source), *_region_faults(target))
            if source.shape != target.shape:
                yield "a copy's regions differ in shape"
        case ops.Matmul(a, b, c, accumulate):
            yield from (*_region_faults(a), *_region_faults(b), *_region_faults(c))
            if len(a.shape) != 2 or a.shape[1:] != b.shape[:1] or c.shape != (a.shape[0], *b.shape[1:]):
                yield "a product's shapes do not agree"
            if any(region.buffer.scope not in (Scope.SHARED, Scope.FRAGMENT) for region in (a, b, c)):
                yield "a product's operands are neither shared nor fragments"
            left, right = a.buffer.dtype, b.buffer.dtype
            if left is not right and not (left.bits == right.bits == 8 and left.is_float == right.is_float):
                yield "a product's operands differ in type"
            if accumulate.dtype is not BOOL:
                yield "`accumulate` is no bool"
        case ops.Reduce() | ops.Scan():
            yield from _combining_faults(stmt)


def _region_faults(region: Region) -> Iterator[str]:
    buffer, axes = region.buffer, region.axes
    if len(set(axes)) != len(region.shape) or not set(axes) <= set(range(len(buffer.shape))):
        yield f"a region of {buffer.name} has wrong axes"
    elif buffer.scope is not Scope.GLOBAL and any(
        extent > buffer.extents[axis] for axis, extent in zip(axes, region.shape, strict=True)
    ):
        yield f"a region is larger than {buffer.name}"


def _combining_faults(stmt: ops.Reduce | ops.Scan) -> Iterator[str]:
    combiner, shape = stmt.combiner, stmt.sources[0].extents
    result_shape = shape if isinstance(stmt, ops.Scan) else shape[: stmt.axis] + shape[stmt.axis + 1 :]
    if any(buffer.scope is not Scope.FRAGMENT for buffer in (*stmt.sources, *stmt.results)):
        yield "only fragments are combined"
    if not 0 <= stmt.axis < len(shape) or any(source.extents != shape for source in stmt.sources):
        yield "the sources differ in shape, or lack the axis"
    if any(result.extents != result_shape for result in stmt.results):
        yield f"the results should have the shape {result_shape}"
    sides = (stmt.sources, stmt.results, combiner.left, combiner.right, combiner.results)
    if len({tuple(value.dtype for value in side) for side in sides}) != 1:
        yield "the combiner's types are not those of the fragments"
    if any(result.reads_memory for result in combiner.results):
        yield "the combiner reads memory"
    for node in nodes(*combiner.results):
        yield from _node_faults(node)
