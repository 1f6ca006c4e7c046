"""Buffers, and rectangular regions of them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Literal

from tegula.errors import NOWHERE, InternalError, Loc
from tegula.ir.expr import ONE, ZERO, Address, Const, Expr, Load, Var, as_expr, cast
from tegula.ir.types import ADDRESS, INT64, DType

if TYPE_CHECKING:
    from tegula.layout import FragmentLayout, SharedLayout

UNBOUNDED = Const(INT64.limits[1], INT64)
"""The extent of a global axis whose size the program does not state. Accesses along it are never guarded."""


class Scope(enum.Enum):
    GLOBAL = "global"
    """Device memory. Outside the buffer's shape a read gives `Buffer.fill`, and a write is dropped."""
    SHARED = "shared"
    """One copy for each block, which any of its threads may index."""
    FRAGMENT = "fragment"
    """One tile for each block, like SHARED in meaning, but spread over the threads' registers."""
    LOCAL = "local"
    """One copy for each thread. With shape `()` it is a mutable scalar."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array. Each buffer is distinct, and one that is not global exists by being used: nothing declares it."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    """Constants, unless it is global. A global buffer's expressions never read memory."""
    scope: Scope
    strides: tuple[Expr, ...] = ()
    """In elements; row-major when left out. Only global buffers have others."""
    base: Expr | None = None
    """The address of a global buffer that is no view: a parameter's own variable, or a computed pointer."""
    origin: Buffer | None = None
    """For a view, the buffer (itself no view) whose bytes it shares. Fragments have no views."""
    offset: Expr = ZERO
    """Where a view starts in its origin, in the view's elements."""
    fill: Const | None = None
    """What a global read out of bounds gives; zero when left out."""
    layout: FragmentLayout | None = None
    """A fragment's layout, once the user or the GPU back end has chosen it."""
    tiling: SharedLayout | None = None
    """A shared buffer's layout, where it is not row-major."""
    managed: bool = False
    """Whether a schedule synchronizes this shared buffer itself, so that it needs no barriers placed."""
    linear: bool = False
    """Whether the user relies on a shared buffer's elements lying in row-major order."""
    multiple: int = 1
    """A power of two that divides every value of an integer buffer of the block's or the thread's own."""
    promise: Literal["aligned", "contiguous"] | None = None
    """What the user says of a fragment of indices. It is checked at run time, where an access can gain from it."""
    loc: Loc = field(default=NOWHERE, kw_only=True)

    def __post_init__(self) -> None:
        if len(self.strides) != len(self.shape):
            strides: list[Expr] = [ONE]
            for extent in reversed(self.shape[1:]):
                strides.insert(0, _product(strides[0], extent))
            object.__setattr__(self, "strides", tuple(strides[: len(self.shape)]))

    def __repr__(self) -> str:
        return f"<{self.scope.value} {self.name}>"

    def __getitem__(self, indices: Expr | int | tuple[Expr | int, ...]) -> Load:
        return Load(self, indices if isinstance(indices, tuple) else (indices,))

    def at(self, *indices: Expr | int) -> Address:
        return Address(self, indices)

    @property
    def root(self) -> Buffer:
        """The buffer that owns the memory. Dependences are tracked between roots."""
        return self.origin or self

    @property
    def parts(self) -> tuple[Expr, ...]:
        """The expressions that say where its elements lie."""
        return *self.shape, *self.strides, self.offset, *([] if self.root.base is None else [self.root.base])

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset(var for part in self.parts for var in part.vars)

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """The shape as numbers, for a buffer whose shape is constant."""
        if not all(isinstance(extent, Const) for extent in self.shape):
            raise InternalError(f"{self.name} has no constant shape")
        return tuple(extent.range.low for extent in self.shape)

    @property
    def size(self) -> int:
        return prod(self.extents)

    @property
    def nbytes(self) -> int:
        return self.dtype.bytes_for(self.size)

    @property
    def region(self) -> Region:
        """The whole of a buffer of constant shape."""
        rank = len(self.shape)
        return Region(self.at(*[0] * rank), self.extents, tuple(range(rank)))


def _product(a: Expr, b: Expr) -> Expr:
    fits = a.range.high * b.range.high <= a.dtype.limits[1]
    return a * b if fits else cast(a, INT64) * cast(b, INT64)


def allocate(name: str, dtype: DType, shape: Sequence[int], scope: Scope, loc: Loc = NOWHERE) -> Buffer:
    """A new shared, fragment or local buffer. It starts with no value."""
    return Buffer(name, dtype, tuple(map(as_expr, shape)), scope, loc=loc)


def tensor(
    name: str, dtype: DType, shape: Sequence[Expr | int], strides: Sequence[Expr | int] = (), loc: Loc = NOWHERE
) -> Buffer:
    """A global buffer whose address is given at launch. With shape `(UNBOUNDED,)` it is a bare pointer."""
    extents, steps = tuple(map(as_expr, shape)), tuple(map(as_expr, strides))
    return Buffer(name, dtype, extents, Scope.GLOBAL, steps, Var(name, ADDRESS), loc=loc)


@dataclass(frozen=True)
class Region:
    """A tile of constant shape inside a buffer.

    The tile's dimension `d` runs along the buffer's axis `axes[d]` from `corner`; the other axes stay at the corner.
    So a region can drop axes, and transpose them. Along an UNBOUNDED axis a region never starts below zero.
    """

    corner: Address
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def buffer(self) -> Buffer:
        return self.corner.buffer

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it covers a buffer that is not global, in any order of the axes."""
        return self.buffer.scope is not Scope.GLOBAL and self.size == self.buffer.size

    def at(self, *coords: Expr | int) -> Address:
        """The element at the tile's own coordinates."""
        indices = list(self.corner.args)
        for axis, coord in zip(self.axes, coords, strict=True):
            indices[axis] = indices[axis] + coord
        return self.corner.moved(self.buffer, indices)

    def transposed(self) -> Region:
        return replace(self, shape=self.shape[::-1], axes=self.axes[::-1])
