"""For a kernel that does not fit shared memory: load each tile only when it is needed, so that it can share bytes."""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.passes.context import Context
from tegula.passes.tiles import overwritten


def load_late(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """A load moves down to its tile's first use, if some other shared buffer sees its last use on the way."""
    pinned = ir.pinned_buffers(kernel.body)

    def visit(block: ir.Block) -> list[ir.Stmt]:
        rest: list[ir.Stmt] = []
        for stmt in reversed(block):
            tile = _loaded_tile(stmt)
            place = 0 if tile is None or tile in pinned else _latest_place(stmt, tile, rest)
            if tile and place:
                context.remark("loaded-late", f"{tile.name} is loaded at its first use, to fit shared memory", stmt.loc)
            rest.insert(place, stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, visit))
        return rest

    return replace(kernel, body=tuple(visit(kernel.body)))


def _loaded_tile(stmt: ir.Stmt) -> ir.Buffer | None:
    effects = ir.effects(stmt)
    tile, *others = effects.writes or (None,)
    if tile is None or others or tile.scope is not ir.Scope.SHARED or tile.managed or tile not in overwritten(stmt):
        return None
    return tile if _is_plain(stmt) and any(buffer.scope is ir.Scope.GLOBAL for buffer in effects.reads) else None


def _latest_place(load: ir.Stmt, tile: ir.Buffer, rest: list[ir.Stmt]) -> int:
    place = next((place for place, stmt in enumerate(rest) if tile in ir.effects(stmt).touches), 0)
    passed = ir.effects(*rest[:place])
    if passed.conflicts(ir.effects(load)) or any(buffer.scope is ir.Scope.GLOBAL for buffer in passed.writes):
        return 0
    frees = any(buffer.scope is ir.Scope.SHARED for buffer in passed.reads - ir.effects(*rest[place:]).touches)
    return place if frees and all(map(_is_plain, rest[:place])) else 0


def _is_plain(stmt: ir.Stmt) -> bool:
    """Whether it neither waits, signals nor jumps, and is over when the next statement starts."""
    for inner in ir.walk([stmt]):
        match inner:
            case ir.Copy(mode="sync") | ir.Parallel(asynchronous=False) | ir.Matmul(asynchronous=False):
                pass
            case ir.Let() | ir.Store() | ir.For() | ir.If() | ir.Reduce() | ir.Scan() | ir.Extern(pure=True):
                pass
            case _:
                return False
    return True
