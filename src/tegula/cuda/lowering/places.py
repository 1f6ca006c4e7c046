"""From elements of fragments and shared tiles to places in flat arrays."""

from __future__ import annotations

from collections.abc import Sequence

from tegula import ir
from tegula.cuda.frame import Frame, layout_of


def flatten_buffers(body: ir.Block, frame: Frame, thread_numbers: Sequence[ir.Var]) -> ir.Block:
    """Index each fragment by register, and each shared buffer by offset."""
    first_thread = dict.fromkeys(thread_numbers, ir.ZERO)
    done: dict[ir.Expr, ir.Expr] = {}

    def place(node: ir.Expr) -> ir.Expr:
        if isinstance(node, ir.Access) and node.buffer.scope is ir.Scope.FRAGMENT:
            # Inference has seen to it that all threads use the same register, so thread zero can speak for them.
            layout = layout_of(node.buffer)
            spread = {digit.axis for digit in layout.threads}
            coords = [ir.substitute(c, first_thread) if axis in spread else c for axis, c in enumerate(_narrow(node))]
            return node.moved(frame.registers(node.buffer), [layout.register_of(coords)])
        if isinstance(node, ir.Access) and node.buffer.scope is ir.Scope.SHARED:
            return node.moved(frame.flat(node.buffer), [_offset(node.buffer, _narrow(node))])
        return node

    def change(root: ir.Expr) -> ir.Expr:
        for node in ir.nodes(root, skip=done.__contains__):
            done[node] = place(node.with_args(tuple(done[arg] for arg in node.args)))
        return done[root]

    return ir.map_exprs(body, change)


def _narrow(access: ir.Access) -> list[ir.Expr]:
    return [ir.cast(index, ir.INT32) for index in access.args]


def _offset(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr:
    if buffer.tiling is not None:
        return buffer.tiling.offset(buffer.extents, indices)
    return ir.sum_of(index * stride for index, stride in zip(indices, buffer.strides, strict=True))
