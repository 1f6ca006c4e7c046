"""Gathers that TMA can make unless a mask cuts them: as one rectangle, or as one for each page that a table names."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.schedule.order import Order
from tegula.cuda.schedule.waits import is_wgmma
from tegula.cuda.schedule.whole_tiles import whole_tile
from tegula.hardware.devices import WARP, WARPGROUP
from tegula.ir.simplify import simplify
from tegula.passes.context import Context
from tegula.passes.tiles import region_at

_LEAST_ROWS = 8
"""Of a page. A swizzle repeats after so many."""


@dataclass(frozen=True, eq=False)
class WholeLoad:
    page: ir.Var
    """What follows is about one page. A tile that lies in one piece is its only page."""
    entries: ir.Block
    condition: ir.Expr
    copy: ir.Copy
    """It does the same as the gather, if the condition holds."""
    gather: ir.Parallel
    """For where it does not. It loads its own entries, so that the other way needs no tiles of them."""

    @property
    def pages(self) -> int:
        return self.page.range.high + 1

    def either(self, b: ir.Builder, thread: ir.Expr, barrier: ir.Address) -> ir.If:
        """Test the tile, and give the statement that loads it.

        Each lane looks at one page, so all warps come to the same answer. Each warp then starts its share of the
        copies, since one would take as long as a trip for all of them.
        """
        lane, warp, share = thread % WARP, thread // WARP, -(-self.pages * WARP // WARPGROUP)
        b.emit(ir.Let(self.page, (warp * share + lane) % self.pages), *self.entries)
        copy, is_whole = replace(self.copy, mode="bulk", barrier=barrier), self.condition
        if self.pages > 1:
            copy = replace(copy, issuer=(lane < share) & (warp * share + lane < self.pages))
            is_whole = b.call_for(ir.BOOL, "vote", ir.Const(0xFFFFFFFF, ir.UINT32), is_whole, params=("all",))
        return ir.If(is_whole, (copy,), (replace(self.gather, asynchronous=True),), loc=copy.loc)


def whole_load(gather: ir.Parallel, before: ir.Block, order: Order, context: Context) -> WholeLoad | None:
    """`before` are the statements of its block that precede it."""
    gather = replace(gather, body=ir.map_exprs(gather.body, lambda expr: _inlined(expr, before, order)))
    match gather.body:
        case (ir.Store(element, ir.Apply("select", (mask, ir.Load() as source, _))),):
            pass
        case (ir.Store(element, ir.Load() as source),):
            mask = ir.TRUE
        case _:
            return None
    if source.buffer.scope is not ir.Scope.GLOBAL or not region_at(element, gather):
        return None
    row, whole_rows = next((index, n) for index, n in zip(element.args, element.buffer.extents, strict=True) if n > 1)
    assert isinstance(row, ir.Var)
    rows = gcd(whole_rows, *_page_sizes(source, row))
    pages = whole_rows // rows
    # Beside `mma.sync` many blocks share a multiprocessor, and its one copy engine is slower than their threads.
    feeds_wgmma = any(map(is_wgmma, order.users[element.buffer]))
    if pages > 1 and (rows % _LEAST_ROWS or pages > WARP or not feeds_wgmma):
        return None
    page, within = ir.index_var("page", pages), ir.index_var(row.name, rows)

    def on_page(expr: ir.Expr) -> ir.Expr:
        return simplify(ir.substitute(expr, {row: page * rows + within}))

    origin, place = (each.moved(each.buffer, [on_page(index) for index in each.args]) for each in (source, element))
    loop = replace(
        gather,
        vars=tuple(within if var is row else var for var in gather.vars),
        shape=tuple(rows if var is row else side for var, side in zip(gather.vars, gather.shape, strict=True)),
    )
    try:
        entries, condition, region = whole_tile(origin, on_page(mask), loop, context)
    except Unsuited:
        return None
    target = region_at(place, loop)
    assert target
    return WholeLoad(page, entries, condition, ir.Copy(region, target, loc=gather.loc), gather)


def _inlined(expr: ir.Expr, before: ir.Block, order: Order) -> ir.Expr:
    """With formulas in place of the tiles of indices that were just computed."""

    def rule(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Load) or node.buffer.scope is not ir.Scope.FRAGMENT:
            return node
        match [user for user in order.users[node.buffer] if node.buffer in order.effects(user).writes]:
            case [ir.Parallel(coords, shape, (ir.Store(target, value),)) as writer] if writer in before:
                place = before.index(writer)
                is_current = order.effects(writer).reads.isdisjoint(ir.effects(*before[place:]).writes)
                if is_current and target.args == coords and shape == node.buffer.extents:
                    at = {var: ir.cast(index, var.dtype) for var, index in zip(coords, node.args, strict=True)}
                    return _inlined(ir.substitute(value, at), before[:place], order)
        return node

    return ir.rewrite(expr, rule)


def _page_sizes(source: ir.Load, row: ir.Var) -> list[int]:
    """What the row is divided by, to find its entry in a table."""
    entries = (node for node in ir.nodes(*source.args) if isinstance(node, ir.Load))
    sizes = []
    for node in ir.nodes(*(index for entry in entries for index in entry.args)):
        match node:
            case ir.Apply("floordiv" | "truncdiv", (position, ir.Const(size))) if row in position.vars:
                sizes.append(int(size))
    return sizes
