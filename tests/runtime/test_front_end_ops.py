"""Custom ops made of kernels in both languages."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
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


def vectors(device, count=1000):
    return (torch.arange(float(count), device=device).mul(k) for k in (1, 2))


@pytest.mark.targets("cuda")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_fuses_around_an_op(multiply, device, mode):
    pytest.importorskip("triton", reason="Inductor needs the real Triton")
    torch._dynamo.reset()
    function = torch.compile(lambda x, y: multiply(x + 1, y) - y, fullgraph=True, mode=mode)
    x, y = (vector.requires_grad_() for vector in vectors(device))
    with torch._inductor.config.patch(compile_threads=1):
        for _ in range(3):  # the second run is captured, and the third replayed
            x.grad = y.grad = None
            (product := function(x, y)).sum().backward()
            assert torch.equal(product, x * y) and torch.equal(x.grad, y) and torch.equal(y.grad, x)


@pytest.mark.targets("cuda")
def test_a_graph_replays_an_op_on_new_values(multiply, device):
    x, y = vectors(device)
    multiply(x, y)  # a sweep cannot be captured
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        product = multiply(multiply(x, y), y)
    y.fill_(3)
    graph.replay()
    assert torch.equal(product, x * 9)


def test_threads_call_an_op_at_once_each_on_its_own_stream(multiply, device):
    def work(factor):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            x, y = vectors(device)
            if device == "cuda":
                torch.cuda._sleep(20_000_000)  # a launch on any other stream would come before the fill
            y.fill_(factor)
            return all(torch.equal(multiply(x, y), x * factor) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(3, 11)))


@pytest.mark.targets("cuda")
def test_both_languages_take_cupy_arrays_on_cupys_stream(device):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(np.arange(200, dtype="float32"))
        square = make_multiply()(x, x)
        multiply_kernel.fn[(4,)](square, x, cube := cupy.empty_like(x), 200, BLOCK=64)
        assert isinstance(square, cupy.ndarray) and np.array_equal(cube.get(), np.arange(200) ** 3)
