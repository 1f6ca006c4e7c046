"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True, eq=False)
class DType:
    """A scalar type. There is one object for each, so compare with `is`."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    """Bits in memory. A bool takes a byte; 4-bit elements pack two to a byte, low half first."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_signed(self) -> bool:
        return self.kind == "int"

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or bool type."""
        if self.kind == "bool":
            return 0, 1
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def wrap(self, value: int) -> int:
        """The value of this integer type that has the same low bits."""
        low, high = self.limits
        return (value - low) % (high - low + 1) + low

    def bytes_for(self, count: int) -> int:
        """The memory that `count` elements take."""
        return (count * self.bits + 7) // 8


BOOL = DType("bool", "bool", 8)
INT4, INT8, INT16, INT32, INT64 = (DType(f"int{bits}", "int", bits) for bits in (4, 8, 16, 32, 64))
UINT4, UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{bits}", "uint", bits) for bits in (4, 8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{bits}", "float", bits) for bits in (16, 32, 64))
BFLOAT16 = DType("bfloat16", "float", 16)
FLOAT8_E4M3FN = DType("float8_e4m3fn", "float", 8)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 8)
FLOAT8_E8M0FNU = DType("float8_e8m0fnu", "float", 8)
FLOAT4_E2M1FN = DType("float4_e2m1fn", "float", 4)

ADDRESS = UINT64
"""The type of a pointer's value."""

DTYPES = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
"""Every type by its name, which is also its name in NumPy or ml_dtypes."""


def integer_type(bits: int, signed: bool) -> DType:
    return DTYPES[f"int{bits}" if signed else f"uint{bits}"]
