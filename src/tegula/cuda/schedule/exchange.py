"""Give two slots to an operand that the threads compute in each trip, such as weights that they unpack.

With one slot, the threads must wait for a trip's product before they can write the next trip's operand. With two,
the product runs while they do, and one barrier a trip is enough: a thread arrives at it only when its last product
has finished, so after it the other slot is free as well as this one full. With several products in a trip, that saves
a barrier.
"""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.cuda.schedule.order import Order, is_pipelined, jumps_out
from tegula.cuda.schedule.rings import Exchange, in_slot, with_slots
from tegula.cuda.schedule.waits import is_wgmma
from tegula.passes.context import Context
from tegula.passes.tiles import overwritten


def alternate_operands(body: ir.Block, context: Context) -> ir.Block:
    """For the operands of the first product in each pipelined loop that has such."""
    order, pinned, sides = Order(body), ir.pinned_buffers(body), list[ir.Buffer]()

    def operands(loop: ir.For, product: ir.Matmul) -> list[ir.Buffer]:
        """Those that one statement before the product writes, and that only it and later products read."""
        place = loop.body.index(product)
        later = set(filter(is_wgmma, loop.body[place:]))
        return [
            buffer
            for stmt in loop.body[:place]
            for buffer in (product.a.buffer, product.b.buffer)
            if buffer.scope is ir.Scope.SHARED and buffer not in pinned and not buffer.managed
            if buffer in overwritten(stmt) and later | {stmt} >= set(order.users[buffer])
        ]

    def rule(loop: ir.Stmt) -> ir.Stmt:
        if not isinstance(loop, ir.For) or not is_pipelined(loop) or jumps_out(loop.body):
            return loop
        products = [stmt for stmt in loop.body if isinstance(stmt, ir.Matmul) and is_wgmma(stmt)]
        if not (product := next((each for each in products if operands(loop, each)), None)):
            return loop
        place, computed = loop.body.index(product), operands(loop, product)
        context.remark(
            "alternated", "the operand that the threads compute has two slots, which take turns", product.loc
        )
        b, slot = ir.Builder(product.loc), ir.index_var("side", 2)
        sides.append(side := b.allocate("next_side", ir.INT32))
        b.emit(ir.Let(slot, side[()]), ir.Store(side.at(), 1 - slot), *loop.body[:place])
        slotted = {buffer: with_slots(buffer, 2) for buffer in computed}
        b.emit(Exchange(tuple(slotted.values())), *loop.body[place:])
        return replace(loop, body=in_slot(b.finish(), slotted, slot))

    return _started(ir.transform(body, rule), sides)


def _started(body: ir.Block, sides: list[ir.Buffer]) -> ir.Block:
    """A barrier at the start keeps a block's next tile off the slots that its last one may still be using."""
    resets = [ir.Store(side.at(), ir.ZERO, loc=side.loc) for side in sides]
    return (*resets, ir.Barrier(loc=sides[0].loc), *body) if sides else body
