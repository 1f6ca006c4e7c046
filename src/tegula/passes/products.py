"""Let matrix products do the additions and the clearing around them."""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.passes.tiles import count_uses, movable_fragments, only_store, steps


def fold_zero_fills(kernel: ir.Kernel) -> ir.Kernel:
    """Where the next thing to touch a zeroed fragment is a product into all of it, let the product overwrite it."""

    def fold(block: ir.Block) -> list[ir.Stmt]:
        done: dict[int, ir.Stmt] = {}
        zeroed: dict[ir.Buffer, int] = {}
        for place, stmt in enumerate(block):
            stmt = stmt if isinstance(stmt, ir.Parallel) else ir.map_blocks(stmt, fold)
            if isinstance(stmt, ir.Matmul) and stmt.c.is_whole and stmt.c.buffer in zeroed:
                overwriting = replace(stmt, accumulate=ir.FALSE)
                if stmt.c.buffer not in ir.effects(overwriting).reads:
                    stmt = overwriting
                    del done[zeroed[stmt.c.buffer]]
            done[place] = stmt
            if any(isinstance(inner, ir.Break | ir.Continue) for inner in steps((stmt,))):
                zeroed.clear()
            for buffer in ir.effects(stmt).touches:
                zeroed.pop(buffer, None)
            if (cleared := cleared_by(stmt)) is not None:
                zeroed[cleared] = place
        return list(done.values())

    return replace(kernel, body=tuple(fold(kernel.body)))


def cleared_by(stmt: ir.Stmt) -> ir.Buffer | None:
    """The fragment, if the statement does nothing but set all of one to zero."""
    store = only_store(replace(stmt, layout=None) if isinstance(stmt, ir.Parallel) else stmt)
    if store and store.target.buffer.scope is ir.Scope.FRAGMENT and store.value is ir.Const(0, store.value.dtype):
        return store.target.buffer
    return None


def fold_additions(kernel: ir.Kernel) -> ir.Kernel:
    """Turn `x = total + a @ b` into a product that accumulates onto `total`, where that is a running sum or zero.

    This changes the order of the additions, as Triton does. Products of 8-bit floats are left alone: tensor cores sum
    them in reduced precision, so programs add them up separately on purpose.
    """
    fragments = movable_fragments(kernel)
    reads, writes = count_uses(kernel.body)
    sums = {buffer for buffer, count in writes.items() if count > 1}

    def is_foldable(product: ir.Matmul) -> bool:
        c, operand = product.c.buffer, product.a.buffer.dtype
        plain = product.accumulate is ir.FALSE and product.c == c.region and reads[c] == writes[c] == 1
        return plain and ir.effects(product).touches <= fragments and not (operand.is_float and operand.bits == 8)

    def fold(block: ir.Block) -> list[ir.Stmt]:
        done: dict[int, list[ir.Stmt]] = {}
        products: dict[ir.Buffer, tuple[int, ir.Matmul]] = {}
        written: dict[ir.Buffer, int] = {}
        for place, stmt in enumerate(block):
            done[place] = [stmt if isinstance(stmt, ir.Parallel) else ir.map_blocks(stmt, fold)]
            if isinstance(stmt, ir.Matmul) and is_foldable(stmt):
                products[stmt.c.buffer] = place, stmt
                sums.add(stmt.c.buffer)
            elif isinstance(stmt, ir.Parallel) and (store := only_store(stmt)):
                for result, addend in _additions(store):
                    start, product = products.get(result.buffer, (0, None))
                    wanted = isinstance(addend, ir.Const) or not sums.isdisjoint(_read_at(addend, result.args))
                    if product and wanted and all(written.get(b, -1) < start for b in ir.effects(product).reads):
                        del done[start]
                        done[place] = [
                            replace(stmt, body=(replace(store, target=result.address, value=addend),)),
                            replace(product, accumulate=ir.TRUE),
                            replace(stmt, body=(replace(store, value=result),)),
                        ]
                        break
                if isinstance(store.value, ir.Const) or not sums.isdisjoint(_read_at(store.value, store.target.args)):
                    sums.add(store.target.buffer)
            written.update(dict.fromkeys(ir.effects(stmt).writes, place))
        return [stmt for group in done.values() for stmt in group]

    return replace(kernel, body=tuple(fold(kernel.body)))


def _additions(store: ir.Store) -> list[tuple[ir.Load, ir.Expr]]:
    """The ways to read a stored value as an element of a like tile plus something that does not depend on that tile."""
    if not (isinstance(store.value, ir.Apply) and store.value.op == "add"):
        return []
    return [
        (load, addend)
        for load, addend in (store.value.args[::-1], store.value.args)
        if isinstance(load, ir.Load)
        and (load.args, load.buffer.shape) == (store.target.args, store.target.buffer.shape)
        and not any(isinstance(node, ir.Access) and node.buffer is load.buffer for node in ir.nodes(addend))
    ]


def _read_at(value: ir.Expr, indices: tuple[ir.Expr, ...]) -> set[ir.Buffer]:
    return {node.buffer for node in ir.nodes(value) if isinstance(node, ir.Load) and node.args == indices}
