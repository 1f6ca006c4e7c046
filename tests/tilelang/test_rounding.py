"""Casts and arithmetic that round in a chosen direction, against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T

COUNT = 256


def operands():
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((3, COUNT)) * 2.0 ** rng.integers(-40, 40, (3, COUNT))).astype(np.float32)
    values[:, :5] = [[3e38, -3e38, 1e-30, 4, 1], [3e38, 3e38, -1e-30, 2, 1e-30], [1, -1, 1e-44, 1, -1e-38]]
    return values


def rounded(candidates, is_above, is_below, mode):
    """Among sorted numbers, the neighbour of a true value that is known only by comparisons."""
    down = max(x for x in candidates if x == -np.inf or (x != np.inf and not is_above(Fraction(float(x)))))
    up = min(x for x in candidates if x == np.inf or (x != -np.inf and not is_below(Fraction(float(x)))))
    return {"up": up, "down": down, "zero": min(up, down, key=abs)}[mode]


def single(value, mode, power=1):
    """The float32 next to `value ** (1 / power)`."""
    with np.errstate(over="ignore"):
        near = np.float32(float(value) ** (1 / power))
        candidates = [np.nextafter(near, np.float32(-np.inf)), near, np.nextafter(near, np.float32(np.inf))]
    return float(rounded(candidates, lambda x: x**power > value, lambda x: x**power < value, mode))


@pytest.mark.parametrize(("name", "mode"), [("ru", "up"), ("rd", "down"), ("rz", "zero")])
def test_directed_arithmetic_is_exact_even_under_fast_math(device, name, mode):
    @tilelang.jit(pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
    def kernel(x: T.Tensor((3, COUNT), T.float32)):
        out = T.empty((COUNT, 7), T.float32)
        with T.Kernel(1):
            for i in T.Parallel(COUNT):
                a, b, c = x[0, i], x[1, i], x[2, i]
                out[i, 0] = T.ieee_add(a, b, name)
                out[i, 1] = T.ieee_sub(a, b, name)
                out[i, 2] = T.ieee_mul(a, b, name)
                out[i, 3] = T.ieee_fdiv(a, b, name)
                out[i, 4] = T.ieee_frcp(a, rounding_mode=name)
                out[i, 5] = T.ieee_fmaf(a, b, c, name)
                out[i, 6] = T.ieee_fsqrt(T.abs(a), name)
        return out

    x = operands()
    for row, (a, b, c) in zip(kernel(torch.tensor(x, device=device)).tolist(), x.T.tolist(), strict=True):
        a, b, c = map(Fraction, (a, b, c))
        exact = a + b, a - b, a * b, a / b, 1 / a, a * b + c
        assert row == [*(single(value, mode) for value in exact), single(abs(a), mode, power=2)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_directed_casts(device, dtype):
    @tilelang.jit
    def kernel(x: T.Tensor((COUNT,), T.float32)):
        floats, wholes = T.empty((3, COUNT), T.float32), T.empty((4, COUNT), T.int32)
        with T.Kernel(1):
            for i in T.Parallel(COUNT):
                for row, mode in enumerate(("rp", "rm", "rz")):
                    floats[row, i] = T.cast(x[i], dtype, round=mode)
                for row, mode in enumerate(("rp", "rm", "rz", "rn")):
                    wholes[row, i] = T.cast(x[i], T.int32, round=mode)
        return floats, wholes

    kind = getattr(torch, dtype)
    codes = torch.arange(1 << 8 * kind.itemsize).to(torch.int16 if kind.itemsize == 2 else torch.uint8)
    table = codes.view(kind).float()
    table = table[~table.isnan()].sort().values
    x = torch.randn(COUNT, generator=torch.Generator().manual_seed(0)) * 30
    x[:8] = torch.tensor([1e6, -1e6, 1e-12, -1e-12, 2, -2, 2.5, 0])
    up = table[torch.searchsorted(table, x).clamp(max=len(table) - 1)]
    down = table[(torch.searchsorted(table, x, right=True) - 1).clamp(min=0)]
    floats, wholes = kernel(x.to(device))
    assert floats.tolist() == [up.tolist(), down.tolist(), torch.where(x < 0, up, down).tolist()]
    assert wholes.tolist() == [y.int().tolist() for y in (x.ceil(), x.floor(), x.trunc(), x.round())]
