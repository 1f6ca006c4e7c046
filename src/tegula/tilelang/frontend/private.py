"""Fragments that a program uses as each thread's own array.

A fragment is one tile for the block. But TileLang gives every thread a copy of one that is indexed outside
`T.Parallel`, and programs keep a thread's own values there. Such a fragment becomes a local buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tegula import ir
from tegula.tilelang.frontend.loops import serialized

_Test = Callable[[ir.Stmt], bool]


def _stores(block: ir.Block, splits: _Test, split: bool = False) -> Iterator[tuple[ir.Store, bool]]:
    """The stores to fragments outside tile ops, each with whether only some of the threads may reach it."""
    for stmt in block:
        if isinstance(stmt, ir.Store) and stmt.target.buffer.scope is ir.Scope.FRAGMENT:
            yield stmt, split
        elif not isinstance(stmt, ir.TileOp):
            for inner in ir.blocks(stmt):
                yield from _stores(inner, splits, split or splits(stmt))


def _private_fragments(kernel: ir.Kernel) -> list[ir.Buffer]:
    """Those in which threads leave different values under the same indices."""
    if kernel.threads == 1 or not any(_stores(kernel.body, lambda stmt: False)):
        return []
    from tegula.cuda.groups import Divergence

    divergence = Divergence(kernel, trusting=True)
    tile_reads = ir.effects(*(stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.TileOp))).reads
    found: dict[ir.Buffer, None] = {}
    for store, split in _stores(kernel.body, divergence.splits):
        fragment = store.target.buffer
        if divergence.varies(*store.target.args):
            continue
        # What only some threads write, and the block then reads as a tile, is meant for all.
        if fragment not in tile_reads if split else divergence.varies(store.value):
            found[fragment] = None
    return list(found)


def _as_loop(source: ir.Region, target: ir.Region, stmt: ir.Stmt) -> ir.Parallel:
    coords = tuple(ir.index_var("i", extent) for extent in source.shape)
    store = ir.Store(target.at(*coords), ir.cast(source.at(*coords).load, target.buffer.dtype), loc=stmt.loc)
    return ir.Parallel(coords, source.shape, (store,), loc=stmt.loc)


def _with_own_copies(block: ir.Block, own: dict[ir.Buffer, ir.Buffer]) -> Iterator[ir.Stmt]:
    for stmt in block:
        effects = ir.effects(stmt)
        touched = [fragment for fragment in own if fragment in effects.touches]
        if isinstance(stmt, ir.Copy) and touched:
            stmt = _as_loop(stmt.source, stmt.target, stmt)
        if not touched:
            yield stmt
        elif not isinstance(stmt, ir.TileOp):
            inner = ir.map_blocks(stmt, lambda body: tuple(_with_own_copies(body, own)))
            yield ir.map_operands(inner, lambda expr: ir.rewrite(expr, lambda node: _moved(node, own)), own)
        elif isinstance(stmt, ir.Parallel) and effects.writes.isdisjoint(own):
            yield from ir.replace_buffers((stmt,), own)
        elif isinstance(stmt, ir.Parallel) and all(b in own or b.scope is ir.Scope.LOCAL for b in effects.writes):
            yield from ir.replace_buffers(serialized(stmt), own)
        else:  # the block works on the fragment itself, and each thread then takes a copy of the result
            for fragment in touched:
                yield _as_loop(own[fragment].region, fragment.region, stmt)
            yield stmt
            for fragment in filter(effects.writes.__contains__, touched):
                yield from serialized(_as_loop(fragment.region, own[fragment].region, stmt))


def _moved(node: ir.Expr, own: dict[ir.Buffer, ir.Buffer]) -> ir.Expr:
    return node.moved(own[node.buffer], node.args) if isinstance(node, ir.Access) and node.buffer in own else node


def with_private_fragments(kernel: ir.Kernel) -> ir.Kernel:
    """The kernel with a local buffer in place of each fragment that holds threads' own values."""
    while fragments := _private_fragments(kernel):  # the values in one can make another private
        own = {fragment: replace(fragment, scope=ir.Scope.LOCAL, layout=None) for fragment in fragments}
        kernel = replace(kernel, body=tuple(_with_own_copies(kernel.body, own)))
    return kernel
