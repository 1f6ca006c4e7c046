"""Custom ops made of kernels in both languages."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula.runtime import torch_op

pytestmark = pytest.mark.targets("cpu", "cuda")


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256})], key=[], warmup=1, rep=1)
@triton.jit
def multiply_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * tl.load(y + i, mask=i < n), mask=i < n)


@torch_op("tegula_tests::triton_multiply", backward=lambda g, x, y: (triton_multiply(g, y), triton_multiply(g, x)))
def triton_multiply(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.numel()
    multiply_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n)
    return out


@tilelang.jit(out_idx=-1)
def make_multiply():
    n = T.dynamic("n")

    @T.prim_func
    def multiply(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
            for i in T.Parallel(128):
                out[block * 128 + i] = x[block * 128 + i] * y[block * 128 + i]

    return multiply


@pytest.fixture(scope="module", params=["triton", "tilelang"])
def multiply(request):
    if request.param == "triton":
        return triton_multiply
    op = torch_op("tegula_tests::tilelang_multiply", make_multiply(), backward=lambda g, x, y: (op(g, y), op(g, x)))
    return op


def test_an_op_is_compiled_whole_with_its_gradient(multiply, device):
    torch._dynamo.reset()
    function = torch.compile(lambda x, y: multiply(x + 1, y).sum(), fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (10, 300):
        x, y = (torch.arange(float(count), device=device).mul(k).requires_grad_() for k in (1, 2))
        function(x, y).backward()
        assert torch.equal(x.grad, y) and torch.equal(y.grad, x + 1)
