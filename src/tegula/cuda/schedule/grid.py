"""Decide which block works on which tile: in what order, and whether a block stays for more than one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from tegula import ir
from tegula.cuda.schedule.choices import Schedule
from tegula.cuda.schedule.order import Order, holds, is_pipelined
from tegula.ir.simplify import proves, simplify
from tegula.passes.context import Context

PAIR = 2
_MOST_TILES = 1 << 30
_SCATTER = 0x9E3779B1
ROUNDS = 6
"""Where data decides how long a tile takes, so many blocks follow each other in each place on the device."""


def constant_tiles(kernel: ir.Kernel) -> int | None:
    """The grid's size, if it is the same for every launch."""
    extents = [simplify(extent) for extent in kernel.grid]
    known = [int(extent.value) for extent in extents if isinstance(extent, ir.Const)]
    return prod(known) if len(known) == len(extents) else None


def _tile_count(kernel: ir.Kernel, context: Context) -> ir.Expr | None:
    """The grid's size, if that is a 32-bit number. Nothing else is asked of a grid, so one binary serves them all."""
    x, y, z = kernel.grid
    if not context.assume(ir.cast(x, ir.INT64) * y * z <= _MOST_TILES):
        return None
    return ir.cast(x, ir.INT32) * ir.cast(y, ir.INT32) * ir.cast(z, ir.INT32)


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
    flat = proves(ir.equal(kernel.grid[2], 1))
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
    if not kernel.band or kernel.cluster > 1 or (tiles := _tile_count(kernel, context)) is None:
        return kernel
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


class Partner(NamedTuple):
    """The tile that the other block of a pair works on at the same time."""

    exists: ir.Var
    ids: tuple[ir.Var, ir.Var, ir.Var]


