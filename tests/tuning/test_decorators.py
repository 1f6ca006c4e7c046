"""One sweep through each language's decorator: a product that adds to its output, and a config that is too large."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import TegulaError
from tegula.tuning import records

SIDE, DEPTH = 128, 2048
STEPS = (DEPTH, 32, 64)
"""The first needs more shared memory than any GPU has."""


def in_triton():
    @triton.autotune([triton.Config({"STEP": step}) for step in STEPS], key=[], warmup=0, rep=1)
    @triton.jit
    def add_product(a, b, c, SIDE: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr):
        rows, cols = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for start in range(0, DEPTH, STEP):
            inner = start + tl.arange(0, STEP)
            total += tl.dot(tl.load(a + rows * DEPTH + inner[None, :]), tl.load(b + inner[:, None] * SIDE + cols))
        tl.atomic_add(c + rows * SIDE + cols, total)

    return lambda a, b, c: add_product[(1,)](a, b, c, SIDE, DEPTH)


def in_tilelang():
    @tilelang.autotune(configs=[{"step": step} for step in STEPS], warmup=0, rep=1)
    @tilelang.jit
    def add_product(a, b, c, step=None):
        a: T.Tensor((SIDE, DEPTH), T.float16)
        b: T.Tensor((DEPTH, SIDE), T.float16)
        c: T.Tensor((SIDE, SIDE), T.float32)
        with T.Kernel(1):
            left, right = T.alloc_shared((SIDE, step), T.float16), T.alloc_shared((step, SIDE), T.float16)
            total = T.alloc_fragment((SIDE, SIDE), T.float32)
            T.clear(total)
            for k in T.Pipelined(DEPTH // step, num_stages=2):
                T.copy(a[0, k * step], left)
                T.copy(b[k * step, 0], right)
                T.gemm(left, right, total)
            T.atomic_add(c, total)

    return add_product


pytestmark = pytest.mark.parametrize("make", [in_triton, in_tilelang])


@pytest.fixture
def operands(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path))
    a, b = (torch.randint(-2, 3, shape, device=device).half() for shape in ((SIDE, DEPTH), (DEPTH, SIDE)))
    return a, b, torch.ones(SIDE, SIDE, device=device)


@pytest.mark.targets("cuda", "cpu")
def test_a_sweep_adds_once_and_is_stored_for_the_next_process(make, operands, device):
    a, b, c = operands
    make()(a, b, c)
    assert torch.equal(c.cpu(), 1 + a.float().cpu() @ b.float().cpu())
    (record,) = records.stored_results()
    assert len(record.trials) == len(STEPS)
    problems = [trial["problem"].partition(":")[0] for trial in record.trials if "problem" in trial]
    assert problems == ["does not fit"] * (device == "cuda")
    make()(a, b, c)
    assert records.stored_results() == [record]


@pytest.mark.targets("cuda")
def test_a_graph_captures_a_stored_winner_but_no_sweep(make, operands):
    a, b, c = operands
    with pytest.raises(TegulaError, match="graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        c.mul_(1)
        make()(a, b, c)
    make()(a, b, torch.zeros_like(c))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        make()(a, b, c)
    graph.replay()
    assert torch.equal(c.cpu(), 1 + a.float().cpu() @ b.float().cpu())
