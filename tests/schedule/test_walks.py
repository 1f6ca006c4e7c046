"""Loops with no product: which get a ring, and which only ask the cache."""

import pytest
import torch

import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula.runtime import Launcher

pytestmark = pytest.mark.targets("cuda", "emulator")


def codes(compiled):
    return {remark.code for remark in compiled.remarks}


@triton.jit
def centred(x, out, rows, share, WIDTH: tl.constexpr):
    at, first = tl.arange(0, WIDTH), tl.program_id(0) * share
    for row in range(first, min(first + share, rows)):
        values = tl.load(x + row * WIDTH + at)
        tl.store(out + row * WIDTH + at, values - tl.max(values))


@pytest.mark.parametrize("width", [32, 2048])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_blocks_own_rows_are_loaded_ahead(device, width, in_place):
    x = torch.randint(-9, 9, (13, width), device=device).half()
    expected, out = x - x.amax(1, keepdim=True), x if in_place else torch.zeros_like(x)
    compiled = centred[(3,)](x, out, 13, 6, width).binary
    assert torch.equal(out, expected)
    assert ("cp.async" in compiled.ptx) != in_place
    assert ("prefetch.global.L2" in compiled.ptx) == (in_place and width == 2048)
    assert in_place or "ld.global" not in compiled.ptx


def test_a_loop_that_may_well_have_one_trip_gets_no_ring(device):
    @triton.jit
    def total(x, out, length):
        at, result = tl.arange(0, 1024), 0.0
        for start in range(0, length, 1024):
            result += tl.sum(tl.load(x + start + at, start + at < length))
        tl.store(out, result)

    x, out = torch.ones(3000, device=device), torch.zeros(1, device=device)
    assert "cp-async" not in codes(total[(1,)](x, out, 3000).binary)
    assert out.item() == 3000


def test_no_load_overtakes_a_barrier_of_the_grid(device):
    @T.prim_func
    def kernel(passed: T.Tensor((40, 256)), out: T.Tensor((40,))):
        with T.Kernel(2, threads=64) as block:
            row, total = T.alloc_fragment((256,), "float32"), T.alloc_fragment((1,), "float32")
            if block == 0:
                for step in T.serial(40):
                    for i in T.Parallel(256):
                        passed[step, i] = step
                    T.sync_grid()
            else:
                for step in T.serial(40):
                    T.sync_grid()
                    T.copy(passed[step, :], row)
                    T.reduce_sum(row, total, dim=0)
                    out[step] = total[0]

    Launcher(kernel.program)(torch.zeros(40, 256, device=device), out := torch.zeros(40, device=device))
    assert out.tolist() == [256 * step for step in range(40)]
