"""Choose each product's instruction and its grid of warps. That fixes the layouts from which all others follow."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.layouts.coalescing import wishes_of
from tegula.cuda.matmul import fma, shapes
from tegula.cuda.matmul.operands import through_accumulator
from tegula.cuda.matmul.tiling import (
    fixed_buffers,
    runs_along_rows,
    starts_at_multiple,
    swizzle_buffers,
    widest_swizzle,
)
from tegula.cuda.memory.banks import spread_over_banks
from tegula.errors import CompileError
from tegula.hardware.devices import WARP, WARPGROUP, Gpu
from tegula.ir.simplify import simplify
from tegula.layout import FragmentLayout
from tegula.passes.context import Context
from tegula.passes.groups import Group, transform_groups, walk_groups
from tegula.passes.tiles import frequencies

Warps = tuple[int, int]
_LONGEST_RUN = 8
"""Elements of 16 bits in the widest access."""


def choose_instructions(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """Expects `place_operands` to have run."""
    products = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Matmul)]
    if not products:
        _check_lent_layouts(kernel.body)
        return spread_over_banks(kernel, context)
    chained = len({product.c.buffer for product in products}) > 1
    registers = gpu.registers_for(kernel.threads + -kernel.threads % WARPGROUP, max(kernel.min_blocks, 1))
    chooser = _Chooser(gpu, context, kernel.body, _leaders(kernel), fixed_buffers(kernel.body), chained, registers)
    body = chooser.block(kernel.body, Group(0, kernel.threads))
    _check_lent_layouts(body)
    body = ir.replace_buffers(body, {f: replace(f, layout=layout) for f, layout in chooser.layouts.items()})
    body = swizzle_buffers(body, chooser.panel_units)
    return replace(kernel, body=_settle_asynchrony(body) if chooser.lost_asynchrony else body)


def _leaders(kernel: ir.Kernel) -> dict[ir.Buffer, tuple[ir.Matmul, Group]]:
    """Multiply-adds can take any layout, so one that the tensor cores run most often decides, or else the first."""
    runs, placed = frequencies(kernel.body), walk_groups(kernel.body, Group(0, kernel.threads))
    products = [(stmt, group) for stmt, group in placed if isinstance(stmt, ir.Matmul)]
    products.sort(key=lambda key: (_tensor_core_obstacle(*key) is not None, -runs[key[0]]))
    return {product.c.buffer: (product, group) for product, group in reversed(products)}


def _check_lent_layouts(body: ir.Block) -> None:
    """C++ can know the layout of a fragment that the user laid out, or that `wgmma` can hold in only one way."""
    known: set[ir.Buffer] = set()
    for product in ir.walk(body):
        if isinstance(product, ir.Matmul) and product.unit == "wgmma":
            by_rows = product.split == "rows" and product.warps == (product.c.shape[0] // shapes.ROWS, 1)
            known.update([product.c.buffer, product.a.buffer] if by_rows or product.warps == (4, 1) else [])
    for call in ir.walk(body):
        for fragment in call.fragments if isinstance(call, ir.TileExtern) else ():
            if fragment.layout is None and fragment not in known:
                message = f"C++ cannot know which elements of the fragment {fragment.name} each thread holds"
                raise CompileError(message, call.loc, "give it a T.Fragment by T.annotate_layout, or use T.alloc_local")


def _settle_asynchrony(body: ir.Block) -> ir.Block:
    """The user's waits count products, so if one of those could not stay asynchronous, none may."""
    foreign = any(isinstance(stmt, ir.TileExtern) for stmt in ir.walk(body))  # it may start products of its own

    def rule(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
        if isinstance(stmt, ir.MatmulWait) or (isinstance(stmt, ir.Call) and stmt.operation.needs == "wgmma"):
            return stmt if foreign else ()
        return replace(stmt, asynchronous=False) if isinstance(stmt, ir.Matmul) else stmt

    return ir.transform(body, rule)


@dataclass
class _Chooser:
    gpu: Gpu
    context: Context
    body: ir.Block
    leaders: dict[ir.Buffer, tuple[ir.Matmul, Group]]
    """For each result, the product that decides its layout."""
    fixed: set[ir.Buffer]
    chained: bool
    """Whether results may feed other products, which is free only if each warp holds whole rows."""
    registers: int
    """The most that a thread can have at launch."""
    layouts: dict[ir.Buffer, FragmentLayout] = field(default_factory=dict)
    panel_units: dict[ir.Buffer, int] = field(default_factory=dict)
    """For each of wgmma's shared operands, a number of elements that its panels' width must divide."""
    lost_asynchrony: bool = False
    chosen: dict[tuple[ir.Matmul, Group], ir.Block] = field(default_factory=dict)

    @cached_property
    def results(self) -> set[ir.Buffer]:
        """The products' results, and the fragments that are computed from them."""
        found = {stmt.c.buffer for stmt in ir.walk(self.body) if isinstance(stmt, ir.Matmul)}
        for effects in (ir.effects(stmt) for stmt in ir.walk(self.body) if isinstance(stmt, ir.Parallel | ir.Copy)):
            if not found.isdisjoint(effects.reads):
                found.update(buffer for buffer in effects.writes if buffer.scope is ir.Scope.FRAGMENT)
        return found

    @cached_property
    def runs(self) -> dict[ir.Stmt, int]:
        return frequencies(self.body)

    def block(self, block: ir.Block, group: Group) -> ir.Block:
        return transform_groups(block, group, self.statement)

    def statement(self, stmt: ir.Stmt, group: Group) -> ir.Block:
        if not isinstance(stmt, ir.Matmul):
            return (stmt,)
        leader = self.leaders.pop(stmt.c.buffer, (stmt, group))
        for key in (leader, (stmt, group)):
            if key not in self.chosen:
                self.chosen[key] = self.product(*key)
        chosen = self.chosen[stmt, group]
        kept = any(isinstance(new, ir.Matmul) and new.asynchronous for new in chosen)
        self.lost_asynchrony |= stmt.asynchronous and not kept
        return chosen

    def product(self, product: ir.Matmul, group: Group) -> ir.Block:
        c, operand, threads = product.c.buffer, product.a.buffer.dtype, group.count
        if not _accumulates_in(c.dtype, operand):
            return self.block(tuple(through_accumulator(product, _natural_sum(operand))), group)
        if operand.kind == "float" and operand.bits == 8 and self.widens(product, group):
            return self.block(_widened(product), group)
        if obstacle := _tensor_core_obstacle(product, group):
            by_choice = operand is ir.FLOAT32 and not product.tf32
            self.context.remark(
                obstacle.code, f"this product does not use the tensor cores: {obstacle}", product.loc, not by_choice
            )
            along = fma.contiguous_axis(c, self.body, self.context)
            runs = fma.operand_runs(product) if self.runs.get(product, 1) > 1 else None  # else the store counts more
            layout = self.layouts.setdefault(c, c.layout or fma.blocked_layout(c.extents, threads, along, runs))
            *copies, product = _in_shared(product)
            return *copies, *fma.as_loops(product, layout if runs_along_rows(product.c) else layout.transposed())

        grids = shapes.warp_grids(product.c.shape, threads)
        if settled := self.layouts.get(c, c.layout):
            held = {self.result_layout(product, warps, threads): warps for warps in grids}
            lent = any(isinstance(stmt, ir.TileExtern) and c in stmt.fragments for stmt in ir.walk(self.body))
            fitting = (w for each, w in held.items() if (each == settled if lent else each.threads == settled.threads))
            if (own := next(fitting, None)) is None:
                return self.block(tuple(through_accumulator(product, c.dtype)), group)
            grids = [own]
        product = self.instruction(product, grids, group)
        self.layouts[c] = self.result_layout(product, product.warps, threads)
        return self.with_operand_layout(product, threads)

    def widens(self, product: ir.Matmul, group: Group) -> bool:
        """Whether 8-bit floats go as float16, which `wgmma` can transpose. Beside it, `mma.sync` converts them too."""
        if not self.gpu.fp8_mma:
            return True
        suits = self.gpu.wgmma and self.context.options.wgmma and _wgmma_grids(product, group)
        if not suits or _lies_along_k(product) or _tensor_core_obstacle(product, group) or product.asynchronous:
            return False
        tiles = {buffer for stmt in (*self.body, *_widened(product)) for buffer in ir.buffers((stmt,))}
        if sum(tile.nbytes for tile in tiles if tile.scope is ir.Scope.SHARED) > self.gpu.shared_per_block:
            return False
        text = "the operands are widened to float16: 8-bit ones must be contiguous along K, so store B as (N, K)"
        self.context.remark("wgmma-operands", text, product.loc, missed=True)
        return True

    def result_layout(self, product: ir.Matmul, warps: Warps, threads: int) -> FragmentLayout:
        layout = shapes.accumulator_layout(product.c.shape, warps, threads)
        layout = shapes.with_adjacent_rows(layout, warps[0], self.row_run(product, warps))
        return layout if runs_along_rows(product.c) else layout.transposed()

    def row_run(self, product: ir.Matmul, warps: Warps) -> int:
        """How many neighbouring rows a thread takes. Those of a transposed result are neighbours in memory.

        If the packed weights run along K, though, rows that are so far apart fall into the same banks.
        """
        a, rows = product.a.buffer, product.c.shape[0]
        if runs_along_rows(product.c) or a.scope is not ir.Scope.FRAGMENT:
            return 1
        loops = (s for s in ir.walk(self.body) if isinstance(s, ir.Parallel) and a in ir.effects(s).writes)
        along_k = any(wish.axis == 1 and not wish.is_global for s in loops for wish in wishes_of(s, self.context))
        return 1 if along_k else gcd(_LONGEST_RUN, 2 * rows // (shapes.ROWS * warps[0]))

    def instruction(self, product: ir.Matmul, grids: list[Warps], group: Group) -> ir.Matmul:
        if self.gpu.wgmma and self.context.options.wgmma and product.tf32 != 3:  # that splits operands in registers
            fitting = [warps for warps in _wgmma_grids(product, group) if warps in grids]
            obstacle = Unsuited("wgmma-rows", "each warpgroup of 128 threads needs a multiple of 64 rows")
            for warps in sorted(fitting, reverse=True):
                units = _panel_units(product, warps)
                if (found := self.wgmma_obstacle(product, warps, units)) is None:
                    for buffer, unit in units:
                        self.panel_units[buffer] = gcd(unit, self.panel_units.get(buffer, 0))
                    self.context.remark("wgmma", f"wgmma, on {warps[0] // 4} x {warps[1]} warpgroups", product.loc)
                    return replace(product, unit="wgmma", warps=warps)
                obstacle = found
            self.context.remark(
                obstacle.code, f"this product uses mma.sync, not wgmma: {obstacle}", product.loc, missed=True
            )
        warps = min(grids, key=lambda warps: self.cost(product, warps))
        self.context.remark("mma", f"mma.sync, on {warps[0]} x {warps[1]} warps", product.loc)
        return replace(product, unit="mma", warps=warps, asynchronous=False)

    def cost(self, product: ir.Matmul, warps: Warps) -> tuple[int, int]:
        """Use every warp; then keep rows whole where that matters, or else read as little shared memory as can be."""
        (rows, columns), (down, across) = product.c.shape, warps
        if product.split == "columns":
            return -down * across, down
        if product.split == "rows" or self.chained or product.a.buffer.scope is ir.Scope.FRAGMENT:
            return -down * across, across
        return -down * across, rows // down + columns // across

    def wgmma_obstacle(self, product: ir.Matmul, warps: Warps, units: list[tuple[ir.Buffer, int]]) -> Unsuited | None:
        operands = [side for side in (product.a, product.b.transposed()) if side.buffer.scope is ir.Scope.SHARED]
        if product.a.buffer.dtype.bits != 16 and not _lies_along_k(product):
            return Unsuited(
                "wgmma-operands", "operands that are not 16 bits wide must be contiguous along K, so store B as (N, K)"
            )
        piece = shapes.piece_width(product.c.shape[1] // warps[1])
        if product.a.buffer.dtype.is_integer and piece > 32 and piece % 16:
            return Unsuited(
                "wgmma-operands", f"integer products need a multiple of 16 columns in each instruction, not {piece}"
            )
        if shapes.wgmma_registers(product, warps) > self.registers:
            return Unsuited(
                "wgmma-registers",
                f"so wide a tile needs more than the {self.registers} registers that each of these threads has",
            )
        if product.c.size >= self.gpu.registers_per_multiprocessor:
            return Unsuited("wgmma-registers", "its result alone would take all of a multiprocessor's registers")
        if not all(starts_at_multiple(side, -2, 8) for side in operands):
            return Unsuited("wgmma-operands", "an operand starts at a row that is not a multiple of 8")
        for buffer, unit in units:
            tiling = buffer.tiling if buffer in self.fixed else widest_swizzle(buffer, unit)
            if tiling is None or unit % tiling.panel_width:
                return Unsuited(
                    "unswizzled",
                    f"{buffer.name} cannot be swizzled: its layout is fixed, or its rows do not come in 32 bytes",
                )
        return None

    def with_operand_layout(self, product: ir.Matmul, threads: int) -> ir.Block:
        a = product.a.buffer
        if a.scope is not ir.Scope.FRAGMENT:
            return (product,)
        pairs = product.unit == "mma" and a.dtype is ir.FLOAT32 and a in self.results
        wanted = shapes.operand_layout(a.extents, a.dtype, product.warps, threads, pairs)
        wanted = shapes.with_adjacent_rows(wanted, product.warps[0], self.row_run(product, product.warps))
        if self.layouts.setdefault(a, a.layout or wanted) == wanted:
            return (product,)
        own = ir.allocate(f"{a.name}_operand", a.dtype, a.extents, ir.Scope.FRAGMENT, product.loc)
        self.layouts[own] = wanted
        return ir.Copy(product.a, own.region, loc=product.loc), replace(product, a=own.region)


def _natural_sum(operand: ir.DType) -> ir.DType:
    if operand.is_float:
        return ir.FLOAT64 if operand is ir.FLOAT64 else ir.FLOAT32
    return ir.INT64 if operand.bits == 64 else ir.INT32


def _accumulates_in(total: ir.DType, operand: ir.DType) -> bool:
    natural = _natural_sum(operand)
    return total is natural or total is operand is ir.FLOAT16 or (total.kind == natural.kind and total.bits == 64)


def _tensor_core_obstacle(product: ir.Matmul, group: Group) -> Unsuited | None:
    operand, total = product.a.buffer.dtype, product.c.buffer.dtype
    if operand not in shapes.OPERAND_NAMES or total not in shapes.ACCUMULATOR_NAMES:
        return Unsuited("operand-type", f"they take no {operand} operands with a {total} result")
    if operand is ir.FLOAT32 and not product.tf32:
        return Unsuited("no-tf32", "they would round the operands to tf32")
    if not group.is_whole_warps:
        return Unsuited("partial-warps", "they need whole warps of 32 threads")
    depth = shapes.step_depth(operand)
    if not shapes.warp_grids(product.c.shape, group.count) or product.a.shape[1] % depth:
        return Unsuited("product-shape", f"M, N and K must be multiples of {shapes.ROWS}, {shapes.COLUMNS} and {depth}")
    return None


def _wgmma_grids(product: ir.Matmul, group: Group) -> list[Warps]:
    whole_groups = group.first % WARPGROUP == 0 and group.count % WARPGROUP == 0
    grids = shapes.warp_grids(product.c.shape, group.count) if whole_groups else []
    return [(down, across) for down, across in grids if down % 4 == 0 and down * across * WARP == group.count]


def _lies_along_k(product: ir.Matmul) -> bool:
    sides = product.a, product.b.transposed()
    return all(runs_along_rows(side) for side in sides if side.buffer.scope is ir.Scope.SHARED)


def _panel_units(product: ir.Matmul, warps: Warps) -> list[tuple[ir.Buffer, int]]:
    """Each warpgroup's part of an operand must start on a panel of its swizzle, or lie within one along K."""
    pieces = 64, shapes.piece_width(product.c.shape[1] // warps[1])

    def unit(side: ir.Region, piece: int) -> int:
        start, depth = simplify(side.corner.args[-1]).range.multiple, side.shape[1]
        if not runs_along_rows(side):
            return gcd(start, piece)
        return 0 if depth.bit_count() == 1 and start % depth == 0 else start

    return [
        (side.buffer, unit(side, piece))
        for side, piece in zip((product.a, product.b.transposed()), pieces, strict=True)
        if side.buffer.scope is ir.Scope.SHARED
    ]


def _in_shared(product: ir.Matmul) -> tuple[*tuple[ir.Stmt, ...], ir.Matmul]:
    a = product.a
    if a.buffer.scope is ir.Scope.SHARED:
        return (product,)
    twin = ir.allocate(f"{a.buffer.name}_shared", a.buffer.dtype, a.shape, ir.Scope.SHARED, product.loc).region
    return ir.Copy(a, twin, loc=product.loc), replace(product, a=twin)


def _widened(product: ir.Matmul) -> ir.Block:
    """A product of 8-bit floats as one of float16, which holds each of them exactly."""

    def wide(side: ir.Region) -> ir.Region:
        way = 1 if runs_along_rows(side) else -1
        twin = ir.allocate(f"{side.buffer.name}_wide", ir.FLOAT16, side.shape[::way], side.buffer.scope, product.loc)
        return twin.region if way == 1 else twin.region.transposed()

    a, b = wide(product.a), wide(product.b)
    return ir.Copy(product.a, a, loc=product.loc), ir.Copy(product.b, b, loc=product.loc), replace(product, a=a, b=b)
