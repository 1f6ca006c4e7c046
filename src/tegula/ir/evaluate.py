"""The operators on Python numbers, for folding constants and for expressions that the host evaluates."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from tegula.ir.floats import rounded
from tegula.ir.ranges import truncdiv
from tegula.ir.types import BOOL, DType

Number = int | float

_ANY: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne")},
    "min": lambda a, b: b if b < a or a != a else a,
    "max": lambda a, b: b if b > a or a != a else a,
}
_INTEGER: dict[str, Callable[..., Number]] = {
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "truncdiv": truncdiv,
    "truncmod": lambda a, b: a - b * truncdiv(a, b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}


def convert(value: Number, dtype: DType) -> Number:
    """The value that a `cast` to `dtype` gives."""
    if dtype is BOOL:
        return bool(value)
    if dtype.is_float:
        return rounded(float(value), dtype)
    if not isinstance(value, float):
        return dtype.wrap(int(value))
    low, high = dtype.limits
    return 0 if math.isnan(value) else int(min(max(value, low), high))


def evaluate(op: str, dtype: DType, values: Sequence[Number]) -> Number | None:
    """The result of type `dtype`, or None for an operator that is left to the device."""
    if op == "cast":
        return convert(values[0], dtype)
    if op == "select":
        return values[1] if values[0] else values[2]
    if op in ("shl", "shr"):
        value, count = int(values[0]), min(int(values[1]) % (1 << dtype.bits), dtype.bits)
        return dtype.wrap(value << count if op == "shl" else value >> count)
    if op == "not" and dtype is BOOL:
        return not values[0]
    if op in ("div", "floordiv", "floormod", "truncdiv", "truncmod") and values[1] == 0:
        return None
    function = operator.truediv if op == "div" else _ANY.get(op) or _INTEGER.get(op)
    if function is None:
        return None
    return convert(function(*(int(value) if op == "not" else value for value in values)), dtype)
