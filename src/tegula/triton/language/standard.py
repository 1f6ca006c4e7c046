"""Functions that are written in terms of the rest of the language."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tegula import ir
from tegula.triton.frontend import tile
from tegula.triton.frontend.arithmetic import convert, widened
from tegula.triton.frontend.tile import method, settled, tensor
from tegula.triton.language import basics, math, reductions, shapes
from tegula.triton.language.basics import zeros as zeros
from tegula.triton.language.basics import zeros_like as zeros_like
from tegula.triton.language.shapes import replaced

__all__ = ["bitonic_merge", "cdiv", "sigmoid", "softmax", "sort", "swizzle2d", "topk"]


def _log2(i: int) -> int:
    """The whole part of a compile-time integer's logarithm to base 2."""
    return max(int(i).bit_length() - 1, 0)


@method
def cdiv(x: Any, div: Any) -> Any:
    """Division that rounds up, for positive operands."""
    return (x + (div - 1)) // div


@method
def sigmoid(x: Any) -> tensor:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + math.exp(-tile.to_tensor(x)))


@method
def softmax(x: tensor, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False) -> tensor:
    """The softmax along an axis: the first, unless one is given."""
    x, axis = settled(x), dim or 0
    weights = settled(math.exp(x - reductions.max(x, axis, keep_dims=True)))
    return math.fdiv(weights, reductions.sum(weights, axis, keep_dims=True), ieee_rounding)


def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[tensor, tensor]:
    """Turn the row-major visit of a matrix into one that goes down bands of `size_g` rows, column by column."""
    place, band_size = i * size_j + j, size_g * size_j
    top, within = place // band_size * size_g, place % band_size
    height = basics.minimum(size_i - top, size_g)
    return top + within % height, within // height


def _exchange(x: tensor, axis: int, distance: int, descending: bool) -> tensor:
    """One step of a sorting network: put in order each element and the one at its index xor `distance`.

    Every comparison has the same direction, so an element with no partner simply stays, and any length will do.
    """
    length = x.shape[axis]

    def element(coords: Sequence[ir.Expr]) -> ir.Expr:
        here, there = coords[axis], coords[axis] ^ distance
        if length & length - 1:
            there = ir.minimum(ir.select(there < length, there, here), length - 1)
        own, other = x.at(coords), x.at(replaced(coords, axis, there))
        first, second = (ir.minimum(own, other), ir.maximum(own, other))[:: -1 if descending else 1]
        return ir.select(ir.equal(here // (1 << distance.bit_length() - 1) % 2, 0), first, second)

    result = tile.formula(x, x.shape, element)
    return tile.read(tile.fragment_of(result), result)


def _flipped(bits: ir.Expr) -> ir.Expr:
    """Takes a float's bits to an integer that has the float's place in the order, and back."""
    return bits ^ (bits >> (bits.dtype.bits - 1) & bits.dtype.limits[1])


def _network(x: tensor, dim: int | None, descending: bool, steps: Callable[[int], list[int]]) -> tensor:
    """It runs on integers, for which a step is one instruction. A NaN loses its sign, and so is the greatest."""
    axis = tile.static_axis(-1 if dim is None else dim, len(x.shape))
    key = value = widened(x).expr
    if value.dtype.is_float:
        bits = ir.bitcast(value, ir.integer_type(value.dtype.bits, signed=True))
        key = _flipped(ir.select(ir.apply("isnan", value), bits & bits.dtype.limits[1], bits))
    keys = settled(tile.from_expr(ir.cast(key, ir.INT32) if key.dtype.bits < 32 else key, x.shape))
    for distance in steps((x.shape[axis] - 1).bit_length()):
        keys = _exchange(keys, axis, distance, bool(descending))
    key = ir.cast(keys.expr, key.dtype)
    ordered = ir.bitcast(_flipped(key), value.dtype) if value.dtype.is_float else key
    return convert(settled(tile.from_expr(ordered, x.shape)), x.dtype)


def _halvings(bits: int) -> list[int]:
    return [1 << bit for bit in reversed(range(bits))]


def _sorting(bits: int) -> list[int]:
    return [distance for stage in range(bits) for distance in ((2 << stage) - 1, *_halvings(stage))]


@method
def sort(x: tensor, dim: int | None = None, descending: bool = False) -> tensor:
    """Sort along an axis: the last, unless one is given. NaN counts as the greatest value."""
    return _network(x, dim, descending, _sorting)


def bitonic_merge(x: tensor, dim: int | None = None, descending: bool = False) -> tensor:
    """Sort a sequence that rises and then falls, or the reverse."""
    length = x.shape[-1 if dim is None else dim]
    return sort(x, dim, descending) if length & length - 1 else _network(x, dim, descending, _halvings)


def topk(x: tensor, k: int, dim: int | None = None, descending: bool = True) -> tensor:
    """The `k` greatest elements along an axis, the greatest first; or the least, the least first."""
    axis, (count,) = tile.static_axis(-1 if dim is None else dim, len(x.shape)), tile.static_shape(k)
    if count > x.shape[axis]:
        raise ValueError(f"cannot take {count} of {x.shape[axis]} elements")
    run = (count - 1).bit_length()

    def steps(bits: int) -> list[int]:
        """Sort runs of `k`, and keep the better half of two at a time. Far runs meet first: one thread holds them."""
        merges = ((1 << bit | (1 << run) - 1, *_halvings(run)) for bit in reversed(range(run, bits)))
        return [*_sorting(run), *(distance for merge in merges for distance in merge)]

    ordered = _network(x, axis, descending, steps)
    return tile.formula(ordered, replaced(x.shape, axis, count), ordered.at)


def __getattr__(name: str) -> Any:
    """Triton has the reductions and some of the rearrangements here too."""
    for module in (reductions, shapes):
        if name in module.__all__:
            return getattr(module, name)
    raise AttributeError(f"triton.language.standard has no attribute {name!r}")
