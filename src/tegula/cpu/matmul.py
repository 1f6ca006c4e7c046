"""Matrix products as calls of a register-blocked micro-kernel.

The micro-kernel wants operands of the type that it sums in, and the rows of `b` and `c` in whole vectors. A tile that
feeds a product is therefore *kept* in that type, with padded rows, and in the order of the memory it comes from, so
whatever fills it packs it on the way. Only an operand that is transposed, ragged or shared with a view takes a copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from tegula import ir
from tegula.codegen.syntax import tag
from tegula.cpu.costs import CACHE_LINE, is_contiguous
from tegula.cpu.tiles import copy, fixed
from tegula.hardware.devices import Cpu
from tegula.passes.context import Context

_T = TypeVar("_T")
MOST_ROWS = 8
TRANSPOSED = 8
"""The side of the square that the support code transposes."""


def lower_products(block: ir.Block, cpu: Cpu, context: Context) -> ir.Block:
    def rule(stmt: ir.Stmt) -> ir.Block:
        if not isinstance(stmt, ir.Matmul):
            return (stmt,)
        build = ir.Builder(stmt.loc)
        _product(build, stmt, cpu, context)
        return build.finish()

    return ir.transform(_keep_packed(block), rule)


def _sum_type(stmt: ir.Matmul) -> ir.DType:
    dtypes = [region.buffer.dtype for region in (stmt.a, stmt.b, stmt.c)]
    wide = any(dtype.bits == 64 for dtype in dtypes)
    if any(dtype.is_float for dtype in dtypes):
        return ir.FLOAT64 if wide else ir.FLOAT32
    return ir.INT64 if wide else ir.INT32


def _padded(extents: tuple[int, ...], dtype: ir.DType) -> tuple[int, ...]:
    """With rows an odd number of cache lines long, a column of lines spreads over all of the cache's sets."""
    line = CACHE_LINE * 8 // dtype.bits
    return (*extents[:-1], (-(-extents[-1] // line) | 1) * line)


def _keep_packed(block: ir.Block) -> ir.Block:
    """Give the operands of products their padded rows, and `a` and `b` the type that holds them widened."""
    products = [stmt for stmt in ir.walk(block) if isinstance(stmt, ir.Matmul)]
    if not products:
        return block
    fixed_form = ir.pinned_buffers(block)
    fixed_form.update(stmt.target.buffer.root for stmt in ir.walk(block) if isinstance(stmt, ir.Atomic))
    types: dict[ir.Buffer, ir.DType] = {}
    for stmt in products:
        wide = _sum_type(stmt)
        for buffer in (stmt.a.buffer, stmt.b.buffer):
            types[buffer] = wide if wide.is_float == buffer.dtype.is_float else buffer.dtype
    types.update({stmt.c.buffer: stmt.c.buffer.dtype for stmt in products})
    movable = {buffer for buffer in types if buffer.root not in fixed_form and not buffer.linear}
    bodies = [block, *(inner for stmt in ir.walk(block) for inner in ir.blocks(stmt))]
    flipped = {buffer for body in bodies for buffer in _filled_by_columns(body) if buffer in movable}
    flipped -= {stmt.c.buffer for stmt in products}

    def in_order(buffer: ir.Buffer, items: tuple[_T, ...]) -> tuple[_T, ...]:
        return items[::-1] if buffer in flipped else items

    packed = {
        old: ir.allocate(old.name, dtype, _padded(in_order(old, old.extents), dtype), old.scope, old.loc)
        for old, dtype in types.items()
        if old in movable
    }

    def moved(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Access) or node.buffer not in packed:
            return node
        return ir.cast(node.moved(packed[node.buffer], in_order(node.buffer, node.args)), node.dtype)

    def turned(region: ir.Region) -> ir.Region:
        return replace(region, axes=tuple(1 - axis for axis in region.axes)) if region.buffer in flipped else region

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Matmul):
            stmt = replace(stmt, a=turned(stmt.a), b=turned(stmt.b))
        stmt = ir.map_operands(stmt, lambda operand: ir.rewrite(operand, moved))
        return (
            replace(stmt, value=ir.cast(stmt.value, stmt.target.buffer.dtype)) if isinstance(stmt, ir.Store) else stmt
        )

    return ir.transform(block, rule)


def _filled_by_columns(block: ir.Block) -> Iterator[ir.Buffer]:
    """The operands of a block's products that it loads from memory in which their columns are contiguous."""
    operands = {side.buffer for stmt in block if isinstance(stmt, ir.Matmul) for side in (stmt.a, stmt.b)}
    for loop in block if operands else ():
        match loop:
            case ir.Parallel(body=(ir.Store(ir.Address(buffer, (ir.Var() as row, ir.Var() as column))) as store,)):
                loads = [access for access in ir.accesses(store) if access.buffer.scope is ir.Scope.GLOBAL]
                down, across = (any(is_contiguous(load, var) for load in loads) for var in (row, column))
                if buffer in operands and down and not across:
                    yield buffer


def _steps(region: ir.Region) -> list[ir.Expr]:
    return [region.buffer.strides[axis] for axis in region.axes]


def _product(build: ir.Builder, stmt: ir.Matmul, cpu: Cpu, context: Context) -> None:
    dtype = _sum_type(stmt)
    lanes = cpu.vector_bytes * 8 // dtype.bits
    a, b, c = (fixed(build, region) for region in (stmt.a, stmt.b, stmt.c))
    accumulate = build.snapshot("accumulate", stmt.accumulate)
    (height, depth), width = a.shape, -(-c.shape[1] // lanes) * lanes

    def scratch(region: ir.Region, columns: int) -> ir.Region:
        shape = _padded((region.shape[0], columns), dtype)
        buffer = build.allocate(f"{region.buffer.name}_packed", dtype, shape, ir.Scope.FRAGMENT)
        build.fill(ir.Region(buffer.at(0, region.shape[1]), (shape[0], columns - region.shape[1]), (0, 1)), 0)
        return ir.Region(buffer.at(0, 0), region.shape, (0, 1))

    def suits(region: ir.Region) -> bool:
        return region.buffer.dtype is dtype and _steps(region)[1] is ir.ONE and region.shape[1] == width

    if a.buffer.dtype is not dtype or a.buffer.root is c.buffer.root:
        a = _pack(build, a, scratch(a, depth))
    if packs_all := b.shape[1] != width or b.buffer.root is c.buffer.root:
        b = _pack(build, b, scratch(b, width))
    sums = c if suits(c) else scratch(c, width)
    if sums is not c:
        with build.when(accumulate):
            _pack(build, c, sums)

    most_vectors = 4 if cpu.vector_registers >= 32 else 2
    element = tag(dtype if dtype.is_float else ir.integer_type(dtype.bits, signed=False))
    for vectors, first_panel, panels in _cut(width // lanes, most_vectors):
        most_rows = min((cpu.vector_registers - vectors - 2) // vectors, MOST_ROWS)
        with _blocks(build, "column", first_panel * lanes, panels, vectors * lanes) as column:
            panel = ir.Region(b.at(0, column), (depth, vectors * lanes), b.axes)
            if not (packs_all or suits(b)):  # a panel at a time, which is then in the nearest cache
                panel = _pack(build, panel, scratch(panel, vectors * lanes))
            for rows, row in _in_one_loop(build, "row", _cut(height, most_rows)):
                operands = (sums.at(row, column), _steps(sums)[0], a.at(row, 0), *_steps(a), panel.corner)
                name = f"tg_product_{element}x{lanes}_{rows}x{vectors}"
                build.emit(ir.Extern(name, (*operands, _steps(panel)[0], ir.Const(depth), accumulate)))
    if sums is not c:
        copy(build, sums, c)
    context.remark("cpu-product", f"the product sums in {dtype}, with vectors of {lanes}", stmt.loc)


def _cut(extent: int, most: int) -> list[tuple[int, int, int]]:
    """Runs (size, start, count) of as few blocks as will cover an extent, in at most two sizes."""
    blocks = -(-extent // most)
    size, larger = divmod(extent, blocks)
    return [run for run in ((size + 1, 0, larger), (size, larger * (size + 1), blocks - larger)) if run[2]]


@contextmanager
def _blocks(build: ir.Builder, name: str, start: int, count: int, size: int) -> Iterator[ir.Expr]:
    with build.for_(name, count) as index:
        yield index * size + start


def _in_one_loop(build: ir.Builder, name: str, runs: list[tuple[int, int, int]]) -> Iterator[tuple[int, ir.Expr]]:
    """The size and the start of the blocks of one or two runs. Prefetches are spread over a single loop's trips."""
    with build.for_(name, sum(count for *_, count in runs)) as index:
        first, branches = 0, []
        for size, start, count in runs:
            with build.block() as branch:
                yield size, (index - first) * size + start
            first += count
            branches.append(tuple(branch))
        build.emit(ir.If(index < runs[0][2], *branches))


def _pack(build: ir.Builder, source: ir.Region, target: ir.Region) -> ir.Region:
    """Copy into a row-major region, and give that region."""
    transposes = _steps(source)[0] is ir.ONE and target.buffer.dtype.bits == 32
    if not transposes or any(extent % TRANSPOSED for extent in source.shape):
        copy(build, source, target)
        return target
    if source.buffer.dtype is not target.buffer.dtype:
        widened = build.allocate("widened", target.buffer.dtype, source.shape[::-1], ir.Scope.FRAGMENT).region
        copy(build, source.transposed(), widened)
        source = widened.transposed()
    height, width = (extent // TRANSPOSED for extent in source.shape)
    with _blocks(build, "row", 0, height, TRANSPOSED) as row, _blocks(build, "column", 0, width, TRANSPOSED) as column:
        operands = target.at(row, column), _steps(target)[0], source.at(row, column), _steps(source)[1]
        build.emit(ir.Extern(f"tg_transpose_{TRANSPOSED}x{TRANSPOSED}", operands))
    return target
