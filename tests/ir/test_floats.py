"""Rounding and encoding, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from tegula import ir
from tegula.ir.floats import bits_of, rounded

NARROW = [dtype for dtype in ir.DTYPES.values() if dtype.is_float and dtype.bits < 32]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_value_and_the_points_between_them(dtype):
    kind, raw = getattr(ml_dtypes, dtype.name, dtype.name), f"u{dtype.bytes_for(1)}"
    codes = np.arange(0, 1 << dtype.bits, 1 if dtype.bits < 16 else 7).astype(raw)
    with np.errstate(all="ignore"):
        values, following = (part.view(kind).astype(np.float64) for part in (codes, codes + 1))
    assert [bits_of(v, dtype) for v in values[values == values].tolist()] == codes[values == values].tolist()
    assert np.isnan(np.array(bits_of(np.nan, dtype), raw).view(kind)) or dtype is ir.FLOAT4_E2M1FN

    # ml_dtypes rounds the scales below 2^-126 upward, as float32's subnormals that they are.
    usable = np.isfinite(values) & np.isfinite(following) & ((values > 2.0**-127) | (dtype is not ir.FLOAT8_E8M0FNU))
    low, high = values[usable], following[usable]
    points = np.concatenate([low + (high - low) * share for share in (0, 0.25, 0.5, 0.75)]).astype(np.float32)
    got = np.array([rounded(point, dtype) for point in points.tolist()])
    assert got.tobytes() == points.astype(kind).astype(np.float64).tobytes()


def test_float32():
    generator = np.random.default_rng(0)
    points = np.append(generator.normal(size=2000) * 2.0 ** generator.integers(-155, 132, 2000), [1 + 2.0**-24, -0.0])
    with np.errstate(over="ignore"):
        want = points.astype(np.float32).astype(np.float64)
    assert np.array([rounded(point, ir.FLOAT32) for point in points.tolist()]).tobytes() == want.tobytes()


def test_only_the_smallest_types_saturate():
    assert [rounded(-np.inf, dtype) for dtype in (ir.FLOAT8_E5M2, ir.FLOAT4_E2M1FN)] == [-57344, -6]
    assert [rounded(value, ir.FLOAT16) for value in (65519.0, 65520.0, -1e300)] == [65504, np.inf, -np.inf]
    assert bits_of(-np.inf, ir.BFLOAT16) == 0xFF80
