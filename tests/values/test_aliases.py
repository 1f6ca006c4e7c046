"""One memory under two names, and copies that overlap themselves."""

import numpy as np
import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula.errors import CompileError


@triton.jit
def add_one(source, target, n, FLIP: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + at, tl.load(source + (at ^ FLIP), at < n) + 1, at < n)


@triton.jit
def add_one_in_a_loop(source, target, n, FLIP: tl.constexpr):
    for start in range(0, n, 256):
        at = start + tl.arange(0, 256)
        tl.store(target + at, tl.load(source + (at ^ FLIP), at < n) + 1, at < n)


@pytest.mark.targets("cuda", "emulator")
def test_a_loop_gets_a_barrier_only_in_a_launch_whose_threads_meet(device):
    def has_barrier(*args):
        return "tg_sync_threads();" in add_one_in_a_loop[(1,)](*args).asm["source"]

    x = torch.arange(1024.0, device=device)
    assert not has_barrier(x, torch.empty_like(x), 512, 128)
    assert not has_barrier(x, x, 512, 0)
    assert not has_barrier(x[:300], x[300:600], 300, 0)  # the mask keeps each in its own view
    before = x.clone()
    assert has_barrier(x, x, 256, 128)
    assert torch.equal(x[:256], before[:256].roll(128) + 1)


def test_pointers_that_reach_past_their_views(device):
    x = torch.arange(600.0, device=device)
    add_one[(1,)](x[:1], x[300:301], 256, 0)
    add_one[(1,)](x[:1], x[4:5], 256, 0)
    assert x[4:260].tolist() == x[300:556].tolist() == list(range(1, 257))


@pytest.mark.targets("emulator", "cpu")
def test_numpy_views_reach_into_their_base(target):
    x = np.arange(300, dtype=np.float32)
    add_one[(1,)](x[:1], x[4:5], 256, 0)
    assert x[4:260].tolist() == list(range(1, 257))


def test_an_update_by_all_threads_through_another_name_happens_once(device):
    @tilelang.jit
    def kernel(x: T.Tensor((1,), T.int32), y: T.Tensor((1,), T.int32)):
        with T.Kernel(1, threads=128):
            y[0] = x[0] + 1

    kernel(x := torch.zeros(1, dtype=torch.int32, device=device), x)
    assert x.item() == 1


@pytest.mark.parametrize(("source", "target_row"), [(0, 1), (3, 0)])
def test_a_long_copy_over_itself_goes_in_the_right_direction(device, source, target_row):
    @tilelang.jit
    def kernel(x, source: T.int32, target: T.int32, n: T.int32):
        rows = T.const("rows")
        x: T.Tensor((rows, 100), T.int32)
        with T.Kernel(1, threads=64):
            T.copy(x[source : source + n, 2:99], x[target : target + n, 0:97])

    x = torch.arange(7000, dtype=torch.int32, device=device).view(70, 100)
    want = x.clone()
    want[target_row : target_row + 66, :97] = x[source : source + 66, 2:99]
    kernel(x, source, target_row, 66)
    assert torch.equal(x, want)


def test_a_transpose_in_place(device):
    @tilelang.jit
    def kernel(x: T.Tensor((32, 32), T.float32)):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((32, 32), T.float32)
            T.copy(x, tile)
            T.transpose(tile, tile)
            T.copy(tile, x)

    x = torch.arange(1024.0, device=device).view(32, 32)
    want = x.T.clone()
    kernel(x)
    assert torch.equal(x, want)


def test_a_copy_between_views_that_cannot_be_ordered_is_refused():
    n = T.dynamic("n")
    with pytest.raises(CompileError, match="may overlap itself"):

        @T.prim_func
        def kernel(x: T.Tensor((n, n), T.float32)):
            with T.Kernel(1, threads=64):
                T.transpose(x, x)


def test_unaligned_pointers_of_any_kind_share_a_variant(device):
    x, out = torch.ones(400, dtype=torch.float16, device=device), torch.ones(256, dtype=torch.float16, device=device)
    assert len({add_one[(1,)](x[skip:], out, 256, 0, num_warps=1).asm["source"] for skip in (1, 2, 4)}) == 1


@pytest.mark.targets("cuda", "emulator")
@pytest.mark.parametrize(("row", "column"), [(-8, 0), (8, -16), (16, 0), (-32, 0)])
def test_a_bulk_store_that_starts_before_the_tensor(device, row, column):
    @tilelang.jit
    def kernel(x: T.Tensor((32, 64), T.float16), out: T.Tensor((64, 64), T.float16), corner: T.Tensor((2,), T.int32)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 64), T.float16)
            T.copy(x, tile)
            T.tma_copy(tile, out[corner[0], corner[1] * 16])
            T.tma_store_wait()

    x, want = torch.arange(2048, device=device).half().view(32, 64), torch.zeros(128, 128, device=device).half()
    want[32 + row :, 32 + column :][:32, :64] = x
    kernel(x, out := x.new_zeros(64, 64), torch.tensor([row, column // 16], dtype=torch.int32, device=device))
    assert torch.equal(out, want[32:96, 32:96])
