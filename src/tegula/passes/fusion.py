"""Compute an element-wise fragment inside its only reader, so that it takes no registers or memory of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tegula import ir
from tegula.passes.cleanup import is_short
from tegula.passes.rebind import substitute_everywhere
from tegula.passes.tiles import count_uses, movable_fragments, only_store, sweeps_once


@dataclass(frozen=True)
class _Formula:
    """A fragment's definition, which nothing has invalidated unless one of `reads` is written after `place`."""

    place: int
    store: ir.Store
    reads: frozenset[ir.Buffer]

    @property
    def is_bulky(self) -> bool:
        """Whether its operands take more room than its result would."""
        return sum(read.size >= self.store.target.buffer.size for read in self.reads) > 1


def fuse_elementwise(kernel: ir.Kernel) -> ir.Kernel:
    """Fuse within each block, never into a loop, into a broadcast, or past a write of what the formula reads.

    Loads from memory stay where they are: issued together and early, they overlap best. A formula of several whole
    tiles moves past element-wise work only, so that they are not all kept while more tiles are loaded.
    """
    tiles = movable_fragments(kernel)
    reads, writes = count_uses(kernel.body)
    single = {tile for tile in tiles if reads[tile] == writes[tile] == 1 and tile.layout is None and not tile.promise}

    def fuse(block: ir.Block) -> list[ir.Stmt]:
        done: dict[int, ir.Stmt] = {}
        formulas: dict[ir.Buffer, _Formula] = {}
        written: dict[ir.Buffer, int] = {}
        for place, stmt in enumerate(block):
            if not isinstance(stmt, ir.Parallel):
                stmt = ir.map_blocks(stmt, fuse)
            elif not formulas.keys().isdisjoint(ir.effects(stmt).reads):
                for buffer in ir.buffers(stmt.body):
                    formula = formulas.pop(buffer, None)
                    valid = formula and all(written.get(read, -1) < formula.place for read in formula.reads)
                    if formula and valid and (fused := _inline(formula, stmt)):
                        stmt = fused
                        del done[formula.place]
            done[place] = stmt
            effect = ir.effects(stmt)
            if effect.writes and not (isinstance(stmt, ir.Parallel) and effect.reads <= tiles):
                formulas = {buffer: formula for buffer, formula in formulas.items() if not formula.is_bulky}
            written.update(dict.fromkeys(effect.writes, place))
            store = only_store(stmt)
            if store and store.target.buffer in single and effect.reads <= tiles and is_short(store.value):
                formulas[store.target.buffer] = _Formula(place, store, effect.reads)
        return list(done.values())

    return replace(kernel, body=tuple(fuse(kernel.body)))


def _inline(formula: _Formula, reader: ir.Parallel) -> ir.Parallel | None:
    target, value = formula.store.target, formula.store.value
    inside = list(ir.walk(reader.body))
    loads = list({load for stmt in inside for load in ir.accesses(stmt) if load.buffer is target.buffer})
    if len(loads) != 1 or any(isinstance(stmt, ir.For | ir.While) for stmt in inside):
        return None
    if not sweeps_once(loads[0], reader) and not isinstance(value, ir.Const):
        return None
    # In a chain the formula is long and the reader short, so it is the reader that takes the other's coordinates.
    pairs = () if isinstance(value, ir.Const) else zip(loads[0].args, target.args, strict=True)
    names = {old: new for old, new in pairs if isinstance(old, ir.Var) and isinstance(new, ir.Var)}
    coords, load = tuple(names.get(var, var) for var in reader.vars), ir.substitute(loads[0], names)
    reader = replace(reader, vars=coords, body=substitute_everywhere(reader.body, names))
    if changed := formula.reads & ir.effects(reader).writes:  # only an update of each element from itself will do
        store = only_store(reader)
        stale = {node for node in ir.nodes(value) if isinstance(node, ir.Load) and node.buffer in changed}
        if store is None or {load.args for load in stale} != {store.target.args}:
            return None
    return replace(reader, body=ir.substitute_in(reader.body, {load: value}))
