"""A map from a buffer's indices to the places of its elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tegula import ir
from tegula.ir.simplify import simplify
from tegula.tilelang.frontend.buffers import flatten
from tegula.tilelang.frontend.parameters import sizes_of
from tegula.tilelang.frontend.values import index_of, plain, wrap

__all__ = ["Layout"]


def as_indices(value: Any) -> tuple[ir.Expr, ...]:
    return tuple(simplify(index_of(index)) for index in (value if isinstance(value, Sequence) else [value]))


class Layout:
    """The element at `indices` of a buffer of `shape` lies at `forward_fn(*indices)` of a row-major array."""

    swizzles: tuple[int, ...] = ()
    """For a ready-made layout: on a shared buffer it is the first of the hardware's swizzles, in bytes, that suits."""

    def __init__(self, shape: Sequence[Any], forward_fn: Callable[..., Any]) -> None:
        self.extents = sizes_of(shape)
        self.vars = tuple(ir.index_var(f"i{axis}", extent) for axis, extent in enumerate(self.extents))
        self.places = as_indices(forward_fn(*map(wrap, self.vars)))

    def apply(self, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        values = {var: ir.cast(index, var.dtype) for var, index in zip(self.vars, indices, strict=True)}
        return tuple(simplify(ir.substitute(place, values)) for place in self.places)

    @property
    def is_row_major(self) -> bool:
        """Whether it is sure to leave every element where it is."""
        place = flatten(self.places, as_indices(self.get_output_shape()))
        return simplify(place) is simplify(flatten(self.vars, self.extents))

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        """The place of an element."""
        return list(map(plain, self.apply(as_indices(indices))))

    def __call__(self, *indices: Any) -> list[Any]:
        return self.map_forward_index(indices)

    def get_input_shape(self) -> list[Any]:
        """The shape of the buffer."""
        return list(map(plain, self.extents))

    def get_output_shape(self) -> list[Any]:
        """The shape of the array that holds the elements."""
        last = self.apply([extent - 1 for extent in self.extents])
        symbolic = {var for var, extent in zip(self.vars, self.extents, strict=True) if extent.vars}
        sizes = (
            end + 1 if place.vars & symbolic else place.range.high + 1
            for place, end in zip(self.places, last, strict=True)
        )
        return [plain(simplify(ir.as_expr(size))) for size in sizes]

    def is_equal(self, other: Layout) -> bool:
        """Whether both are the same formula over the same shape."""
        return self.extents == other.extents and other.apply(self.vars) == self.places

    def __repr__(self) -> str:
        return f"Layout({self.get_input_shape()}, {list(self.vars)} -> {list(self.places)})"
