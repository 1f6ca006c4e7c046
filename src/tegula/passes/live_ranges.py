"""Give each live range of a reused tile a buffer of its own, so that each can have its own layout and lifetime."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass, field, replace

from tegula import ir
from tegula.passes.tiles import is_leaf, movable_tiles, overwritten, step_effects, steps


@dataclass(eq=False)
class _Value:
    """What a buffer holds after it is overwritten, or where paths meet."""

    sources: list[_Value] = field(default_factory=list)
    """Where paths meet: the values that they bring. These join its range only if something uses it."""
    parent: _Value | None = None

    def leader(self) -> _Value:
        """The value that stands for its whole range."""
        leader = self
        while leader.parent is not None:
            leader.parent = leader.parent.parent or leader.parent
            leader = leader.parent
        return leader


_Held = ChainMap[ir.Buffer, _Value]


def split_live_ranges(kernel: ir.Kernel) -> ir.Kernel:
    """Rename a fragment or shared buffer wherever it is wholly overwritten and nothing later sees the old value."""
    tiles = movable_tiles(kernel)
    for loop in steps(kernel.body):
        if isinstance(loop, ir.For | ir.While) and ir.jumps(loop.body):
            tiles -= ir.effects(loop).writes
    visits: list[dict[ir.Buffer, _Value]] = []
    _trace(kernel.body, tiles, ChainMap({tile: _Value() for tile in tiles}), visits)
    _join_ranges([value for visit in visits for value in visit.values()])

    names: dict[_Value, ir.Buffer] = {}
    taken: set[ir.Buffer] = set()
    remaining = iter(visits)

    def rename(stmt: ir.Stmt) -> ir.Stmt:
        new = {}
        for buffer, value in next(remaining).items():
            if value.leader() not in names:
                names[value.leader()] = replace(buffer) if buffer in taken else buffer
                taken.add(buffer)
            if names[value.leader()] is not buffer:
                new[buffer] = names[value.leader()]
        if is_leaf(stmt):
            return ir.replace_buffers((stmt,), new)[0] if new else stmt
        inner = [tuple(map(rename, block)) for block in ir.blocks(stmt)]
        (head,) = ir.replace_buffers((ir.map_blocks(stmt, lambda _: ()),), new)
        return ir.map_blocks(head, lambda _: inner.pop(0))

    return replace(kernel, body=tuple(map(rename, kernel.body)))


def _trace(block: ir.Block, tiles: set[ir.Buffer], held: _Held, visits: list[dict[ir.Buffer, _Value]]) -> None:
    """Note for each step, in program order, the value of each tile that it touches."""
    for stmt in block:
        written = () if is_leaf(stmt) else ir.effects(stmt).writes & tiles
        if isinstance(stmt, ir.For | ir.While):
            held.update({tile: _Value([held[tile]]) for tile in written})
        held.update({tile: _Value() for tile in overwritten(stmt) & tiles})
        visits.append({tile: held[tile] for tile in step_effects(stmt).touches & tiles})
        if is_leaf(stmt):
            continue
        ends = [held.new_child() for _ in ir.blocks(stmt)]
        for inner, end in zip(ir.blocks(stmt), ends, strict=True):
            _trace(inner, tiles, end, visits)
        for tile in written:
            if isinstance(stmt, ir.For | ir.While):
                held[tile].sources.append(ends[0][tile])
            else:
                held[tile] = _Value([end[tile] for end in ends])


def _join_ranges(used: list[_Value]) -> None:
    while used:
        value = used.pop()
        sources, value.sources = value.sources, []
        for source in sources:
            if source.leader() is not value.leader():
                source.leader().parent = value.leader()
        used += sources
