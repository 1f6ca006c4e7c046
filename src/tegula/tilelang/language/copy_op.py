"""Copying and filling tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from tegula import ir
from tegula.hardware.devices import WARP
from tegula.tilelang.frontend import tiles
from tegula.tilelang.frontend.buffers import Buffer
from tegula.tilelang.frontend.clusters import place_of, rank_in
from tegula.tilelang.frontend.hints import check_annotations
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import constant, describe, expr_of, truth, wrap
from tegula.tilelang.language.barrier import barrier_address
from tegula.tilelang.layout.fragment import arranger

__all__ = ["async_copy", "c2d_im2col", "clear", "copy", "fill", "im2col", "tma_copy", "transpose"]


def copy(
    src: Any,
    dst: Any,
    coalesced_width: Any = None,
    disable_tma: bool = False,
    eviction_policy: Any = None,
    prefer_instruction: Any = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Copy a tile, casting its elements. An operand written as one element is the corner of a tile like the other.

    Outside a global tensor a read gives zero and a write is dropped. The compiler chooses the instructions,
    and the threads too unless `loop_layout` says which copies what.
    """
    check_annotations(annotations, "T.copy")
    source, target = tiles.paired(src, dst, "T.copy")
    if arrange := arranger(loop_layout, annotations):
        tiles.move_by(arrange, source, target)
    else:
        tiles.move(source, target)


def _explicit(src: Any, dst: Any, what: str) -> tuple[ir.Region, ir.Region]:
    current().collective(what)
    source, target = tiles.paired(src, dst, what)
    if not (source.is_region and target.is_region):
        raise KernelError(
            f"{what} needs slices of constant shape, of tensors with no layout of their own", "use T.copy"
        )
    if source.buffer.storage.dtype is not target.buffer.storage.dtype:
        raise KernelError(f"{what} cannot convert {source.buffer.dtype} to {target.buffer.dtype}", "use T.copy")
    return source.as_region(), target.as_region()


def async_copy(
    src: Any, dst: Any, *, coalesced_width: Any = None, annotations: Any = None, loop_layout: Any = None
) -> None:
    """Start a copy from global to shared memory as a group of its own, for `T.ptx_wait_group` to wait for."""
    check_annotations(annotations, "T.async_copy")
    source, target = _explicit(src, dst, "T.async_copy")
    if (source.buffer.scope, target.buffer.scope) != (ir.Scope.GLOBAL, ir.Scope.SHARED):
        raise KernelError("T.async_copy only copies from global to shared memory", "use T.copy")
    if arrange := arranger(loop_layout, annotations):
        tiles.move_by(arrange, *tiles.paired(src, dst, "T.async_copy"), asynchronous=True)
    else:
        current().emit(ir.Copy(source, target, "async"))
    current().call("cp_async_commit")


def _as_leader(indices: Sequence[ir.Expr], mask: int) -> list[ir.Expr]:
    """What some indices are in the block that would multicast to this one."""
    kernel = current().open_kernel("T.tma_copy")
    if not isinstance(mask, int) or mask <= 0:
        raise KernelError(f"cluster_mask must be a positive int, not {mask!r}")
    follows, shape = truth(ir.Const(mask) >> rank_in(kernel) & 1), kernel.cluster_shape
    axes = zip(kernel.block_ids, shape, place_of((mask & -mask).bit_length() - 1, shape), strict=True)
    leader = {block: ir.select(follows, block - block % side + place, block) for block, side, place in axes if side > 1}
    return [ir.substitute(index, leader) for index in indices]


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: int | None = None,
    leader_scope_threads: Any = None,
    eviction_policy: Any = None,
    annotations: Any = None,
) -> None:
    """Start a copy on the copy engine.

    A load adds its bytes to what `barrier` awaits, but does not arrive. `T.tma_store_wait` waits for a store.
    The blocks of `cluster_mask` all get the tile that the first of them names, each by a load of its own.
    With `leader_scope_threads`, each run of so many threads makes a copy of its own.
    """
    check_annotations(annotations, "T.tma_copy")
    source, target = _explicit(src, dst, "T.tma_copy")
    if cluster_mask is not None:
        source = replace(
            source, corner=source.corner.moved(source.buffer, _as_leader(source.corner.args, cluster_mask))
        )
    scopes = source.buffer.scope, target.buffer.scope
    if scopes == (ir.Scope.SHARED, ir.Scope.GLOBAL):
        bulk = ir.Copy(source, target, "bulk")
    elif scopes != (ir.Scope.GLOBAL, ir.Scope.SHARED):
        raise KernelError("T.tma_copy only copies between global and shared memory", "use T.copy")
    elif barrier is None:
        raise KernelError("a load by T.tma_copy requires a barrier", "pass barrier=, from T.alloc_barrier")
    else:
        bulk = ir.Copy(source, target, "bulk", barrier_address(barrier))
    for condition in _leaders_scopes((annotations or {}).get("leader_scope_threads", leader_scope_threads)):
        with current().when(condition):
            current().emit(replace(bulk))


