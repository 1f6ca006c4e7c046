"""Describe a copy between global and shared memory to the copy engine (TMA), or say why it cannot take it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from math import prod

from tegula import ir
from tegula.assumptions import Code, Unsuited
from tegula.ir.simplify import linear_form, simplify
from tegula.passes.context import Context

_ALIGNMENT = 16
_SHARED_ALIGNMENT = 128
_LARGEST_BOX = 256
_LARGEST_EXTENT = (1 << 31) - 1
_STRIDE_LIMIT = 1 << 40
_MOST_DIMENSIONS = 5
_LAP = 1 << 24
"""So many steps of `_STRIDE_LIMIT` bytes go once around the 64-bit addresses."""


@dataclass(frozen=True)
class Box:
    """One instruction's worth of a copy."""

    shared: ir.Expr
    """Its place in the shared buffer, in elements."""
    coords: tuple[ir.Expr, ...]
    """Its corner in the tensor, innermost first."""


@dataclass(frozen=True)
class Transfer:
    tensor_map: ir.TensorMap
    boxes: tuple[Box, ...]


def describe(
    tensor: ir.Region, tile: ir.Region, context: Context, store: bool = False, parts: int = 1, trusting: bool = False
) -> Transfer:
    """The transfer between a global region and a shared one of the same shape, in a multiple of `parts` boxes.

    What it relies on becomes guards. If `trusting`, the program has promised that offsets from memory are aligned.
    """
    buffer, shared = tensor.buffer, tile.buffer
    if buffer.dtype is not shared.dtype or buffer.dtype.bits < 8:
        if buffer.dtype.bits < 8:
            raise Unsuited("narrow-elements", "the elements are narrower than a byte")
        raise Unsuited("converts", "it converts the elements")
    if not store and buffer.fill not in (None, ir.Const(0, buffer.dtype)):
        raise Unsuited("nonzero-fill", "it fills what is out of bounds with something other than zero")
    # Pair the axes, innermost in shared memory first.
    pairs = sorted(zip(tile.axes, tensor.axes, tile.shape, strict=True), reverse=True)
    pairs = [pair for pair in pairs if pair[2] > 1]
    if not pairs or pairs[0][0] != len(shared.shape) - 1:
        raise Unsuited("not-contiguous", f"it does not run along the rows of {shared.name}")
    tiled = [axis for _, axis, _ in pairs]
    rest = [axis for axis in reversed(range(len(buffer.shape))) if axis not in tiled]
    axes = tiled + [
        axis for axis in rest if buffer.shape[axis] is not ir.ONE or tensor.corner.args[axis] is not ir.ZERO
    ]
    if len(axes) > _MOST_DIMENSIONS:
        raise Unsuited("too-many-axes", f"{buffer.name} has more than {_MOST_DIMENSIONS} dimensions")

    box = _box(tile, pairs)
    if tile.size // prod(box) % parts:
        if len(box) < 2 or box[1] % parts:
            raise Unsuited("uneven-parts", "the tile cannot be shared out evenly")
        box[1] //= parts
    boxes = []
    for steps in product(*(range(0, extent, side) for (_, _, extent), side in zip(pairs, box, strict=True))):
        inside, coords = list(tile.corner.args), [tensor.corner.args[axis] for axis in axes]
        for place, ((shared_axis, _, _), step) in enumerate(zip(pairs, steps, strict=True)):
            inside[shared_axis] += step
            coords[place] += step
        boxes.append(Box(_place(shared, inside), tuple(map(_coordinate, coords))))
    start = tensor.corner.args[axes[0]]
    if not context.assume_multiple(_without_unknowns(start, context) if trusting else start, _unit(buffer)):
        raise Unsuited("unaligned", f"the tile may not start at a multiple of {_ALIGNMENT} bytes")
    padded_box = (*box, *[1] * (len(axes) - len(box)))
    transfer = Transfer(_tensor_map(tensor, axes, padded_box, shared, context, store), tuple(boxes))
    may_miss = any(buffer.shape[axis] is not ir.UNBOUNDED or tensor.corner.args[axis].range.low < 0 for axis in axes)
    return _from_inside(transfer, buffer, context) if may_miss and not context.assume(buffer.offset >= 0) else transfer


