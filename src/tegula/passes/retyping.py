"""A shared buffer that is filled with raw bytes, and read through a view, becomes that view.

A buffer with a view must keep its bytes in order and in one place. On its own it can be swizzled, and have a ring.
"""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.passes.context import Context


def load_as_viewed(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    body, views = kernel.body, [b for b in ir.buffers(kernel.body) if b.origin and b.scope is ir.Scope.SHARED]
    for view in views:
        raw, stmts = view.root, list(ir.walk(body))
        is_all = view.nbytes == raw.nbytes and min(view.dtype.bits, raw.dtype.bits) >= 8 and view.dtype is not ir.BOOL
        if not is_all or raw.tiling or any(other is not view and other.root is raw for other in views):
            continue
        users = [stmt for stmt in stmts if any(access.buffer is raw for access in ir.accesses(stmt))]
        if not users or any(_lends(stmt, view) for stmt in stmts):
            continue
        copies = {stmt: new for stmt in users if (new := _as_viewed(stmt, view, context))}
        if len(copies) == len(users):
            body = ir.transform(body, lambda stmt, copies=copies: copies.get(stmt, stmt))  # type: ignore[misc]
            body = ir.replace_buffers(body, {view: replace(view, origin=None, linear=False)})
    return replace(kernel, body=body)


def _lends(stmt: ir.Stmt, view: ir.Buffer) -> bool:
    """Whether it takes an address, through which the order of the elements shows."""
    addresses = (access for access in ir.accesses(stmt) if isinstance(access, ir.Address) and access.buffer is view)
    return not isinstance(stmt, ir.Store | ir.Copy | ir.Matmul) and any(addresses)


def _as_viewed(copy: ir.Stmt, view: ir.Buffer, context: Context) -> ir.Copy | None:
    """A copy of a part of one row of a tensor, in the view's type and shape."""
    if not isinstance(copy, ir.Copy) or copy.mode != "sync" or copy.target.buffer is not view.root:
        return None
    source, tensor = copy.source, copy.source.buffer
    if tensor.scope is not ir.Scope.GLOBAL or tensor.dtype is not view.root.dtype or tensor.fill is not None:
        return None
    (*rows, column), last = source.corner.args, len(tensor.shape) - 1
    is_a_run = copy.target.is_whole and (last, source.size) in zip(source.axes, source.shape, strict=True)
    if not is_a_run or not isinstance(column, ir.Const) or column.value < 0:
        return None
    if not context.assume(ir.equal(tensor.strides[-1], 1) & (column + source.size <= tensor.shape[-1])):
        return None
    old, new = tensor.dtype.bytes_for(1), view.dtype.bytes_for(1)
    distances = [ir.cast(distance, ir.INT64) * old for distance in (tensor.offset + column, *tensor.strides[:-1])]
    whole = all(context.assume_multiple(distance, new) for distance in distances)
    if not whole or not context.assume_aligned(tensor, max(new // old, 1)):
        return None
    offset, *strides = (distance // new for distance in distances)
    shape, strides = (*tensor.shape[:-1], *view.shape), [*strides, *view.strides]
    seen = ir.Buffer(tensor.name, view.dtype, shape, tensor.scope, tuple(strides), origin=tensor.root, offset=offset)
    corner = ir.Address(seen, (*rows, *[ir.ZERO] * len(view.shape)), source.corner.hints)
    return replace(copy, source=ir.Region(corner, view.extents, tuple(range(last, len(shape)))), target=view.region)
