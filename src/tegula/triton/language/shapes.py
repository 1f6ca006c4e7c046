"""Rearranging tiles. All of it rewrites the coordinates in a formula, and moves no data."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tegula import ir
from tegula.ir.simplify import simplify
from tegula.triton.frontend import tile
from tegula.triton.frontend.arithmetic import promoted, with_one_origin
from tegula.triton.frontend.tile import formula, method, settled, static_axis, tensor, to_tensor

__all__ = [
    "broadcast", "broadcast_to", "cat", "expand_dims", "flip", "gather", "interleave", "item", "join", "permute",
    "ravel", "reshape", "split", "squeeze", "trans", "unsqueeze", "view",
]  # fmt: skip


def broadcast(input: Any, other: Any) -> tuple[tensor, ...]:
    """Both values in their common shape."""
    return tuple(tile.broadcast_all(to_tensor(input), to_tensor(other)))


@method
def broadcast_to(input: Any, *shape: Any) -> tensor:
    """Repeat along the axes of extent 1."""
    return tile.expanded(to_tensor(input), tile.static_shape(shape))


@method
def expand_dims(input: Any, axis: int | Sequence[int]) -> tensor:
    """Insert axes of extent 1 at the given places of the result."""
    value, places = to_tensor(input), tile.static_ints(axis)
    rank = len(value.shape) + len(places)
    new = {static_axis(place, rank) for place in places}
    if len(new) != len(places):
        raise ValueError(f"expand_dims was given an axis twice: {list(places)}")
    extents = iter(value.shape)
    shape = [1 if index in new else next(extents) for index in range(rank)]
    return formula(value, shape, lambda coords: value.at([c for index, c in enumerate(coords) if index not in new]))


@method
def unsqueeze(x: Any, dim: int) -> tensor:
    """Insert an axis of extent 1."""
    return expand_dims(x, dim)


@method
def squeeze(x: tensor, dim: int) -> tensor:
    """Remove an axis of extent 1."""
    axis = static_axis(dim, len(x.shape))
    if x.shape[axis] != 1:
        raise ValueError(f"cannot squeeze axis {axis} of {x}: its extent is not 1")
    return reshape(x, [*x.shape[:axis], *x.shape[axis + 1 :]])


@method
def permute(input: tensor, *dims: Any) -> tensor:
    """Reorder the axes: the result's axis `i` is the input's axis `dims[i]`."""
    order = tile.static_ints(dims)
    if sorted(order) != list(range(len(input.shape))):
        raise ValueError(f"{list(order)} is no permutation of the axes of {input}")
    value, inverse = settled(input), [order.index(axis) for axis in range(len(order))]
    return formula(value, [value.shape[axis] for axis in order], lambda coords: value.at([coords[i] for i in inverse]))


@method
def trans(input: tensor, *dims: Any) -> tensor:
    """Swap the last two axes, or with `dims` the same as `permute`."""
    if dims:
        return permute(input, *dims)
    if (rank := len(input.shape)) < 2:
        raise ValueError(f"tl.trans needs two axes or more, not {input}")
    return permute(input, *range(rank - 2), rank - 1, rank - 2)


def linear_index(coords: Sequence[ir.Expr], shape: Sequence[int]) -> ir.Expr:
    """An element's place in row-major order."""
    return ir.sum_of(coord * prod(shape[axis + 1 :]) for axis, coord in enumerate(coords))