def _from_inside(transfer: Transfer, view: ir.Buffer, context: Context) -> Transfer:
    """The same with a map that starts at the tensor's own address, for a view that starts before it.

    For a box that is wholly out of bounds the engine touches the map's first byte, and faults if that is no memory.
    Strides have no sign, so a further axis goes back by wrapping around, and a last one makes up for going too far.
    """
    tensor_map, address = transfer.tensor_map, view.root.base
    assert address is not None
    back = -ir.cast(view.offset, ir.INT64) * view.dtype.bytes_for(1)
    short = ir.ceildiv(back, _LAP * _ALIGNMENT) * _ALIGNMENT
    steps = {_LAP: _STRIDE_LIMIT - short}
    if not context.assume(ir.equal(short * _LAP, back)):
        steps[1] = short * _LAP - back
    if len(tensor_map.shape) + len(steps) > _MOST_DIMENSIONS:
        raise Unsuited("too-many-axes", f"{view.name} needs more than {_MOST_DIMENSIONS} dimensions")
    if not context.assume((back > 0) & (address > 0) & ir.equal(address % _ALIGNMENT, 0)):
        raise Unsuited("unaligned", f"{view.root.name} is empty, or not aligned to {_ALIGNMENT} bytes")
    tensor_map = replace(
        tensor_map,
        address=address,
        shape=(*tensor_map.shape, *(ir.Const(count + 1) for count in steps)),
        strides=(*tensor_map.strides, *map(simplify, steps.values())),
        box=(*tensor_map.box, *[1] * len(steps)),
    )
    return Transfer(tensor_map, tuple(Box(box.shared, (*box.coords, *map(ir.Const, steps))) for box in transfer.boxes))


def staged_piece(
    target: ir.Region, staging: ir.Buffer, place: tuple[ir.Expr, ...], corner: tuple[ir.Expr, ...]
) -> tuple[ir.Region, ir.Region]:
    """The part of a target that starts at `corner`, and the slot of the staging memory that holds it."""
    shape = staging.extents[-2:]
    return ir.Region(target.at(*corner), shape, target.axes), ir.Region(staging.at(*place, 0, 0), shape, (2, 3))


