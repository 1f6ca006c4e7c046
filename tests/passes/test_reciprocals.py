"""A tile that is divided by one run-time integer is multiplied by its reciprocal, with the same results."""

import pytest
import torch

import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir
from tegula.ir.simplify import simplify
from tegula.passes.hoist import is_division
from tegula.passes.reciprocals import by_reciprocal, divide_by_reciprocals


def awkward(dtype):
    low, high = dtype.limits
    near = (
        middle + step
        for middle in (low, low // 2, -7, 0, 641, 2**32 - 1, high // 3, high // 2, high)
        for step in (-1, 0, 1)
    )
    return [value for value in near if low <= value <= high]


def with_upper_halves(node):
    """The simplifier does not fold them."""
    if isinstance(node, ir.Apply) and node.op == "mulhi":
        return ir.Const(node.args[0].value * node.args[1].value >> node.dtype.bits, node.dtype)
    return simplify(node)


@pytest.mark.parametrize("dtype", [ir.INT32, ir.UINT32, ir.INT64, ir.UINT64], ids=str)
@pytest.mark.parametrize("op", ["floordiv", "floormod", "truncdiv", "truncmod"])
def test_the_formula_is_exact(op, dtype):
    n, d, reciprocal = ir.Var("n", dtype), ir.Var("d", dtype), ir.Var("reciprocal", ir.UINT32)
    formula = by_reciprocal(ir.Apply(op, (n, d), dtype), reciprocal)
    for a in awkward(dtype):
        for b in filter(None, awkward(dtype)):
            quotient = a // b + (op.startswith("trunc") and a % b != 0 and (a < 0) != (b < 0))
            values = {n: a, d: b, reciprocal: ir.UINT32.limits[1] // (abs(b) % 2**32 or 1)}
            found = simplify(ir.substitute(formula, {var: ir.Const(value, var.dtype) for var, value in values.items()}))
            assert ir.rewrite(found, with_upper_halves) is ir.Const(
                quotient if op.endswith("div") else a - quotient * b, dtype
            ), (a, b)


@pytest.mark.parametrize(("trips", "varies", "divides"), [(8, False, False), (8, True, True), (2, False, True)])
def test_several_dividends_must_share_a_divisor(sketch, trips, varies, divides):
    with sketch.unrolled("i", trips) as i:
        sketch.store(sketch.result.at(0, i), (sketch.thread + i) // (sketch.n + i * varies))
    *_, loop = sketch.after(divide_by_reciprocals)
    assert any(map(is_division, ir.nodes(loop.body[0].value))) == divides


@triton.jit
def divided(x, out, divisor):
    at = tl.arange(0, 1024)
    values = tl.load(x + at)
    tl.store(out + at, values // divisor)
    tl.store(out + 1024 + at, values % divisor)


@pytest.mark.targets("emulator", "cuda")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_tile_is_divided(dtype, device):
    x = torch.randint(-(2**33), 2**33, (1024,)).to(dtype)
    for divisor in (7, -641, 2**31 - 1):
        divided[(1,)](x.to(device), out := torch.zeros(2, 1024, dtype=dtype, device=device), divisor)
        assert torch.equal(out.cpu(), torch.stack([x.div(divisor, rounding_mode="trunc"), x.fmod(divisor)]))
