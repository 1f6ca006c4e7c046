"""Rounding to the float types, and the bits of the narrow ones.

This is plain Python because importing ml_dtypes takes longer than compiling most kernels.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tegula.ir import types
from tegula.ir.types import DType


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    largest: float
    nan: int
    """The bits of a NaN, or of what stands for one."""


_FORMATS = {
    types.FLOAT32: _Format(23, 127, (2 - 2.0**-23) * 2.0**127, 0x7FC00000),
    types.FLOAT16: _Format(10, 15, 65504.0, 0x7E00),
    types.BFLOAT16: _Format(7, 127, (2 - 2.0**-7) * 2.0**127, 0x7FC0),
    types.FLOAT8_E4M3FN: _Format(3, 7, 448.0, 0x7F),
    types.FLOAT8_E5M2: _Format(2, 15, 57344.0, 0x7E),
    types.FLOAT8_E8M0FNU: _Format(0, 127, 2.0**127, 0xFF),
    types.FLOAT4_E2M1FN: _Format(1, 1, 6.0, 0x8),
}
_SCALE = types.FLOAT8_E8M0FNU
"""Powers of two only: it has no sign, no zero and no subnormals."""


def _exponent(size: float, dtype: DType) -> int:
    """The power of two at or below a magnitude, but no less than that of the type's least normal number."""
    least = (dtype is not _SCALE) - _FORMATS[dtype].bias
    return max(math.frexp(size)[1] - 1, least) if size else least


def rounded(value: float, dtype: DType) -> float:
    """The nearest value of a type, with ties to even. Types of 8 bits or fewer saturate."""
    if dtype is types.FLOAT64:
        return value
    form = _FORMATS[dtype]
    if math.isnan(value) or (dtype is _SCALE and value <= 0):
        return -0.0 if dtype is types.FLOAT4_E2M1FN else math.nan
    size = min(abs(value), form.largest * (1 if dtype.bits <= 8 else 2))
    unit = math.ldexp(1, _exponent(size, dtype) - form.fraction_bits)
    size = max(round(size / unit), dtype is _SCALE) * unit
    return math.copysign(size if size <= form.largest else math.inf, value)


def bits_of(value: float, dtype: DType) -> int:
    """The encoding of a value that a type of 32 bits or fewer holds exactly."""
    form, size = _FORMATS[dtype], abs(value)
    if math.isnan(value):
        return form.nan
    sign = (math.copysign(1, value) < 0) << dtype.bits - 1
    if math.isinf(value):
        return sign | 2 * form.bias + 1 << form.fraction_bits
    exponent = _exponent(size, dtype)
    # A normal number's leading one carries into the exponent's field.
    return sign | (exponent + form.bias - 1 << form.fraction_bits) + int(
        math.ldexp(size, form.fraction_bits - exponent)
    )