def _unit(buffer: ir.Buffer) -> int:
    """The elements in what the copy engine aligns to."""
    return max(_ALIGNMENT // buffer.dtype.bytes_for(1), 1)


def _without_unknowns(index: ir.Expr, context: Context) -> ir.Expr:
    """An index less the terms that may have any value, as one from memory may. If misaligned, the copy traps."""
    form = linear_form(simplify(index))
    unknown = {var for var in index.vars - context.launch_vars if var.range.low < 0}
    known = [term * factor for term, factor in form.terms.items() if not (term.reads_memory or term.vars & unknown)]
    return ir.sum_of([ir.Const(form.constant, index.dtype), *known])


def _box(tile: ir.Region, pairs: list[tuple[int, int, int]]) -> list[int]:
    """The largest piece of a tile that lies in shared memory as the copy engine writes it: densely, row by row."""
    shared, tiling = tile.buffer, tile.buffer.tiling
    (last, _, columns), *outer = pairs
    width = tiling.panel_width if tiling else _largest_divisor(columns)
    if columns % width or shared.dtype.bytes_for(width) % _ALIGNMENT:
        raise Unsuited(
            "unswizzled",
            f"the tile's rows do not come in multiples of {tiling.swizzle if tiling else _ALIGNMENT} bytes",
        )
    if tiling and simplify(tile.corner.args[-1]).range.multiple % width:
        raise Unsuited("shares-buffer", f"it starts in the middle of a row of {shared.name}")
    box = [width] + [1] * len(outer)
    if outer and outer[0][0] == last - 1 and (tiling or width == shared.extents[-1]):
        box[1] = _largest_divisor(outer[0][2])
    return box


def _largest_divisor(extent: int) -> int:
    divisors = [side for side in range(1, _LARGEST_BOX + 1) if extent % side == 0]
    return max(divisors, key=lambda side: (side % 8 == 0, side))


def _place(shared: ir.Buffer, indices: list[ir.Expr]) -> ir.Expr:
    if shared.tiling:
        place = shared.tiling.offset(shared.extents, indices, permuted=False)
    else:
        place = ir.sum_of(index * stride for index, stride in zip(indices, shared.strides, strict=True))
    alignment = shared.tiling.alignment if shared.tiling else _SHARED_ALIGNMENT
    if shared.dtype.bytes_for(simplify(place + shared.offset).range.multiple) % alignment:
        raise Unsuited(
            "shares-buffer", f"a part of it does not start at a multiple of {alignment} bytes in {shared.name}"
        )
    return simplify(place)


def _coordinate(index: ir.Expr) -> ir.Expr:
    """Coordinates have 32 bits. One that is far out of bounds must stay out of bounds."""
    if not index.range.within(*ir.INT32.limits):
        index = ir.minimum(ir.maximum(ir.cast(index, ir.INT64), -_LARGEST_EXTENT), _LARGEST_EXTENT)
    return simplify(ir.cast(index, ir.INT32))


def _tensor_map(
    tensor: ir.Region, axes: list[int], box: tuple[int, ...], shared: ir.Buffer, context: Context, store: bool
) -> ir.TensorMap:
    buffer, size = tensor.buffer, tensor.buffer.dtype.bytes_for(1)
    assert buffer.root.base is not None
    address = buffer.root.base + ir.cast(ir.cast(buffer.offset, ir.INT64) * size, ir.ADDRESS)
    extents = [ir.Const(_LARGEST_EXTENT) if buffer.shape[a] is ir.UNBOUNDED else buffer.shape[a] for a in axes]
    unit, *strides = (ir.cast(buffer.strides[axis], ir.INT64) for axis in axes)
    if not all(map(context.known_at_launch, (address, unit, *extents, *strides))):
        raise Unsuited(
            "varying-geometry", f"the place, shape or strides of {buffer.name} are not the same for the whole launch"
        )

    def require(holds: bool, code: Code, otherwise: str) -> None:
        if not holds:
            raise Unsuited(code, otherwise)

    def aligned(elements: ir.Expr) -> bool:
        return context.assume_multiple(elements, _unit(buffer))

    name = buffer.root.name
    require(context.assume(ir.equal(unit, 1)), "not-contiguous", f"{name} is not contiguous along the tile's rows")
    require(
        all(map(aligned, strides)),
        "unaligned-rows",
        f"the rows of {name} are not a multiple of {_ALIGNMENT} bytes apart",
    )
    require(
        context.assume(ir.equal(address % _ALIGNMENT, 0)), "unaligned", f"{name} is not aligned to {_ALIGNMENT} bytes"
    )
    if store and buffer.shape[axes[0]] is not ir.UNBOUNDED:
        require(
            aligned(extents[0]), "unaligned-rows", f"the rows of {name} do not end at a multiple of {_ALIGNMENT} bytes"
        )
    limits = [(extent, _LARGEST_EXTENT) for extent in extents] + [(s, _STRIDE_LIMIT // size - 1) for s in strides]
    in_range = all(context.assume(value > 0) and context.assume(value <= most) for value, most in limits)
    require(in_range, "out-of-range", f"{name} is empty, or has a size or a stride that a tensor map cannot hold")
    return ir.TensorMap(
        ir.Var(f"{name}_map", ir.ADDRESS),
        buffer.dtype,
        simplify(address),
        tuple(map(simplify, extents)),
        tuple(simplify(stride * size) for stride in strides),
        box,
        shared.tiling.swizzle if shared.tiling else 0,
    )
