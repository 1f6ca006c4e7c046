"""Decide which block works on which tile: in what order, and whether a block stays for more than one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tegula import ir
from tegula.cuda.schedule.order import Order, holds
from tegula.ir.simplify import proves
from tegula.passes.context import Context

_MOST_TILES = 1 << 30


def _counted(kernel: ir.Kernel, context: Context) -> tuple[ir.Kernel, ir.Expr] | None:
    """The kernel with its unused grid axes known to be so, and the grid's size, if that is a 32-bit number."""
    x, y, z = kernel.grid

    def is_one(extent: ir.Expr) -> bool:
        """With no launch at hand, the code must serve every grid."""
        return context.assume(ir.equal(extent, 1)) if context.witness else proves(ir.equal(extent, 1))

    if is_one(z):
        y, z = ir.ONE if is_one(y) else y, ir.ONE
    if not context.assume(ir.cast(x, ir.INT64) * y * z <= _MOST_TILES):
        return None
    return replace(kernel, grid=(x, y, z)), ir.cast(x, ir.INT32) * ir.cast(y, ir.INT32) * ir.cast(z, ir.INT32)


def _bind_ids(kernel: ir.Kernel, tile: ir.Expr) -> ir.Block:
    """Bind the program's own block ids for a tile. Tiles that are near in number share operands in L2."""
    across, down, _ = (ir.cast(extent, ir.INT32) for extent in kernel.grid)
    b = ir.Builder(kernel.loc)

    def natural(name: str, value: ir.Expr, least: int = 0) -> ir.Expr:
        if isinstance(value, ir.Const):
            return ir.maximum(value, least)
        var = ir.Var(name, ir.INT32, ir.Range(least, max(least, min(value.range.high, _MOST_TILES))))
        b.emit(ir.Let(var, value))
        return var

    across, down = natural("tiles_across", across, 1), natural("tiles_down", down, 1)
    plane = natural("tiles_in_plane", across * down, 1)
    flat = kernel.grid[2] is ir.ONE
    z, rest = (ir.ZERO, tile) if flat else (tile // plane, tile % plane)
    if down is ir.ONE:
        x, y = rest, ir.as_expr(0)
    elif kernel.band:
        banded, other, band = (down, across, kernel.band) if kernel.band > 0 else (across, down, -kernel.band)
        first = natural("band", rest // (other * band) * band)
        whole = isinstance(banded, ir.Const) and banded.value % band == 0
        height = ir.Const(band) if whole else natural("band_height", ir.minimum(banded - first, band), 1)
        within = natural("in_band", rest % (other * band))
        x, y = (within // height, first + within % height)[:: 1 if kernel.band > 0 else -1]
    else:
        x, y = rest % across, rest // across
    b.emit(*(ir.Let(var, ir.cast(value, var.dtype)) for var, value in zip(kernel.block_ids, (x, y, z), strict=True)))
    return b.finish()


def _new_ids(grid: tuple[ir.Expr, ir.Expr, ir.Expr]) -> tuple[ir.Var, ir.Var, ir.Var]:
    x, y, z = (ir.index_var(f"block_{axis}", extent) for axis, extent in zip("xyz", grid, strict=True))
    return x, y, z


def reorder_blocks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Honour `Kernel.band` with one block for each tile."""
    if not kernel.band or kernel.cluster > 1 or (counted := _counted(kernel, context)) is None:
        return kernel
    kernel, tiles = counted
    grid = (tiles, ir.ONE, ir.ONE)
    ids = _new_ids(grid)
    return replace(kernel, grid=grid, block_ids=ids, body=_bind_ids(kernel, ids[0]) + kernel.body, band=0)


def sharing_band(kernel: ir.Kernel, loads: list[ir.Copy]) -> int:
    """The band that makes the tiles in flight a square in bytes, if rows and columns of the grid share loads."""
    x, y, _ = kernel.block_ids

    def shared_along(along: ir.Var, other: ir.Var) -> int:
        shared = (load for load in loads if along not in load.source.corner.vars and other in load.source.corner.vars)
        return sum(load.target.buffer.nbytes for load in shared)

    by_row, by_column = shared_along(x, y), shared_along(y, x)
    if not by_row or not by_column:
        return kernel.band
    return 16 if by_column > by_row else 8


@dataclass(frozen=True)
class Residency:
    """A grid of just the blocks that the device holds at once, each of which works through its share of the tiles."""

    kernel: ir.Kernel
    tiles: ir.Expr
    grid: tuple[ir.Expr, ir.Expr, ir.Expr]
    block_ids: tuple[ir.Var, ir.Var, ir.Var]
    uneven: bool
    """Whether some tiles take longer than others."""
    longest_last: bool
    partner_ids: tuple[ir.Var, ir.Var, ir.Var] | None = None
    """If blocks come in pairs: the ids of the tile that the other one has."""

    def in_pairs(self) -> Residency:
        """For an even number of tiles of even length."""
        x, y, z = (ir.Var(f"partner_{var.name}", var.dtype, var.range) for var in self.kernel.block_ids)
        return replace(self, grid=(self.grid[0] // 2 * 2, ir.ONE, ir.ONE), partner_ids=(x, y, z))

    def around(self, body: ir.Block) -> ir.Block:
        """A body, run once for each of the block's tiles."""
        b, block = ir.Builder(self.kernel.loc), self.block_ids[0]
        blocks, tiles = (
            ir.Var("blocks", ir.INT32, ir.Range(1, _MOST_TILES)),
            ir.Var("tiles", ir.INT32, ir.Range(1, _MOST_TILES)),
        )
        b.emit(ir.Let(blocks, self.grid[0]), ir.Let(tiles, self.tiles))

        def place(turn: ir.Expr) -> ir.Expr:
            # Going to and fro gives a block that had a long tile a short one next.
            return ir.select(ir.equal(turn % 2, 0), block, blocks - 1 - block) if self.uneven else block

        whole_turns = tiles // blocks
        with b.for_("turn", whole_turns + ir.cast(place(whole_turns) < tiles % blocks, ir.INT32), unroll=False) as turn:
            number = turn * blocks + place(turn)
            tile = ir.Var("tile", ir.INT32, ir.Range(0, max(min(self.tiles.range.high, _MOST_TILES) - 1, 0)))
            b.emit(ir.Let(tile, tiles - 1 - number if self.longest_last else number), *_bind_ids(self.kernel, tile))
            if self.partner_ids:
                b.emit(*_bind_ids(replace(self.kernel, block_ids=self.partner_ids), tile ^ 1))
            b.emit(*body)
        return b.finish()


def plan_residency(kernel: ir.Kernel, per_multiprocessor: int, context: Context) -> Residency | None:
    """None where blocks may wait for each other, or where only the hardware's scheduler can balance their work."""
    order = Order(kernel.body)
    talks = (
        kernel.cooperative
        or holds(kernel.body, ir.While)
        or any(
            isinstance(stmt, ir.Atomic) and (stmt.result is not None or stmt.order != "relaxed")
            for stmt in ir.walk(kernel.body)
        )
    )
    steering = {
        stmt: [stmt.condition] if isinstance(stmt, ir.If) else [stmt.start, stmt.stop]
        for stmt in order.around
        if isinstance(stmt, ir.For | ir.If) and holds((stmt,), ir.Matmul)
    }
    counters = {stmt.var for stmt in steering if isinstance(stmt, ir.For)}
    known = context.launch_vars | counters | set(kernel.block_ids)
    by_data = any(expr.reads_memory or not expr.vars <= known for exprs in steering.values() for expr in exprs)
    if talks or by_data or (counted := _counted(kernel, context)) is None:
        return None
    kernel, tiles = counted

    def varies(expr: ir.Expr) -> bool:
        return not expr.vars.isdisjoint(kernel.block_ids)

    grid = (ir.minimum(tiles, ir.MULTIPROCESSORS * per_multiprocessor), ir.ONE, ir.ONE)
    uneven = any(varies(expr) for exprs in steering.values() for expr in exprs)
    grows = any(isinstance(stmt, ir.For) and varies(stmt.stop) for stmt in steering)
    return Residency(kernel, tiles, grid, _new_ids(grid), uneven, grows)
