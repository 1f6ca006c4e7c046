"""Merge fragments that are copies of each other, so that what a loop carries is updated in place.

This is a register allocator's coalescing, on whole tiles: two may share a buffer unless one is written while the
other is still needed.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tegula import ir
from tegula.passes.tiles import exposed, is_leaf, movable_tiles, only_store, overwritten, step_effects

_Live = frozenset[ir.Buffer]


def coalesce_copies(kernel: ir.Kernel) -> ir.Kernel:
    """Remove the copies of whole fragments whose two sides can be one buffer, those in the innermost loops first."""
    movable = movable_tiles(kernel)
    moves = [(pair, depth) for pair, depth in _moves(kernel.body, 0) if movable.issuperset(pair)]
    if not moves:
        return kernel
    conflicts = _Conflicts(frozenset(tile for pair, _ in moves for tile in pair))
    conflicts.live_before(kernel.body, frozenset(), frozenset(), frozenset())
    edges, merged = conflicts.edges, dict[ir.Buffer, ir.Buffer]()

    def leader(tile: ir.Buffer) -> ir.Buffer:
        while tile in merged:
            merged[tile] = merged.get(merged[tile], merged[tile])
            tile = merged[tile]
        return tile

    for pair, _ in sorted(moves, key=lambda move: -move[1]):
        kept, gone = sorted(map(leader, pair), key=lambda tile: -len(edges[tile]))
        if kept is not gone and gone not in edges[kept]:
            merged[gone] = kept
            for other in edges.pop(gone):
                edges[other].remove(gone)
                edges[other].add(kept)
                edges[kept].add(other)
    body = ir.replace_buffers(kernel.body, {tile: leader(tile) for tile in list(merged)})
    return replace(kernel, body=ir.transform(body, lambda stmt: () if _is_idle(stmt) else stmt))


def _move(stmt: ir.Stmt) -> tuple[ir.Buffer, ir.Buffer] | None:
    """The target and the source of a plain copy between like fragments."""
    if isinstance(stmt, ir.Copy) and stmt.target.is_whole and stmt.source.axes == stmt.target.axes:
        target, source = stmt.target.buffer, stmt.source.buffer
    elif (store := only_store(stmt)) and isinstance(store.value, ir.Load) and store.value.args == store.target.args:
        target, source = store.target.buffer, store.value.buffer
    else:
        return None
    alike = len({(side.dtype, side.shape, side.layout, side.multiple, side.promise) for side in (target, source)}) == 1
    return (target, source) if alike and target.scope is source.scope is ir.Scope.FRAGMENT else None


def _is_idle(stmt: ir.Stmt) -> bool:
    return (move := _move(stmt)) is not None and move[0] is move[1]


def _moves(block: ir.Block, depth: int) -> list[tuple[tuple[ir.Buffer, ir.Buffer], int]]:
    found = []
    for stmt in block:
        if move := _move(stmt):
            found.append((move, depth))
        for inner in () if is_leaf(stmt) else ir.blocks(stmt):
            found += _moves(inner, depth + isinstance(stmt, ir.For | ir.While))
    return found


class _Conflicts:
    """Which tiles cannot share a buffer, from a backward walk over what is live."""

    def __init__(self, tiles: _Live) -> None:
        self._tiles = tiles
        self.edges: dict[ir.Buffer, set[ir.Buffer]] = defaultdict(set)

    def live_before(self, block: ir.Block, live: _Live, after_loop: _Live, next_trip: _Live) -> _Live:
        for stmt in reversed(block):
            reads = step_effects(stmt).reads & self._tiles
            match stmt:
                case ir.Break() | ir.Continue():
                    live = after_loop if isinstance(stmt, ir.Break) else next_trip
                case ir.For(body=body) | ir.While(body=body):
                    head = live | reads | exposed(body) & self._tiles
                    self.live_before(body, head, live, head)
                    live = head
                case _ if is_leaf(stmt):
                    self._note_writes(stmt, live)
                    live = live - overwritten(stmt) | reads
                case _:
                    live = reads.union(*(self.live_before(b, live, after_loop, next_trip) for b in ir.blocks(stmt)))
        return live

    def _note_writes(self, stmt: ir.Stmt, live: _Live) -> None:
        effect = ir.effects(stmt)
        rivals = set(effect.touches & self._tiles)
        if store := only_store(stmt):  # an element may be computed from the one that it replaces
            rivals = {load.buffer for load in ir.accesses(store) if load.args != store.target.args} & self._tiles
        rivals |= live
        if move := _move(stmt):
            rivals.discard(move[1])
        for tile in effect.writes & self._tiles:
            for rival in rivals - {tile}:
                self.edges[tile].add(rival)
                self.edges[rival].add(tile)
