"""Short vectors such as float32x4. The IR has only scalars, so a vector is the list of its lanes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from tegula import ir
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.values import PrimExpr, expr_of, promoted, wrap


class HasLanes:
    """Something that arithmetic reads as a vector."""

    def lanes(self) -> list[PrimExpr]:
        raise NotImplementedError

    def astype(self, dtype: Any) -> Any:
        return convert(self, DataType(dtype))


class Vector(HasLanes):
    """Scalars of one type, which operators and math functions take lane by lane."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._lanes = [wrap(lane) for lane in promoted(*(lane for value in values for lane in lanes_of(value)))]

    def lanes(self) -> list[PrimExpr]:
        return self._lanes

    @property
    def dtype(self) -> DataType:
        return self._lanes[0].dtype.with_lanes(len(self._lanes))

    def __repr__(self) -> str:
        return f"{self.dtype}{tuple(self._lanes)}"


def lanes_of(value: Any, count: int | None = None) -> list[Any]:
    """The lanes of a vector, which must number `count`; a scalar is repeated."""
    lanes: list[Any] = value.lanes() if isinstance(value, HasLanes) else [value]
    if count is None or len(lanes) == count:
        return lanes
    if len(lanes) != 1:
        raise KernelError(f"a vector of {len(lanes)} lanes is used where {count} are needed")
    return lanes * count


def lanewise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function of scalars take vectors too."""

    @functools.wraps(function)
    def lifted(*args: Any, **options: Any) -> Any:
        count = max((len(arg.lanes()) for arg in args if isinstance(arg, HasLanes)), default=0)
        if not count:
            return function(*args, **options)
        rows = zip(*(lanes_of(arg, count) for arg in args), strict=True)
        return _packed([function(*row, **options) for row in rows])

    return lifted


def _packed(lanes: list[Any]) -> Any:
    return lanes[0] if len(lanes) == 1 else Vector(lanes)


def convert(value: Any, dtype: DataType) -> Any:
    """Cast each lane."""
    lanes = lanes_of(value, dtype.lanes if dtype.lanes > 1 else None)
    return _packed([wrap(expr_of(lane, dtype.element)) for lane in lanes])


def _unsigned(bits: int) -> ir.DType:
    return ir.integer_type(bits, signed=False)


def reinterpret(value: Any, dtype: DataType) -> Any:
    """The same bits as another type, which may have other lanes. Lanes count from the low end."""
    lanes = [expr_of(lane) for lane in lanes_of(value)]
    source, target = lanes[0].dtype, dtype.element
    if source.bits * len(lanes) != target.bits * dtype.lanes:
        have, want = source.bits * len(lanes), target.bits * dtype.lanes
        raise KernelError(f"cannot reinterpret {have} bits of {source} as {want} bits of {dtype}", "use T.cast")
    if source.bits != target.bits:
        words = [ir.bitcast(lane, _unsigned(source.bits)) for lane in lanes]
        piece = _unsigned(target.bits)
        if source.bits > target.bits:
            lanes = [ir.cast(word >> shift, piece) for word in words for shift in range(0, source.bits, target.bits)]
        else:
            group = target.bits // source.bits
            placed = [ir.cast(word, piece) << place % group * source.bits for place, word in enumerate(words)]
            lanes = [functools.reduce(operator.or_, placed[at : at + group]) for at in range(0, len(placed), group)]
    same = ir.cast if ir.BOOL in (source, target) else ir.bitcast
    return _packed([wrap(same(lane, target)) for lane in lanes])


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(other, self)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"):
    _function = lanewise(getattr(operator, f"__{_name}__"))
    setattr(HasLanes, f"__{_name}__", _function)
    setattr(HasLanes, f"__r{_name}__", _reflected(_function))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert"):
    setattr(HasLanes, f"__{_name}__", lanewise(getattr(operator, _name)))
