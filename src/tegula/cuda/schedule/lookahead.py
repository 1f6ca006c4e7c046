"""Load scalars and small tiles into registers one trip early: scales, gates, and the indices of pages.

A trip that waits at a barrier or for the tensor cores keeps the C compiler, and the hardware, from starting the next
trip's loads. Each trip would then wait for global memory once more.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tegula import ir
from tegula.cuda.frame import fragment
from tegula.cuda.layouts.ownership import Use, image
from tegula.cuda.schedule.loads import as_masked_load, loading_parts, reads_global
from tegula.cuda.schedule.order import Order, jumps_out, most_trips
from tegula.layout import FragmentLayout
from tegula.passes.cleanup import drop_dead
from tegula.passes.context import Context
from tegula.passes.rebind import substitute_everywhere

REGISTERS_BESIDE_PRODUCTS, _REGISTERS = 10, 12
"""How many registers a loop's early loads may take."""


@dataclass(frozen=True, eq=False)
class _Load:
    stmt: ir.Stmt
    """The `Let` or the parallel loop that makes it."""
    value: ir.Expr
    """As that has it: a load, perhaps with its mask."""
    alone: ir.Expr
    """The same in terms of the loop's variable, and of no other scalar that the loop binds."""
    condition: ir.Expr
    """Of the branches around it."""
    coords: tuple[ir.Var, ...] = ()
    layout: FragmentLayout | None = None

    @property
    def name(self) -> str:
        return next(node.buffer.name for node in ir.nodes(self.value) if isinstance(node, ir.Load))

    @property
    def registers(self) -> int:
        return -(-(self.layout.register_count if self.layout else 1) * self.value.dtype.bits // 32)


def load_ahead(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """For a kernel that is scheduled, and whose loops are all laid out."""
    if not context.options.pipeline or not any(map(_stalls, ir.walk(kernel.body))) or Order(kernel.body).waits_in_loops:
        return kernel
    written = ir.effects(*kernel.body).writes

    def chosen(loop: ir.For) -> list[_Load]:
        """All loads or none, since a trip that waits for one load gains little from the others' being there."""
        found = register_loads(loop)
        loads = [load for load in found if load is not None]
        has_products = any(isinstance(stmt, ir.Matmul) for stmt in ir.walk(loop.body))
        fits = sum(load.registers for load in loads) <= (REGISTERS_BESIDE_PRODUCTS if has_products else _REGISTERS)
        if len(loads) < len(found) or not fits:  # but what other loads' addresses need is worth it
            loads = [load for load in loads if load.value.dtype.is_integer and load.registers <= 2][:2]
        reads = ir.effects(*(ir.Let(ir.Var("value", load.value.dtype), load.value) for load in loads)).reads
        return loads if context.assume_apart(reads, written) else []

    def visit(block: ir.Block) -> Iterator[ir.Stmt]:
        for stmt in block:
            stmt = stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, visit)
            loads = chosen(stmt) if isinstance(stmt, ir.For) and _stalls(stmt) else []
            for load in loads:
                context.remark("loaded-ahead", "loaded into registers one trip ahead", load.stmt.loc)
            yield from _with_early_loads(stmt, loads) if isinstance(stmt, ir.For) and loads else (stmt,)

    return replace(kernel, body=tuple(visit(drop_dead(kernel.body))))


def register_loads(loop: ir.For) -> list[_Load | None]:
    """Each of a loop's loads from global memory to registers, and None for one that cannot come early."""
    return list(_Finder(loop).in_block(loop.body, {}, ir.TRUE))


def separable_loads(tile: ir.Parallel) -> list[_Load]:
    """Those of a parallel loop's loads that a loop of their own could make just before it."""
    return [load for load in _Finder(tile).in_block((tile,), {}, ir.TRUE) if load]


def _stalls(stmt: ir.Stmt) -> bool:
    """Whether it is an innermost loop in which threads wait for each other or for a unit."""
    if not isinstance(stmt, ir.For) or stmt.unroll or jumps_out(stmt.body) or most_trips(stmt) < 2:
        return False
    waiting = ir.Matmul | ir.Reduce | ir.Scan | ir.Barrier | ir.Copy
    direct = [inner for inner in stmt.body if not isinstance(inner, ir.For | ir.While)]
    nested = [inner for inner in stmt.body if isinstance(inner, ir.For | ir.While)]
    return any(isinstance(s, waiting) for s in ir.walk(direct)) and not any(map(_stalls, nested))


class _Finder:
    def __init__(self, loop: ir.For | ir.Parallel) -> None:
        self.changed = ir.effects(loop).writes
        self.unknown = {var for stmt in ir.walk(loop.body) for var in ir.bound_by(stmt)} - set(ir.bound_by(loop))

    def in_block(self, block: ir.Block, names: dict[ir.Var, ir.Expr], condition: ir.Expr) -> Iterator[_Load | None]:
        for stmt in block:
            if isinstance(stmt, ir.If) and not stmt.otherwise and self._is_known(stmt.condition, names):
                yield from self.in_block(stmt.then, dict(names), condition & ir.substitute(stmt.condition, names))
            elif isinstance(stmt, ir.Let) and not stmt.value.reads_memory:
                names[stmt.var] = ir.substitute(stmt.value, names)
            elif isinstance(stmt, ir.Let):
                yield from (self._load(stmt, part, names, condition) for part in loading_parts(stmt.value))
            elif isinstance(stmt, ir.Parallel) and not stmt.asynchronous:
                yield from self._in_tile(stmt, dict(names), condition)
            elif not isinstance(stmt, ir.TileOp) and any(map(reads_global, _all_operands(stmt))):
                yield None

    def _in_tile(self, tile: ir.Parallel, names: dict[ir.Var, ir.Expr], condition: ir.Expr) -> Iterator[_Load | None]:
        seen: set[ir.Expr] = set()
        for stmt in tile.body:
            if isinstance(stmt, ir.Let) and not stmt.value.reads_memory:
                names[stmt.var] = ir.substitute(stmt.value, names)
            elif isinstance(stmt, ir.Let | ir.Store):
                parts = [part for root in ir.expressions(stmt) for part in loading_parts(root) if part not in seen]
                seen.update(parts)
                yield from (self._load(tile, part, names, condition) for part in dict.fromkeys(parts))
            elif any(map(reads_global, _all_operands(stmt))):
                yield None

    def _is_known(self, value: ir.Expr, names: dict[ir.Var, ir.Expr]) -> bool:
        return not value.reads_memory and self.unknown.isdisjoint(ir.substitute(value, names).vars)

    def _load(self, stmt: ir.Stmt, value: ir.Expr, names: dict[ir.Var, ir.Expr], condition: ir.Expr) -> _Load | None:
        (named,) = substitute_everywhere((ir.Let(ir.Var("value", value.dtype), value),), names)
        (alone,) = ir.expressions(named)
        own = stmt.vars if isinstance(stmt, ir.Parallel) else ()
        loads = [node for node in ir.nodes(alone) if isinstance(node, ir.Load)]
        if not self.unknown.isdisjoint(alone.vars - set(own)) or not as_masked_load(value):
            return None
        if any(load.buffer.root in self.changed or load.buffer.scope is ir.Scope.SHARED for load in loads):
            return None
        if any("volatile" in load.hints for load in loads):
            return None
        if not isinstance(stmt, ir.Parallel):
            return _Load(stmt, value, alone, condition)
        coords = tuple(var for var in own if var in alone.vars)
        tile = ir.allocate("tile", value.dtype, [stmt.shape[own.index(var)] for var in coords], ir.Scope.FRAGMENT)
        layout = stmt.layout and image(stmt.layout, Use(tile, coords, False, own, stmt.shape))
        return _Load(stmt, value, alone, condition, coords, layout) if layout else None


def _all_operands(stmt: ir.Stmt) -> list[ir.Expr]:
    return [operand for inner in ir.walk((stmt,)) for operand in ir.expressions(inner)]


def _with_early_loads(loop: ir.For, loads: list[_Load]) -> ir.Block:
    """Each trip takes what the last one loaded, and loads for the next. The last trip loads its own values again."""
    before, taking, fetching = (ir.Builder(loop.loc) for _ in range(3))
    var, step, stop = loop.var, loop.step, loop.stop
    if var.range.high + step.range.high > var.dtype.limits[1]:
        var, step, stop = (ir.cast(value, ir.INT64) for value in (var, step, stop))  # type: ignore[assignment]
    first, following = (ir.Var(f"{name}_{loop.var.name}", loop.var.dtype, loop.var.range) for name in ("first", "next"))
    before.emit(ir.Let(first, loop.start))
    fetching.emit(ir.Let(following, ir.select(var + step < stop, loop.var + loop.step, loop.var)))
    taken: dict[ir.Stmt, dict[ir.Expr, ir.Expr]] = {}
    for load in loads:
        name, dtype = load.name, load.value.dtype
        before.loc = taking.loc = fetching.loc = load.stmt.loc
        if load.layout is None:
            early = before.allocate(f"{name}_next", dtype)
            before.store(early.at(), 0)
            now: ir.Expr = taking.let(name, early[()])
        else:
            early, held = (fragment(own, dtype, load.layout) for own in (f"{name}_next", name))
            taking.emit(_assignment(load, held, early[load.coords]))
            now = held[load.coords]
        fetch = ir.If(load.condition, (_assignment(load, early, load.alone),), loc=load.stmt.loc)
        before.emit(*substitute_everywhere((fetch,), {loop.var: first}))
        fetching.emit(*substitute_everywhere((fetch,), {loop.var: following}))
        taken.setdefault(load.stmt, {})[load.value] = now
    body = ir.transform(loop.body, lambda stmt: ir.substitute_in((stmt,), taken[stmt]) if stmt in taken else stmt)
    # While a product runs, the threads have time to work out addresses.
    place = next((n for n, stmt in enumerate(body) if isinstance(stmt, ir.MatmulWait)), 0)
    body = (*taking.finish(), *body[:place], *fetching.finish(), *body[place:])
    return ir.If(loop.start < loop.stop, before.finish(), loc=loop.loc), replace(loop, body=body)


def _assignment(load: _Load, target: ir.Buffer, value: ir.Expr) -> ir.Stmt:
    store = ir.Store(target.at(*load.coords), value, loc=load.stmt.loc)
    return ir.Parallel(load.coords, target.extents, (store,), load.layout, loc=store.loc) if load.layout else store
