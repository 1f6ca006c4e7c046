"""Compute C' = B'A' in place of C = AB, where that suits the tensor cores better.

Only a product's first operand can come from registers, and only its rows must come in 64s. So weights that a loop
unpacks become the first operand and never pass through shared memory, and a product with 16 rows gets `wgmma`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tegula import ir
from tegula.cuda.matmul import shapes
from tegula.cuda.matmul.operands import is_plain_fragment, loads_whole
from tegula.cuda.matmul.unpacking import Unpacked, as_unpacked
from tegula.hardware.devices import WARP, WARPGROUP, Gpu
from tegula.passes.context import Context
from tegula.passes.groups import Group
from tegula.passes.tiles import count_uses, movable_tiles, step_effects, steps

_SLICE_REGISTERS = 16
"""For each of the two slices of an unpacked operand that a thread holds at a time."""


def transpose_products(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """For the products in loops whose results feed no other product. Afterwards their `c` is a transposed region."""
    if not any(isinstance(stmt, ir.Matmul) for stmt in steps(kernel.body)):
        return kernel
    (reads, writes), tiles = count_uses(kernel.body), movable_tiles(kernel)
    once = {tile for tile in tiles if writes[tile] == 1 and tile.layout is None}
    wgmma = gpu.wgmma and context.options.wgmma
    turner = _Turner(kernel.body, tiles, once, {tile for tile in once if reads[tile] == 1}, wgmma, context)
    return replace(kernel, body=tuple(turner.block(kernel.body, Group(0, kernel.threads), False)))


@dataclass
class _Turner:
    body: ir.Block
    movable: set[ir.Buffer]
    written_once: set[ir.Buffer]
    used_once: set[ir.Buffer]
    wgmma: bool
    context: Context

    def block(self, block: ir.Block, group: Group, repeats: bool) -> ir.Block:
        done: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.Matmul) and repeats and self.is_free(stmt, group):
                done = list(self.with_product(tuple(done), stmt, group))
            elif isinstance(stmt, ir.TileOp):
                done.append(stmt)
            else:
                inside = repeats or isinstance(stmt, ir.For | ir.While)
                done.append(ir.map_blocks(stmt, partial(self.block, group=group.inside(stmt), repeats=inside)))
        return tuple(done)

    def is_free(self, product: ir.Matmul, group: Group) -> bool:
        """Whether the tensor cores take its types, and nothing depends on how its result is laid out."""
        operand, c = product.a.buffer.dtype, product.c.buffer
        sums_fp8 = operand.is_float and operand.bits == 8 and product.accumulate is not ir.FALSE
        if sums_fp8 and product.c.shape[0] % shapes.WGMMA_ROWS:
            return False  # wgmma would keep a long sum with fewer bits than mma.sync does
        return (
            operand in shapes.OPERAND_NAMES
            and (operand.bits == 16 or (operand.bits == 8 and self.wgmma))
            and c.dtype in shapes.ACCUMULATOR_NAMES
            and product.a.shape[1] % shapes.step_depth(operand) == 0
            and group.is_whole_warps
            and is_plain_fragment(product.c)
            and c in self.movable
            and c.layout is None
            and not _feeds_a_product(c, self.body)
        )

    def with_product(self, before: ir.Block, product: ir.Matmul, group: Group) -> ir.Block:
        turned = replace(product, a=product.b.transposed(), b=product.a.transposed(), c=product.c.transposed())
        rows = product.c.shape[0]
        has_wgmma = self.wgmma and group.first % WARPGROUP == group.count % WARPGROUP == 0
        for form in (product, turned):
            if not _splits_by_rows(form, group):
                continue  # warps side by side would each unpack the same rows
            if form is turned and not has_wgmma and rows >= shapes.WGMMA_ROWS:
                continue  # each warp would read all of a large tile into its registers
            if form.a.buffer not in self.used_once or not (form.b.size < form.a.size or _is_loaded(form.b, self.body)):
                continue
            if unpacked := as_unpacked(form.a, before, self.written_once, self.context):
                self.context.remark(
                    "unpacked", f"{form.a.buffer.name} is unpacked into the product's registers", product.loc
                )
                before = tuple(new for stmt in before for new in unpacked.loads.get(stmt, (stmt,)))
                return *before, *_in_slices(form, unpacked, group)
        gains_wgmma = has_wgmma and rows < shapes.WGMMA_ROWS and _splits_by_rows(turned, group)
        if gains_wgmma and _is_loaded(product.a, self.body) and _is_loaded(product.b, self.body):
            self.context.remark("transposed", "transposed, which gives wgmma its 64 rows", product.loc)
            return *before, turned
        return *before, product


def _splits_by_rows(product: ir.Matmul, group: Group) -> bool:
    return (group.count // WARP, 1) in shapes.warp_grids(product.c.shape, group.count)


def _feeds_a_product(result: ir.Buffer, body: ir.Block) -> bool:
    reached, work = {result}, [step_effects(stmt) for stmt in steps(body)]
    while more := {b for effects in work if effects.reads & reached for b in effects.writes} - reached:
        reached |= more
    reached -= {buffer for buffer in reached if buffer.scope is ir.Scope.GLOBAL}
    return any(isinstance(s, ir.Matmul) and reached & {s.a.buffer.root, s.b.buffer.root} for s in steps(body))


def _is_loaded(operand: ir.Region, body: ir.Block) -> bool:
    """Whether it comes straight from global memory."""
    writers = (stmt for stmt in steps(body) if operand.buffer in step_effects(stmt).writes)
    return all(loads_whole(stmt, operand.buffer) for stmt in writers)


def _in_slices(product: ir.Matmul, first: Unpacked, group: Group) -> Iterator[ir.Stmt]:
    """The product in slices along K, which take turns in two fragments: one is unpacked while the other multiplies."""
    operand, (rows, depth), loc = product.a.buffer, product.a.shape, product.loc
    instructions = depth // shapes.step_depth(operand.dtype)
    counts = [count for count in range(2, instructions + 1) if instructions % count == 0] or [1]
    registers = operand.dtype.bytes_for(product.a.size) // (4 * group.count)
    size = depth // next((count for count in counts if registers <= count * _SLICE_REGISTERS), counts[-1])
    sides = [ir.allocate(operand.name, operand.dtype, (rows, size), ir.Scope.FRAGMENT, operand.loc) for _ in range(2)]
    for number, start in enumerate(range(0, depth, size)):
        b, side = ir.Builder(loc), sides[number % 2]
        with b.parallel(side.extents) as (i, k):
            b.store(side.at(i, k), ir.substitute(first.value, dict(zip(first.coords, (i, start + k), strict=True))))
        part = replace(product.b, corner=product.b.at(start, 0), shape=(size, product.b.shape[1]))
        b.emit(replace(product, a=side.region, b=part, accumulate=ir.TRUE if start else product.accumulate))
        yield from b.finish()
