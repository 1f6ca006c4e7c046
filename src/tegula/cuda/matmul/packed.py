"""The unpacked operands that `transpose_products` leaves: those of a lone product, and the second of a loop's.

Their packed tiles go to shared memory as they are, in wide loads. A second operand is then unpacked straight into
shared memory, so that it is never held in registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from tegula import ir
from tegula.cuda.matmul.operands import shared_twin, through
from tegula.cuda.matmul.unpacking import Unpacked, as_unpacked
from tegula.hardware.devices import Gpu
from tegula.passes.context import Context
from tegula.passes.tiles import count_uses, movable_tiles, step_effects, steps

_MOST_HELD = 64
"""Elements for each thread. In a loop, a smaller operand is unpacked in registers, which needs no slot to wait for."""


def stage_packed_operands(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    readers: dict[ir.Buffer, list[ir.Stmt]] = defaultdict(list)
    for stmt in steps(kernel.body):
        for buffer in step_effects(stmt).reads:
            readers[buffer].append(stmt)
    products = {tile: [s for s in stmts if isinstance(s, ir.Matmul)] for tile, stmts in readers.items()}
    products = {tile: stmts for tile, stmts in products.items() if stmts == readers[tile]}
    if not any(tile.scope is ir.Scope.FRAGMENT for tile in products):
        return kernel
    writes = count_uses(kernel.body)[1]
    once = {tile for tile in movable_tiles(kernel) if writes[tile] == 1 and tile.layout is None}
    stager = _Stager(products, once, kernel.threads, gpu.shared_per_block, context)
    return replace(kernel, body=ir.transform(stager.block(kernel.body, False), stager.redirect))


@dataclass
class _Stager:
    products: dict[ir.Buffer, list[ir.Matmul]]
    """For each tile that only products read, those."""
    written_once: set[ir.Buffer]
    threads: int
    room: int
    context: Context
    twins: dict[ir.Buffer, ir.Region] = field(default_factory=dict)

    def block(self, block: ir.Block, repeats: bool) -> ir.Block:
        done: ir.Block = ()
        for stmt in block:
            if isinstance(stmt, ir.Parallel):
                done = tuple(self.with_loop(done, stmt, block, repeats))
            elif isinstance(stmt, ir.TileOp):
                done += (stmt,)
            else:
                inside = repeats or isinstance(stmt, ir.For | ir.While)
                done += (ir.map_blocks(stmt, partial(self.block, repeats=inside)),)
        return done

    def with_loop(self, before: ir.Block, loop: ir.Parallel, block: ir.Block, repeats: bool) -> Iterator[ir.Stmt]:
        tile = self.operand_of(loop, block, repeats)
        unpacked = tile and as_unpacked(tile.region, (*before, loop), self.written_once, self.context)
        if tile is None or not unpacked or self.is_second(tile) * tile.nbytes + _staged_bytes(unpacked) > self.room:
            yield from (*before, loop)
            return
        yield from (new for stmt in before for new in unpacked.loads.get(stmt, (stmt,)))
        b, target = ir.Builder(loop.loc), tile.region
        if self.is_second(tile):
            target = self.twins[tile] = shared_twin(tile, tile.extents, _lies_by_columns(unpacked))
        with b.parallel(tile.extents) as point:
            b.store(target.at(*point), ir.substitute(unpacked.value, dict(zip(unpacked.coords, point, strict=True))))
        yield from b.finish()

    def operand_of(self, loop: ir.Parallel, block: ir.Block, repeats: bool) -> ir.Buffer | None:
        """The fragment of 16-bit elements that the loop makes for the block's products, if that is all that it does."""
        tile, *others = ir.effects(loop).writes or (None,)
        if tile is None or others or tile not in self.written_once or tile not in self.products:
            return None
        is_matrix = tile.scope is ir.Scope.FRAGMENT and len(tile.shape) == 2 and tile.dtype.bits == 16
        is_worth_it = not repeats or (self.is_second(tile) and tile.size > _MOST_HELD * self.threads)
        return tile if is_matrix and is_worth_it and all(each in block for each in self.products[tile]) else None

    def is_second(self, tile: ir.Buffer) -> bool:
        return all(product.b.buffer is tile and product.a.buffer is not tile for product in self.products[tile])

    def redirect(self, stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Matmul) and (twin := self.twins.get(stmt.b.buffer)):
            return replace(stmt, b=through(stmt.b, twin))
        return stmt


def _staged_bytes(operand: Unpacked) -> int:
    tiles = {node.buffer for node in ir.nodes(operand.value) if isinstance(node, ir.Load)}
    return sum(tile.nbytes for tile in tiles if tile.scope is ir.Scope.SHARED)


def _lies_by_columns(operand: Unpacked) -> bool:
    """Whether the largest tile that it comes from is contiguous along its first axis."""
    loads = (node for node in ir.nodes(operand.value) if isinstance(node, ir.Load) and node.args)
    packed = max(
        (load for load in loads if load.buffer.scope is not ir.Scope.GLOBAL), key=lambda load: load.buffer.size
    )
    return operand.coords[0] in packed.args[-1].vars