def unraveled(index: ir.Expr, shape: Sequence[int]) -> list[ir.Expr]:
    """The coordinates of a place in row-major order."""
    return [simplify(index // prod(shape[axis + 1 :]) % extent) for axis, extent in enumerate(shape)]


@method
def reshape(input: Any, *shape: Any, can_reorder: bool = False) -> tensor:
    """The same elements, in row-major order, in another shape."""
    value, extents = settled(to_tensor(input)), tile.static_shape(shape)
    if prod(extents) != value.numel:
        raise ValueError(f"cannot reshape {value} to {list(extents)}: the number of elements differs")
    return formula(value, extents, lambda coords: value.at(unraveled(linear_index(coords, extents), value.shape)))


@method
def view(input: tensor, *shape: Any) -> tensor:
    """The same as `reshape`."""
    return reshape(input, *shape)


@method
def ravel(x: tensor, can_reorder: bool = False) -> tensor:
    """The elements along one axis."""
    return reshape(x, x.numel)


@method
def item(input: tensor) -> tensor:
    """The scalar in a tile of one element."""
    return reshape(input, ())


def _alike(a: Any, b: Any) -> list[tensor]:
    x, y = to_tensor(a), to_tensor(b)
    return [settled(side) for side in (with_one_origin(x, y) if x.dtype == y.dtype else promoted(a, b))]


def join(a: Any, b: Any) -> tensor:
    """Stack two tensors along a new last axis."""
    x, y = tile.broadcast_all(*_alike(a, b))
    return formula(x, [*x.shape, 2], lambda at: ir.select(ir.equal(at[-1], 0), x.at(at[:-1]), y.at(at[:-1])))


@method
def split(a: tensor) -> tuple[tensor, tensor]:
    """The two halves along a last axis of extent 2: the inverse of `join`."""
    if not a.shape or a.shape[-1] != 2:
        raise ValueError(f"tl.split needs a last axis of extent 2, not {a}")

    def half(index: ir.Expr) -> tensor:
        return formula(a, a.shape[:-1], lambda coords: a.at([*coords, index]))

    return half(ir.ZERO), half(ir.ONE)


def interleave(a: Any, b: Any) -> tensor:
    """The elements of two tensors in turn, along the last axis."""
    pairs = join(a, b)
    return reshape(pairs, *pairs.shape[:-2], prod(pairs.shape[-2:]))


def cat(input: tensor, other: tensor, can_reorder: bool = False, dim: int = 0) -> tensor:
    """One tensor after another along an axis, always in that order."""
    a, b = _alike(input, other)
    axis = static_axis(dim, len(a.shape))
    if len(a.shape) != len(b.shape) or replaced(a.shape, axis, 0) != replaced(b.shape, axis, 0):
        raise ValueError(f"cannot concatenate {a} and {b} along axis {axis}")
    first = a.shape[axis]

    def element(coords: Sequence[ir.Expr]) -> ir.Expr:
        early, late = ir.minimum(coords[axis], first - 1), ir.maximum(coords[axis] - first, 0)
        return ir.select(coords[axis] < first, a.at(replaced(coords, axis, early)), b.at(replaced(coords, axis, late)))

    return formula(a, replaced(a.shape, axis, first + b.shape[axis]), element)


@method
def flip(x: tensor, dim: int | None = None) -> tensor:
    """Reverse an axis: the last, unless one is given."""
    value, axis = settled(x), static_axis(-1 if dim is None else dim, len(x.shape))
    return formula(value, x.shape, lambda at: value.at(replaced(at, axis, x.shape[axis] - 1 - at[axis])))


@method
def gather(src: tensor, index: tensor, axis: int) -> tensor:
    """The elements of `src` at `index` along an axis. An index out of range gives the element at the nearer end."""
    axis = static_axis(axis, len(src.shape))
    if not index.dtype.is_int():
        raise TypeError(f"an index must be an integer tensor, not {index}")
    if len(src.shape) != len(index.shape) or replaced(src.shape, axis, 0) != replaced(index.shape, axis, 0):
        raise ValueError(f"{src} and the index {index} must have one shape but for axis {axis}")
    value, place = settled(src), ir.minimum(ir.maximum(ir.cast(index.expr, ir.INT32), 0), src.shape[axis] - 1)
    result = formula(value, index.shape, lambda coords: value.at(replaced(coords, axis, place)))
    return tile.read(tile.fragment_of(result), result) if result.expr.reads_memory else result


def replaced(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]