def _leaders_scopes(size: Any) -> list[ir.Expr]:
    """Whether a thread is in each run of threads that makes a copy of its own."""
    kernel = current().open_kernel("T.tma_copy")
    if size is None or (size := constant(size, "leader_scope_threads")) >= prod(kernel.thread_shape):
        return [ir.TRUE]
    if size <= 0 or size % WARP:
        raise KernelError(f"leader_scope_threads must be a positive multiple of {WARP}, not {size}")
    return [ir.equal(kernel.thread // size, run) for run in range(-(-prod(kernel.thread_shape) // size))]


def transpose(src: Any, dst: Any, annotations: Any = None) -> None:
    """Copy a tile with its last two axes swapped."""
    source, target = (
        tiles.tile_of(src, "the source of T.transpose"),
        tiles.tile_of(dst, "the destination of T.transpose"),
    )
    if len(source.axes) != len(target.axes):
        source, target = (tiles.Tile(tile.region, tile.region.axes) for tile in (source, target))
    if len(source.axes) < 2 or source.transposed().extents != target.extents:
        raise KernelError(f"T.transpose cannot turn shape {source.region.shape} into {target.region.shape}")
    tiles.move(source.transposed(), target)


def fill(buffer: Any, value: Any, annotations: Any = None) -> None:
    """Set every element of a buffer or a slice."""
    tile = tiles.squeezed(buffer, "the operand of T.fill")
    tile.buffer.filled()
    filler = current().snapshot("filler", expr_of(value, tile.buffer.dtype.element))
    if not tile.axes and tile.scope is not ir.Scope.FRAGMENT:
        tile.at(()).assign(filler)
        return
    with tiles.each_element(tile) as coords:
        tile.at(coords).assign(filler)


def clear(buffer: Any, annotations: Any = None) -> None:
    """Set every element of a buffer or a slice to zero."""
    fill(buffer, 0)


def im2col(
    img: Any, col: Any, nhw_step: Any, c_step: Any, kernel: Any, stride: Any, dilation: Any, pad: Any, **hints: Any
) -> None:
    """Load tile (`nhw_step`, `c_step`) of the matrix whose rows are the patches of an NHWC image."""
    tile = tiles.squeezed(col, "the destination of T.im2col")
    if not isinstance(img, Buffer) or len(img.shape) != 4 or len(tile.axes) != 2:
        raise KernelError(f"T.im2col takes a whole NHWC tensor and a matrix, not {describe(img)} and {describe(col)}")
    _, height, width, channels = img.shape
    down, across = ((side + 2 * pad - (kernel - 1) * dilation - 1) // stride + 1 for side in (height, width))
    with tiles.each_element(tile) as coords:
        pixel, tap = (
            step * size + wrap(i) for step, size, i in zip((nhw_step, c_step), tile.shape, coords, strict=True)
        )
        row = pixel // across % down * stride + tap // (kernel * channels) * dilation - pad
        column = pixel % across * stride + tap // channels % kernel * dilation - pad
        place = (pixel // (down * across), row, column, tap % channels)
        tile.at(coords).assign(img.element(tuple(index.expr for index in place)))


c2d_im2col = im2col