@dataclass(frozen=True)
class Residency:
    """A grid of just the blocks that the device holds at once, each of which works through its share of the tiles.

    Where data decides how long a tile takes, no fixed shares are even. Then the grid has several *rounds* of such
    blocks, and each round takes about half of the tiles that are left. The hardware starts a block wherever one has
    ended, so the short ones at the end level out what the long ones left.
    """

    kernel: ir.Kernel
    tiles: ir.Expr
    grid: tuple[ir.Expr, ir.Expr, ir.Expr]
    block_ids: tuple[ir.Var, ir.Var, ir.Var]
    wave: ir.Expr | None
    """If the blocks come in rounds, those of one round."""
    uneven: bool
    """Whether some tiles take longer than others."""
    longest_last: bool
    partner: Partner | None
    half: ir.Var | None
    """If two blocks may share a tile: the warpgroup that this one runs, or -1 for both."""

    @property
    def ranks(self) -> tuple[ir.Expr, ir.Expr] | None:
        """Of the two blocks that share a tile's rings. For a last tile without a neighbour, a block is both."""
        own = self.block_ids[0] % PAIR
        return self.partner and (own, ir.select(self.partner.exists, 1 - own, own))

    def around(self, body: ir.Block, warpgroup: ir.Expr | None = None) -> ir.Block:
        """A body, run once for each of the block's tiles. A `warpgroup` leaves out the tile that is another block's."""
        if self.wave is not None:
            return self.in_rounds(body, self.wave)
        b, block = ir.Builder(self.kernel.loc), self.block_ids[0]
        blocks, tiles = _count(b, "blocks", self.grid[0]), _count(b, "tiles", self.tiles)

        def place(turn: ir.Expr) -> ir.Expr:
            # Going to and fro gives a block that had a long tile a short one next.
            return ir.select(ir.equal(turn % 2, 0), block, blocks - 1 - block) if self.uneven else block

        whole_turns, rest = tiles // blocks, tiles % blocks
        halved: ir.Expr = b.let("halved", rest * 2 <= blocks) if self.half is not None else ir.FALSE
        has_last = ir.select(halved, block // 2, place(whole_turns)) < rest
        if warpgroup is not None:
            has_last &= ~halved | ir.equal(warpgroup, block % 2)
        with b.for_("turn", whole_turns + ir.cast(has_last, ir.INT32), unroll=False) as turn:
            is_half = halved & ir.equal(turn, whole_turns)
            number = turn * blocks + ir.select(is_half, block // 2, place(turn))
            tile = self.take(b, tiles - 1 - number if self.longest_last else number)
            if self.half is not None:
                b.emit(ir.Let(self.half, ir.select(is_half, block % 2, -1)))
            if self.partner:
                b.emit(ir.Let(self.partner.exists, (tile ^ 1) < tiles))
                b.emit(*_bind_ids(replace(self.kernel, block_ids=self.partner.ids), ir.minimum(tile ^ 1, tiles - 1)))
            b.emit(*body)
        return b.finish()

    def in_rounds(self, body: ir.Block, wave: ir.Expr) -> ir.Block:
        b = ir.Builder(self.kernel.loc)
        blocks, tiles = _count(b, "blocks", wave), _count(b, "tiles", self.tiles)
        turns = _count(b, "turns", (tiles - 1) // blocks + 1)
        own, spare = b.let("round", self.block_ids[0] // blocks), b.let("spare", ir.maximum(turns - ROUNDS, 0))

        def first_turn(number: ir.Expr) -> ir.Expr:
            return number + spare - ir.select(number < ROUNDS, spare >> number, 0)

        with b.for_("turn", first_turn(own + 1) - first_turn(own), unroll=False) as step:
            turn = b.let("turn", first_turn(own) + step)
            # A block's place moves at random, or one long sequence might meet it in every turn.
            scatter = ir.cast(ir.cast(step * step, ir.UINT32) * ir.Const(_SCATTER, ir.UINT32) >> 16, ir.INT32)
            number = b.let("number", turn * blocks + (self.block_ids[0] + scatter) % blocks)
            with b.when(number < tiles):
                self.take(b, number)
                b.emit(*body)
        return b.finish()

    def take(self, b: ir.Builder, number: ir.Expr) -> ir.Var:
        tile = ir.Var("tile", ir.INT32, ir.Range(0, max(min(self.tiles.range.high, _MOST_TILES) - 1, 0)))
        b.emit(ir.Let(tile, number), *_bind_ids(self.kernel, tile))
        return tile


def _count(b: ir.Builder, name: str, value: ir.Expr) -> ir.Var:
    count = ir.Var(name, ir.INT32, ir.Range(1, _MOST_TILES))
    b.emit(ir.Let(count, value))
    return count


def _steering(kernel: ir.Kernel) -> dict[ir.Stmt, list[ir.Expr]]:
    """The control flow around the products, each with what decides it."""
    return {
        stmt: [stmt.condition] if isinstance(stmt, ir.If) else [stmt.start, stmt.stop]
        for stmt in ir.walk(kernel.body)
        if isinstance(stmt, ir.For | ir.If) and holds((stmt,), ir.Matmul)
    }


def may_persist(kernel: ir.Kernel, context: Context) -> bool:
    """Not where blocks may wait for each other. A `while` that reads nothing which the kernel writes is no wait."""
    signals = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Atomic))
    talks = kernel.cooperative or any(stmt.result is not None or stmt.order != "relaxed" for stmt in signals)
    if talks or kernel.cluster > 1 or Order(kernel.body).waits:
        return False
    polled = ir.effects(*(stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.While))).reads
    return context.assume_apart(polled, ir.effects(*kernel.body).writes) and _tile_count(kernel, context) is not None


def needs_rounds(kernel: ir.Kernel) -> bool:
    """Whether a tile's own data decides its work.

    One count for all tiles, as of routed rows, leaves shares even. So does a sentinel, which marks whole runs of tiles.
    """
    stmts = list(ir.walk(kernel.body))
    varying, from_data = set(kernel.block_ids), set[ir.Var]()

    def is_own_data(value: ir.Expr) -> bool:
        loads = (node for node in ir.nodes(value) if isinstance(node, ir.Load))
        loaded = any(load.buffer.scope is not ir.Scope.GLOBAL or load.vars & varying for load in loads)
        return loaded or not value.vars.isdisjoint(from_data)

    for stmt in stmts:
        values = list(ir.expressions(stmt))
        if not isinstance(stmt, ir.Let | ir.For) or any(map(is_own_data, values)):
            from_data.update(ir.bound_by(stmt))
        if any(value.vars & varying for value in values) or from_data.intersection(ir.bound_by(stmt)):
            varying.update(ir.bound_by(stmt))
    repeats = any(isinstance(stmt, ir.While) and holds((stmt,), ir.Matmul) for stmt in stmts)
    steering = (value for stmt, values in _steering(kernel).items() if not _skips_a_tile(stmt) for value in values)
    return repeats or any(map(is_own_data, steering))


def _skips_a_tile(stmt: ir.Stmt) -> bool:
    """Whether it tests for a sentinel, such as an expert's number of -1, around the loop."""
    match stmt:
        case ir.If(ir.Apply("eq" | "ne", (_, ir.Const(sentinel)))):
            return sentinel < 0 and any(map(is_pipelined, ir.walk((stmt,))))
    return False


def is_uneven(kernel: ir.Kernel) -> bool:
    """Whether some tiles may take longer than others."""
    return any(not e.vars.isdisjoint(kernel.block_ids) for exprs in _steering(kernel).values() for e in exprs)


def plan_residency(kernel: ir.Kernel, schedule: Schedule, context: Context) -> Residency:
    """For a kernel that `may_persist`."""
    tiles, partner, wave = _tile_count(kernel, context), None, ir.MULTIPROCESSORS * schedule.blocks
    assert tiles is not None
    blocks = ir.minimum(ir.minimum(tiles, _MOST_TILES // 2) * 2 if schedule.halves else tiles, wave)
    if schedule.in_rounds:
        blocks = ir.select(tiles > wave * (ROUNDS - 1), wave * ROUNDS, tiles)
    if schedule.paired:
        blocks = ir.minimum(tiles + 1, ir.maximum(wave, PAIR)) // PAIR * PAIR
        x, y, z = (ir.Var(f"partner_{var.name}", var.dtype, var.range) for var in kernel.block_ids)
        partner = Partner(ir.Var("has_partner", ir.BOOL), (x, y, z))
    grid, half = (blocks, ir.ONE, ir.ONE), ir.Var("half", ir.INT32, ir.Range(-1, 1)) if schedule.halves else None
    rounds = wave if schedule.in_rounds else None
    return Residency(kernel, tiles, grid, _new_ids(grid), rounds, is_uneven(kernel), _grows(kernel), partner, half)


def _grows(kernel: ir.Kernel) -> bool:
    """Whether later tiles seem to take more trips."""
    loops = (stmt for stmt in _steering(kernel) if isinstance(stmt, ir.For))
    return any(not loop.stop.vars.isdisjoint(kernel.block_ids) for loop in loops)
