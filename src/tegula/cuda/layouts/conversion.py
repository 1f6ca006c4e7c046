"""Moving a fragment's elements to other threads, through shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tegula import ir
from tegula.cuda.layouts.ownership import Use
from tegula.errors import Loc
from tegula.layout import FragmentLayout, SharedLayout
from tegula.passes.tiles import copy_as_parallel

_SWIZZLE = 128


def laid_copy(
    source: ir.Buffer | ir.Region, target: ir.Buffer | ir.Region, layout: FragmentLayout, loc: Loc
) -> ir.Parallel:
    sides = (side.region if isinstance(side, ir.Buffer) else side for side in (source, target))
    return replace(copy_as_parallel(ir.Copy(next(sides), next(sides), loc=loc)), layout=layout)


def shared_twin(buffer: ir.Buffer, loc: Loc, shape: tuple[int, ...] | None = None) -> ir.Buffer:
    """Swizzled where it can be, since one side usually goes along its columns."""
    tiling, shape = SharedLayout(_SWIZZLE, buffer.dtype.bits), shape or buffer.extents
    twin = ir.allocate(f"{buffer.name}_exchange", buffer.dtype, shape, ir.Scope.SHARED, loc)
    fits = len(shape) >= 2 and shape[-2] % 8 == 0 and shape[-1] % tiling.panel_width == 0
    return replace(twin, tiling=tiling) if fits else twin


def snapshot(buffer: ir.Buffer, uses: Sequence[Use], reader: FragmentLayout, loc: Loc) -> ir.Region:
    """A twin for some readings. Its last axis is the one along which a reading thread takes neighbours, if any is."""
    order = list(range(len(buffer.extents)))
    for digit in reader.registers[:1] if len(order) > 2 else ():
        if digit.axis is not None and digit.stride == 1 and uses[0].axes is None:
            step = uses[0].steps(digit.axis, [1])[0].tolist()
            if sorted(step) == [0] * (len(step) - 1) + [1]:
                order.append(order.pop(step.index(1)))
    twin = shared_twin(buffer, loc, tuple(buffer.extents[axis] for axis in order))
    return ir.Region(twin.region.corner, buffer.extents, tuple(map(order.index, range(len(order)))))


def converted(
    source: ir.Buffer, held: FragmentLayout, target: ir.Buffer, wanted: FragmentLayout, room: int, loc: Loc
) -> ir.Block:
    """Copy one fragment into another of its shape, in slices of at most about `room` bytes."""
    shape = source.extents
    if source.nbytes <= room:
        twin = shared_twin(source, loc)
        return laid_copy(source, twin, held, loc), laid_copy(twin, target, wanted, loc)
    axis = max(range(len(shape)), key=lambda axis: shape[axis])
    side = max(shape[axis] * room // source.nbytes, 1)
    twin = shared_twin(source, loc, (*shape[:axis], side, *shape[axis + 1 :]))
    coords = tuple(ir.index_var("i", extent) for extent in shape)
    within = twin.at(*coords[:axis], coords[axis] % side, *coords[axis + 1 :])
    there, back = ir.Store(within, source[coords], loc=loc), ir.Store(target.at(*coords), within.load, loc=loc)
    return tuple(
        ir.Parallel(coords, shape, (ir.If(ir.equal(coords[axis] // side, piece), (store,), loc=loc),), layout, loc=loc)
        for piece in range(-(-shape[axis] // side))
        for store, layout in ((there, held), (back, wanted))
    )
